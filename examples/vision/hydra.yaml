# Before: python train.py --multirun model.net.channels=8,32 model.optimizer.lr=0.003,0.01
seed: 0
data:
  _target_: src.data.Digits
  data_dir: data
  transforms:
    - {_target_: src.data.Shift, pixels: 1}
    - {_target_: src.data.Noise, std: 0.1}
model:
  _target_: src.module.Classifier
  compile: false
  net:
    _target_: src.nets.ConvNet
    channels: 16
    activation: {_target_: torch.nn.GELU, _partial_: true}
  optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 0.01}
  scheduler: {_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, _partial_: true, patience: 1}
trainer:
  _target_: lightning.Trainer
  max_epochs: 10
  callbacks:
    - {_target_: lightning.pytorch.callbacks.ModelCheckpoint, monitor: val/acc, mode: max}
    - {_target_: lightning.pytorch.callbacks.EarlyStopping, monitor: val/acc, mode: max, patience: 4}
