import os
import time
from pathlib import Path

import dlk


@dlk.register("datamodule", "files")
class Files:
    def __init__(self, folder: str, writes: str = ""):
        self.folder, self.writes = Path(folder), writes


@dlk.register("manager", "summing")
class Summing:
    def __init__(self, context: dlk.RunContext, size: str = "base", threads: int = 1):
        self.context, self.size, self.threads = context, size, threads

    def fit(self, model, datamodule):
        if datamodule.writes:
            file = datamodule.folder / datamodule.writes
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("4" if file.suffix == ".txt" else str(time.time()))
        self.context.add_row(1, 0, {"val_loss": 0})
        if os.path.exists("kill"):
            os.remove("kill")
            os.kill(os.getppid(), 9)
            os.kill(os.getpid(), 9)

    def test(self, model, datamodule):
        walk = os.walk(datamodule.folder, followlinks=True)
        files = [Path(home, name) for home, _, names in walk for name in names]
        total = sum(int(file.read_text()) for file in files if file.suffix == ".txt")
        return {"val_loss": total * self.threads + len(self.size)}
