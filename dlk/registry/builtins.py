"""Where dlk's own components live. They are imported on first use: a `steps` sweep has no torch."""

BUILTINS: dict[str, dict[str, str]] = {
    "datamodule": {
        "basic": "dlk.data.basic:Basic",
    },
    "imodel": {
        "classifier": "dlk.imodels.classifier:Classifier",
        "regressor": "dlk.imodels.regressor:Regressor",
    },
    "model": {
        "mlp": "dlk.models.mlp:MLP",
    },
    "loss": {
        "cross_entropy": "dlk.optim.losses:CrossEntropy",
        "focal": "dlk.optim.losses:Focal",
        "huber": "dlk.optim.losses:Huber",
        "l1": "dlk.optim.losses:L1",
        "mse": "dlk.optim.losses:MSE",
    },
    "optimizer": {
        "adam": "dlk.optim.optimizers:Adam",
        "adamw": "dlk.optim.optimizers:AdamW",
        "sgd": "dlk.optim.optimizers:SGD",
    },
    "scheduler": {
        "constant": "dlk.optim.schedulers:Constant",
        "cosine": "dlk.optim.schedulers:Cosine",
        "linear": "dlk.optim.schedulers:Linear",
        "plateau": "dlk.optim.schedulers:Plateau",
        "warmup_decay": "dlk.optim.schedulers:WarmupDecay",
    },
    "manager": {
        "lightning": "dlk.managers.lightning.manager:LightningManager",
    },
    "callback": {
        "early_stopping": "dlk.managers.lightning.callbacks:EarlyStopping",
        "weight_averaging": "dlk.managers.lightning.callbacks:WeightAveraging",
    },
    "logger": {
        "mlflow": "pytorch_lightning.loggers:MLFlowLogger",
        "tensorboard": "pytorch_lightning.loggers:TensorBoardLogger",
        "wandb": "pytorch_lightning.loggers:WandbLogger",
    },
}
