"""A Lightning run's best weights and its resume point, whether it trains alone or fused."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from dlk.errors import ConfigError, Diagnostic, Place
from dlk.files import link
from dlk.runs.context import Diverged, RunContext
from dlk.weights import files, frozen, tensors
from dlk.weights.files import Checkpoint

Dump = Callable[[], Checkpoint]

_PROGRESS = {"dlk", "epoch", "loops", "callbacks", "lr_schedulers"}


class Checkpointer:
    """The best is held in memory, and written with `last.ckpt`: a small run improves too often.

    `best.ckpt` carries its own score. A kill can leave it ahead of `last.ckpt`; the resumed run
    then passes the same weights again, finds them no better, and ends with the same file.
    """

    def __init__(self, context: RunContext) -> None:
        self.context = context
        self.path = context.folder.checkpoint("best")
        self._displaced = context.folder.checkpoint("best-before-end")
        self._unwritten = False
        self.best = files.load_own(self.path)
        self.base: frozen.FrozenWeights | None = None
        """The frozen weights to leave out of every checkpoint."""

    @property
    def metrics(self) -> dict[str, float]:
        return dict(self.best["dlk"]["metrics"]) if self.best else {}

    def resume(self) -> Checkpoint | None:
        """Take the history back to the last checkpoint, and return that if there is one."""
        context = self.context
        if self.best and self.best["dlk"].get("closing"):
            self._undo_closing()
        self._displaced.unlink(missing_ok=True)
        last = files.load_own(context.folder.checkpoint("last"))
        history = last["dlk"]["history"] if last else []
        if not self.best and any(context.record.monitor in row for row in history):
            message = "this checkpoint is missing, and the run cannot end as it would have."
            raise ConfigError(Diagnostic(message, Place(str(self.path)), files.OWN_HINT))
        context.resume(last["global_step"] if last else 0, history)
        return last

    def offer(
        self, row: Mapping[str, float], validation: Collection[str], dump: Dump, *, closing: bool
    ) -> None:
        """Keep the current weights, with the row's `validation` metrics, if it is the best yet.

        `closing` marks a score that exists only because the budget ends here. A longer run would
        never see it, so the checkpoint that it displaces is kept for the day the budget grows.
        """
        score = self.context.score(row)
        if self.metrics and score >= self.context.score(self.metrics):
            return
        closing &= not self.context.record.depends_on_budget  # or the budget cannot grow
        if closing and self.best and not self.best["dlk"].get("closing"):
            files.save(self.best, self._displaced)
        chosen = sorted({self.context.record.monitor, *validation})
        self._keep(dump(), {key: row[key] for key in chosen}, closing)

    def save(self, step: int, dump: Dump, began: float | None = None) -> None:
        """Write `last.ckpt`. What `dump` has under "dlk" is joined by the history."""
        context = self.context
        with context.saving(step, began):
            self.write_best()  # it may be ahead of last, but never behind
            files.save(self.as_last(dump), context.folder.checkpoint("last"))

    def write_best(self) -> None:
        if self._unwritten and self.best:
            files.save(self.best, self.path)
            self._unwritten = False

    def as_last(self, dump: Dump) -> Checkpoint:
        last = self._slimmed(dump())
        last["dlk"] = self.context.portable | {"history": self.context.history} | last["dlk"]
        return last

    def end_training(self, parameters: Iterable[tuple[str, torch.Tensor]], dump: Dump) -> None:
        """Refuse broken weights. With nothing to choose by, the best weights are the last."""
        for name, parameter in parameters:
            if parameter.is_floating_point() and parameter.isnan().any():
                raise Diverged(f"diverged: {name} holds NaN")
        if not self.metrics:
            self._keep(dump(), {}, closing=True)

    def conclude(self) -> None:
        """The best weights and their metrics become the run's result."""
        self.write_best()
        if self._displaced.exists():
            with contextlib.suppress(ConfigError, OSError):  # not every file system has links
                self._share_one_file()
        self.context.keep_metrics(self.metrics)

    def best_weights(self, module: torch.nn.Module) -> dict[str, Any]:
        assert self.best
        built = self.base.weights if self.base else module.state_dict()
        return frozen.whole(self.best, self.path, built)

    def _share_one_file(self) -> None:
        """The best weights are the last, so link the two files rather than keep three sets."""
        assert self.best
        path = self.context.folder.checkpoint("last")
        last = files.load(path)
        if all(tensors.same(self.best[key], last.get(key)) for key in self.best.keys() - _PROGRESS):
            files.save(last | {"dlk": last["dlk"] | self.best["dlk"]}, path)
            link(path, self.path)

    def _slimmed(self, checkpoint: Checkpoint) -> Checkpoint:
        return self.base.leave_out(checkpoint) if self.base else checkpoint

    def _keep(self, dumped: Checkpoint, metrics: Mapping[str, float], closing: bool) -> None:
        dumped = self._slimmed(dumped)
        weights = tensors.copied(dumped.pop("state_dict"))
        ours = self.context.portable | {"metrics": dict(metrics), "closing": closing}
        found = (each for each in pytree.tree_leaves(dumped) if isinstance(each, torch.Tensor))
        on_host = {id(each): each.detach().to("cpu", copy=True) for each in found}
        self.best = copy.deepcopy(dumped, on_host) | {"state_dict": weights, "dlk": ours}
        self._unwritten = True

    def _undo_closing(self) -> None:
        self.best = files.load_own(self._displaced)
        if self.best:
            os.replace(self._displaced, self.path)
        else:
            self.path.unlink()
