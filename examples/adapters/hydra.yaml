# Before: python train.py --multirun data.folder=DIR model.net.peft_config.r=4,16 model.optimizer.lr=0.0003,0.001
seed: 0
base: distilbert/distilbert-base-uncased
data:
  _target_: finetune.Texts
  folder: ???
  tokenizer:
    _target_: transformers.AutoTokenizer.from_pretrained
    pretrained_model_name_or_path: ${base}
model:
  _target_: finetune.FineTune
  net:
    _target_: peft.get_peft_model
    model:
      _target_: transformers.AutoModelForSequenceClassification.from_pretrained
      pretrained_model_name_or_path: ${base}
      num_labels: 2
    peft_config: {_target_: peft.LoraConfig, task_type: SEQ_CLS, r: 8, target_modules: [q_lin, v_lin]}
  optimizer: {_target_: torch.optim.AdamW, _partial_: true, lr: 0.001}
  scheduler: {_target_: transformers.get_linear_schedule_with_warmup, _partial_: true, num_warmup_steps: 10}
trainer:
  _target_: pytorch_lightning.Trainer
  max_epochs: 3
  gradient_clip_val: 1.0
  callbacks:
    - {_target_: pytorch_lightning.callbacks.ModelCheckpoint, monitor: val_loss}
