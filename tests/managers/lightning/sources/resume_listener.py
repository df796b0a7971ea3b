import os

import pytorch_lightning as pl

import dlk


@dlk.register("callback", "listener")
class Listener(pl.Callback):
    """A hook on every batch needs Lightning's full step. It can also crash within a step."""

    def on_train_batch_end(self, trainer, *rest):
        trainer.batches = getattr(trainer, "batches", 0) + 1  # of this attempt: it is not saved
        crashes = os.environ.get("STOP_BY") == "crash"
        if crashes and trainer.batches > trainer.accumulate_grad_batches:
            raise RuntimeError("crash")
