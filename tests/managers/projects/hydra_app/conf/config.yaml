defaults:
  - solver: plain
  - _self_
epochs: 4
