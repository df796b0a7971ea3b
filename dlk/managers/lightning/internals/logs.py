"""`self.log` at a lower cost for each call, with the same results."""

from __future__ import annotations

from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.trainer.connectors.logger_connector.result import (
    _ResultCollection,
    _ResultMetric,
)
from torch import Tensor
from torchmetrics import Metric


class QuickLog:
    """For one step hook. A call that Lightning has checked once goes straight to its value."""

    def __init__(self, trainer: pl.Trainer, hook: str) -> None:
        self._module, self._connector = trainer.lightning_module, trainer._logger_connector
        self._hook, self._stock = hook, self._module.log
        self.results: Any = trainer._results
        self._known: dict[Any, Any] = {}
        is_stock = getattr(self._stock, "__func__", None) is pl.LightningModule.log
        self.in_step: dict[str, Any] = {"_current_fx_name": hook}
        """The module's attributes during the step."""
        if is_stock and not (self._module._compiler_ctx or trainer.barebones):
            self.in_step["log"] = self

    def __call__(
        self, name: str, value: Any, *args: Any, batch_size: int | None = None, **options: Any
    ) -> None:
        is_metric = isinstance(value, Metric)
        is_usual = is_metric or (type(value) is Tensor and not value.ndim)
        call = (is_metric and id(value)) or (is_usual and value.device), args, options
        logged = self.results.get(f"{self._hook}.{name}") if is_usual else None
        if logged is None or self._known.get(name) != call:
            given = options if batch_size is None else options | {"batch_size": batch_size}
            self._stock(name, value, *args, **given)
            if is_usual and not args and not options.get("enable_graph"):
                self._known[name] = call
            return
        if self._connector.should_reset_tensors(self._hook):
            self.results.reset(metrics=False, fx=self._hook)
        size = self.results._extract_batch_size(logged, batch_size, logged.meta)
        logged.update(value if is_metric else value.detach(), size)
        logged.has_reset, self._connector._current_fx = False, self._hook

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module, made in its step, gets its own method."""
        return getattr, (self._module, "log")


class Results(_ResultCollection):
    """The values that `log` was given."""

    def __setitem__(self, key: str, logged: _ResultMetric) -> None:
        logged.__class__ = _Logged
        super().__setitem__(key, logged)

    def cpu(self) -> Any:
        """As Lightning's, which searches each value for tensors to move."""
        for logged in self.values():
            logged.to(torch.device("cpu"))
        return self


class _Logged(_ResultMetric):
    def reset(self) -> None:
        if not self.is_tensor:
            super().reset()
            return
        # Lightning never changes these in place, so the defaults need no copy.
        vars(self).update(self._defaults, _update_count=0, _forward_cache=None, _computed=None)
        self.has_reset = True

    def to(self, *args: Any, **kwargs: Any) -> Any:
        # Lightning searches all of this object's attributes for tensors to move at every `log`,
        # which is most of that call's cost.
        is_there = self.is_tensor and args == (self.value.device,)
        return self if is_there else super().to(*args, **kwargs)
