from pathlib import Path

import dlk


@dlk.register("manager", "scorer")
class Scorer:
    def __init__(
        self, context: dlk.RunContext, x: float = 0, rng: int = 0, file: str = "", itersize: int = 1
    ):
        self.context = context
        self.level = x + rng + (float(Path(file).read_text()) if file else 0)

    def fit(self, model, datamodule):
        self.context.resume(0, [])
        for epoch in range(1, 5):
            self.context.metrics = {"val_loss": self.level + 1 / epoch}
            self.context.add_row(epoch, epoch, self.context.metrics)
            self.context.consult_pruner()

    def test(self, model, datamodule):
        pass
