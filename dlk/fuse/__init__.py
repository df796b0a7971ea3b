"""`--fuse`: runs that differ only in seed and optimizer values train as one batched model.

`fuser` is the way in. It sorts runs into families (`rules`, `plan`), proves on one step that the
batched model equals its runs (`trial_step`), and trains each `group` as a `stack` of `member`s.
"""
