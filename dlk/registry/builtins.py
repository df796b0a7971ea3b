"""Where dlk's own components live. They are imported on first use: a `steps` sweep has no torch."""

BUILTINS: dict[str, dict[str, str]] = {
    "datamodule": {
        "basic": "dlk.data.basic:Basic",
        "parallel_text": "dlk.data.language.parallel:ParallelText",
        "ranking": "dlk.data.language.ranking:Ranking",
        "text": "dlk.data.language.text:Text",
        "tokens": "dlk.data.language.tokens:Tokens",
    },
    "imodel": {
        "classifier": "dlk.imodels.classifier:Classifier",
        "regressor": "dlk.imodels.regressor:Regressor",
        "reranker": "dlk.imodels.reranker:Reranker",
        "seq2seq": "dlk.imodels.seq2seq:Seq2Seq",
        "tagger": "dlk.imodels.tagger:Tagger",
    },
    "model": {
        "knrm": "dlk.models.knrm:KNRM",
        "lstm": "dlk.models.lstm:LSTM",
        "mlp": "dlk.models.mlp:MLP",
        "pretrained": "dlk.models.pretrained:Pretrained",
        "text_cnn": "dlk.models.text_cnn:TextCNN",
        "transformer": "dlk.models.transformer:Transformer",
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
        "cooldown": "dlk.optim.schedulers:Cooldown",
        "cosine": "dlk.optim.schedulers:Cosine",
        "linear": "dlk.optim.schedulers:Linear",
        "milestones": "dlk.optim.schedulers:Milestones",
        "plateau": "dlk.optim.schedulers:Plateau",
        "warmup_decay": "dlk.optim.schedulers:WarmupDecay",
    },
    "manager": {
        "command": "dlk.managers.command.manager:CommandManager",
        "container": "dlk.managers.container.manager:ContainerManager",
        "function": "dlk.managers.function:FunctionManager",
        "lightning": "dlk.managers.lightning.manager:LightningManager",
        "steps": "dlk.managers.steps.manager:StepsManager",
    },
    "callback": {
        "early_stopping": "dlk.managers.lightning.callbacks:EarlyStopping",
        "weight_averaging": "dlk.managers.lightning.callbacks:WeightAveraging",
    },
    "launcher": {
        "local": "dlk.sweep.launchers.local:Local",
        "ray": "dlk.sweep.launchers.ray:Ray",
        "slurm": "dlk.sweep.launchers.slurm:Slurm",
    },
    "sampler": {
        "random": "dlk.sweep.search.samplers:Random",
        "tpe": "dlk.sweep.search.samplers:TPE",
    },
    "pruner": {
        "asha": "dlk.sweep.search.pruners:ASHA",
        "median": "dlk.sweep.search.pruners:Median",
    },
    "logger": {
        "mlflow": "dlk.loggers.mlflow:MLflow",
        "tensorboard": "dlk.loggers.tensorboard:TensorBoard",
        "wandb": "dlk.loggers.wandb:WandB",
    },
}
