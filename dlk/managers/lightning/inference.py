"""Lightning's hooks round a module whose weights are already trained. Public API only."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pytorch_lightning as pl
from torch.utils.data import DataLoader

from dlk.managers.lightning.flags import quiet, restoring_flags
from dlk.managers.lightning.internals.patching import patched
from dlk.managers.lightning.ranks import Rank
from dlk.registry.hooks import overrides
from dlk.weights.files import Checkpoint

Restore = Callable[[pl.LightningModule], None]
OnBatch = Callable[[Any, Any, int, int | None], None]
"""Takes a batch's output, the batch, its index, and its loader's if there are several."""


class Restoring(pl.Callback):
    """Loads a checkpoint: the datamodule's state after its `setup`, and the weights last of all."""

    def __init__(self, checkpoint: Checkpoint, restore: Restore) -> None:
        self._checkpoint, self._restore = checkpoint, restore

    def setup(self, trainer: pl.Trainer, module: pl.LightningModule, stage: str) -> None:
        datamodule = trainer.datamodule  # type: ignore[attr-defined]
        if (name := type(datamodule).__qualname__) in self._checkpoint:
            datamodule.load_state_dict(self._checkpoint[name])

    def on_test_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._restore(pl_module)

    on_predict_start = on_test_start


def set_up_as_for_fit(module: pl.LightningModule, datamodule: Any) -> None:
    """Run `Trainer.fit` as far as the optimizers, by when every hook has made its layers."""

    def stop() -> None:
        raise _SetUp

    stopping = patched(module, configure_optimizers=stop)
    with quiet(), restoring_flags(), stopping, contextlib.suppress(_SetUp):
        _trainer(accelerator="cpu", max_epochs=1).fit(module, datamodule=datamodule)
    module.trainer = None


def set_up_alone(datamodule: Any) -> None:
    """Prepare and set up a datamodule as `Trainer.fit` does, before there is a module to train."""
    with quiet(), restoring_flags():
        datamodule.trainer = _trainer(accelerator="cpu", max_epochs=1)
    datamodule.prepare_data()
    datamodule.setup(stage="fit")
    datamodule.trainer = None


def save_as_stock(module: pl.LightningModule, path: str) -> None:
    with quiet(), restoring_flags():
        trainer = _trainer(accelerator="cpu")
    trainer.strategy.connect(module)
    module.trainer = trainer
    trainer.save_checkpoint(path, weights_only=True)


def predict(
    module: pl.LightningModule,
    datamodule: Any,
    restoring: Restoring,
    on_batch: OnBatch,
    loader: Iterable[Any] | None = None,
    **arguments: Any,
) -> None:
    """Run `Trainer.predict` on one device, keeping no output. `loader` replaces the run's."""
    asks_datamodule = loader is not None or overrides(datamodule, "predict_dataloader")
    source = datamodule if asks_datamodule else module
    own = source.predict_dataloader

    def loaders() -> Any:
        return _hidden(own()) if loader is None else loader

    with quiet(), restoring_flags(), patched(source, predict_dataloader=loaders):
        trainer = _trainer(
            callbacks=[restoring, _Reporting(on_batch)],
            enable_progress_bar=sys.stderr.isatty(),
            **arguments,
        )
        trainer.predict(module, datamodule=datamodule, return_predictions=False)


def _hidden(loaders: Any) -> Any:
    if isinstance(loaders, dict):
        return {key: _hidden(each) for key, each in loaders.items()}
    if isinstance(loaders, list | tuple):
        return [_hidden(each) for each in loaders]
    return _AsItIs(loaders) if isinstance(loaders, DataLoader) else loaders


class _AsItIs:
    """Hides a DataLoader. Lightning would build it anew, which fails for many ordinary ones."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class _SetUp(BaseException):
    """Not an Exception, so that users' code lets it by."""


class _Reporting(pl.Callback):
    def __init__(self, on_batch: OnBatch) -> None:
        self._on_batch = on_batch

    def on_predict_batch_end(
        self,
        trainer: pl.Trainer,
        module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        has_several = len(trainer.num_predict_batches) > 1
        self._on_batch(outputs, batch, batch_idx, dataloader_idx if has_several else None)


def _trainer(**arguments: Any) -> pl.Trainer:
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    usual: dict[str, Any] = dict.fromkeys(off, False) | {"devices": 1, "plugins": [Rank()]}
    return pl.Trainer(**usual | arguments)
