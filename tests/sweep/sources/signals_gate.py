import os
import pathlib
import time

import pytorch_lightning as pl

import dlk


@dlk.register("callback", "gate")
class Gate(pl.Callback):
    """While the file `closed` exists, says at step 3 who it is, and waits."""

    def on_train_batch_end(self, trainer, *rest):
        if trainer.global_step == 3 and os.path.exists("closed"):
            pathlib.Path(f"pid.{os.getpid()}").touch()
            while os.path.exists("closed"):
                time.sleep(0.01)
