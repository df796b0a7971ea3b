import json
from pathlib import Path

import dlk
from dlk.runs.context import RunContext


@dlk.register("manager", "slope")
class Slope:
    def __init__(
        self,
        context: RunContext,
        level: float = 0,
        max_epochs: int = 9,
        luck: float = 0,
        check_val_every_n_epoch: int = 1,
        tells: bool = False,
    ):
        self.context, self.epochs, self.tells = context, max_epochs, tells
        self.level = level + luck * (-1) ** (context.seed + int(level))

    def fit(self, model, datamodule):
        context = self.context
        fate = json.loads(Path("fate").read_text()) if Path("fate").exists() else {}
        context.resume(0, [])
        for epoch in range(1, self.epochs + 1):
            loss = self.level + 1 / epoch
            context.metrics = {"val_loss": loss, "val_gain": -loss, "val_level": self.level}
            context.add_row(epoch, epoch, context.metrics)
            if fate.get(context.folder.name) == ["fail", epoch]:
                raise RuntimeError("broke")
            if fate.get(context.folder.name) == ["stop", epoch]:
                raise KeyboardInterrupt
            if epoch < self.epochs:
                context.consult_pruner(epoch / self.epochs if self.tells else None)

    def test(self, model, datamodule):
        pass
