"""A plugin without torch: a manager that counts, saves at each step, and can be held half-way."""

import json
import os
import random
import signal
import time
from pathlib import Path

import dlk
from dlk.files import write_json
from dlk.process import signals
from dlk.runs.context import RunContext

IMPORTED_BY = os.getpid()


@dlk.register("manager", "counter")
class Counter:
    """It waits at step 2 while a file `hold` or `hold-<x>` is in the working directory."""

    def __init__(self, context: RunContext, x: float = 0, raise_at: int = -1, die_at: int = -1):
        self.context, self.x, self.raise_at, self.die_at = context, x, raise_at, die_at

    def fit(self, model=None, datamodule=None):
        context, last = self.context, self.context.folder.checkpoint("last")
        history = json.loads(last.read_text()) if last.exists() else []
        context.resume(len(history), history)
        seen = {key: os.environ.get(key) for key in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID")}
        write_json(context.folder.path / "seen.json", seen | {"imported_by": IMPORTED_BY})
        print(f"counting with {self.x:g}")
        if self.x == self.raise_at:
            raise ArithmeticError("cannot count that")
        if self.x == self.die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        for step in range(len(history), 4):
            while step == 2 and (Path("hold").exists() or Path(f"hold-{self.x:g}").exists()):
                if context.stop_requested:
                    raise signals.Interrupted
                (context.folder.path / "held").touch()
                time.sleep(0.05)
            noise = random.Random(f"{context.seed} {self.x} {step}").random() / 10
            context.add_row(step + 1, step, {"val_loss": self.x + noise})
            with context.saving(step + 1):
                write_json(last, context.history)
            context.metrics = {"val_loss": self.x + noise}
            if step < 3:
                context.consult_pruner()

    def test(self, model=None, datamodule=None):
        return {}
