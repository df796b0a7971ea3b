import os
import signal
import time
from pathlib import Path
from typing import Annotated

from pydantic import Field

import dlk
from dlk.runs.context import RunContext


@dlk.register("manager", "bowl")
class Bowl:
    def __init__(
        self,
        context: RunContext,
        x: Annotated[float, Field(lt=2)] = 0.5,
        n: int = 1,
        kind: str = "a",
        shift: float = 0,
        cliff: float = 9,
        max_epochs: int = 1,
    ):
        self.context, self.x, self.cliff = context, x, cliff
        self.loss = (x - 0.3) ** 2 + n + (kind != "b") + shift + context.seed / 100

    @classmethod
    def check_arguments(cls, arguments):
        if arguments.get("n") == 13:
            raise ValueError("13 is unlucky")

    def fit(self, model, datamodule):
        os.makedirs(".cache", exist_ok=True)
        with open(".cache/started", "a") as file:
            file.write(f"{self.context.folder.name}\n")
        if os.path.exists(f"kill-at-{len(Path('.cache/started').read_text().splitlines())}"):
            os.killpg(0, signal.SIGKILL)
        while Path("hold").exists():
            time.sleep(0.02)
        self.context.add_row(1, 0, {"val_loss": self.loss if self.x < self.cliff else 1e999})

    def test(self, model, datamodule):
        return {"val_loss": self.loss, "val/x": self.x}
