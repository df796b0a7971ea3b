# Before: python gan.py fit --config cli.yaml
seed_everything: 0
data: {batch_size: 64}
model:
  latent: 4
  generator: {class_path: gan.MLP, init_args: {inputs: 4, outputs: 2}}
  critic: {class_path: gan.MLP, init_args: {inputs: 2, outputs: 1}}
  opt_g: {class_path: torch.optim.Adam, init_args: {lr: 0.001, betas: [0.5, 0.999]}}
  opt_d: {class_path: torch.optim.Adam, init_args: {lr: 0.001, betas: [0.5, 0.999]}}
trainer:
  max_epochs: 20
  callbacks:
    - {class_path: ModelCheckpoint, init_args: {monitor: val_distance}}
