import time
from pathlib import Path

import pytorch_lightning as pl

import dlk
from dlk.data.basic import Basic


@dlk.register("callback", "hold")
class Hold(pl.Callback):
    def __init__(self, dirpath):
        self.folder = Path(dirpath).parent

    def on_train_epoch_start(self, trainer, module):
        while trainer.current_epoch == 1 and Path("hold").exists():
            (self.folder / "held").touch()
            time.sleep(0.05)


@dlk.register("datamodule", "noting")
class Noting(Basic):
    @classmethod
    def read(cls, *arguments):
        with open("reads", "a") as file:
            file.write("read ")
        return super().read(*arguments)
