import json
from pathlib import Path

import dlk


@dlk.register("manager", "walker")
class Walker:
    """Its weights are the names of the runs that it came by way of."""

    def __init__(self, context: dlk.RunContext, x: float = 0, goal: float = 2, fold: int = 0):
        self.context, self.loss = context, abs(x - goal) + context.seed / 1000

    @classmethod
    def hash_start(cls, file):
        return Path(file).read_text()

    def fit(self, model, datamodule):
        context, folder = self.context, self.context.folder
        fate = json.loads(Path(".cache/fate").read_text()) if Path(".cache/fate").exists() else {}
        if fate.get(folder.name) == "fail":
            raise RuntimeError("broke")
        if fate.get(folder.name) == "stop":
            raise KeyboardInterrupt
        start = context.record.started_from
        folder.checkpoint("best").parent.mkdir(exist_ok=True)
        trail = [Path(start).read_text()] if start else []
        folder.checkpoint("best").write_text(" > ".join([*trail, folder.name]))
        context.add_row(1, 0, {"val_loss": self.loss})

    def test(self, model, datamodule):
        return {"val_loss": self.loss}
