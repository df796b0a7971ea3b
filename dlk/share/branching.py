"""A run's part in its family: it starts from the latest point, and leaves points for others."""

from __future__ import annotations

import contextlib
import json
import math
import shutil
import time
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.callbacks import EarlyStopping

from dlk.errors import ConfigError, some
from dlk.files import write_json
from dlk.managers.lightning.recording import unsaved_in
from dlk.runs.context import RunContext, TrainerHook
from dlk.runs.folder import RunFolder
from dlk.share.families import BranchFamily
from dlk.share.guard import READS_BUDGET, SharingGuard
from dlk.share.points import TrunkStatus, best_point, read_points
from dlk.share.schedules import settings_of, trunks
from dlk.usercode import snapshot as snapshots
from dlk.weights import files
from dlk.weights.files import Checkpoint


class Branching(TrainerHook):
    """The hook of a run that shares its beginning with others."""

    def __init__(self, name: str, family: BranchFamily) -> None:
        # It keeps no job, as it is sent to the worker.
        self.name, self.family, self.schedule = name, family.schedules, family.schedules[name]
        self.compatibility_key = family.compatibility_key
        self.source_runs, self._stored_steps = family.source_runs, family.stored_steps
        self.waited: int | None = 0
        """As in a `BranchPoint`; None once the run is known to be of no use to others."""
        self._guard: SharingGuard | None = None
        self._due: dict[str, float] = {}
        """The step at which each run that waits for this one parts from it."""
        self._ends: set[float] = set()
        self._kept: dict[str, int] = {}
        """For each run, the step of the point that it will use unless a later one comes."""
        self._is_trunk = False
        """It keeps a point near its own end too, for a later command's longer runs."""
        self._reads_budget = False
        self._rows = self._waiting = self._per_epoch = self._first = 0

    def before_resume(self, context: RunContext) -> None:
        """Give a run that has not begun the checkpoints that it would have at the latest point."""
        folder = context.folder
        if folder.checkpoint("last").exists():
            return
        points = (each for each in read_points(self.source_runs) if each.has_gpu == _has_gpu())
        if not (point := best_point(points, self.schedule, self.compatibility_key)):
            return
        try:
            source = RunFolder(point.path.parents[1]).read_record()
            last = files.load(point.path / "last.ckpt")
            best = files.load(point.path / "best.ckpt") if last["dlk"].pop("has_best") else None
        except ConfigError:  # damaged, or just replaced by a later one
            return
        for kind, names in source.reads.items() if source else ():  # for the steps taken over
            context.record.reads[kind] = names | context.record.reads.get(kind, {})
        for state in last["callbacks"].values():
            if "wait_count" in state and self.schedule.patience < math.inf:
                state["patience"] = self.schedule.patience
        if scheduler := self.schedule.lr_scheduler(point.per_epoch):
            theirs = settings_of(point.schedule.lr_scheduler(point.per_epoch))
            state = {k: v for k, v in last["lr_schedulers"][0].items() if k not in theirs}
            last["lr_schedulers"][0] = state | {
                k: v for k, v in settings_of(scheduler).items() if k
            }
        folder.keep_code([*filter(None, map(snapshots.active().find, point.code))])
        context.update_record(shared_steps=point.step, shared_seconds=point.seconds)
        for name, checkpoint in (("best", best), ("last", last)):
            if checkpoint:
                checkpoint["dlk"] |= context.portable
                files.save(checkpoint, folder.checkpoint(name))
        context.log(f"its first {point.step} steps are those of {point.path.parents[1].name}")

    def after_resume(self, last: Checkpoint | None, context: RunContext) -> None:
        self.waited, self._first = (
            (last["dlk"].get("waited"), last["global_step"]) if last else (0, 0)
        )
        if (
            context.record.stale
            or context.record.fused
            or context.record.threads != self.compatibility_key[1]
        ):
            self.waited = None

    def on_budget_read(self, *, by_schedule: bool) -> None:
        self._reads_budget |= not (by_schedule and self.schedule.scheduler)

    def to_save(self, trainer: Any) -> dict[str, int]:
        """What a checkpoint says of the run so far, if it has been of use to others so far."""
        guard = None if self.waited is None else self._guard
        if guard and (why := READS_BUDGET if self._reads_budget else guard.why_not_now()):
            self._give_up(trainer.context, why)
        return {} if self.waited is None else {"waited": self.waited}

    def between_steps(self, trainer: Any) -> None:
        context = trainer.context
        if not self._per_epoch:
            self._begin(trainer, context)
        if self.waited is None or self._guard is None:
            return
        if self._reads_budget:
            self._give_up(context, READS_BUDGET)
            return
        step, waiting = trainer.global_step, _waiting(trainer)
        has_validated = (len(context.history), waiting) != (self._rows, self._waiting)
        if not has_validated and step not in self._ends:
            return
        # While gradients accumulate, several validations can lie between two steps.
        unseen = self._waiting + len(context.history) - self._rows - 1
        self.waited = max(self.waited, waiting, unseen)
        self._rows, self._waiting = len(context.history), waiting
        due = {
            n: self.family[n].patience for n in self._due if self.waited < self.family[n].patience
        }
        # The next validation may stop a run, and then it needs the state from before that.
        takers = [
            n for n, patience in due.items() if step == self._due[n] or waiting == patience - 1
        ]
        if self._is_trunk and has_validated and waiting == self.schedule.patience - 1:
            takers.append(self.name)
        if takers or step in self._ends:
            is_on_time = trainer.current_epoch == step // self._per_epoch
            if why := self._guard.why_not_now() if is_on_time else "an epoch was cut short":
                self._give_up(context, why)
                return
            last, best = trainer.recorder.checkpoints()
            if unsaved := unsaved_in(last["dlk"]["ranks"], trainer.tracker.ignored):
                self._give_up(context, f"dlk cannot save the state of {some(unsaved)}")
                return
            self._leave_point(context, step, takers, last, best)
        if passed := [name for name in self._due if name not in due or step >= self._due[name]]:
            self._due = {name: at for name, at in self._due.items() if name not in passed}
            self._tell(context)

    def _begin(self, trainer: Any, context: RunContext) -> None:
        batches = trainer.num_training_batches
        if not math.isfinite(batches):
            self._per_epoch = -1
            self._give_up(context, "the training loader has no length")
            return
        per_epoch = self._per_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
        names = list(self.family)
        found = trunks([*self.family.values()], self._stored_steps, per_epoch)
        for name, (trunk, step) in zip(names, found, strict=True):
            is_ours = trunk is not None and names[trunk] == self.name
            if is_ours and step > self._first:
                self._due[name] = step
        self._is_trunk = bool(self._due) or len(names) == 1
        # For a later command, whose runs may be longer, or cool down in other ways.
        scheduler, last = self.schedule.lr_scheduler(per_epoch), self.schedule.steps(per_epoch) - 1
        if self.schedule.scheduler == "cooldown" and scheduler:
            self._ends.add(min(scheduler.start, last))
        elif self._is_trunk and self.schedule.scheduler not in ("linear", "cosine"):
            self._ends.add(last)
        self._ends = {step for step in (*self._ends, *self._due.values()) if step > self._first}
        if self.waited is None or not self._ends:
            self._give_up(context, "")
            return
        self._guard = SharingGuard(trainer, context, self.schedule, per_epoch)
        if why := self._guard.why_not_at_all():
            self._give_up(context, why)
            return
        self._rows, self._waiting = len(context.history), _waiting(trainer)
        self.waited = max(self.waited, self._waiting)
        self._tell(context)

    def _leave_point(
        self,
        context: RunContext,
        step: int,
        takers: list[str],
        last: Checkpoint,
        best: Checkpoint | None,
    ) -> None:
        if best and best["global_step"] > step:  # a kill left it ahead, and the point is there
            return
        context.track()  # a branch takes on what the record says that this run has read
        home = context.folder.branches_dir
        partial = home / ".partial"
        with contextlib.suppress(OSError):  # on a full disk, the others train by themselves
            shutil.rmtree(partial, ignore_errors=True)
            last["dlk"] |= {"has_best": bool(best), "waited": self.waited}
            for name, checkpoint in (("best", best), ("last", last)):
                if checkpoint:
                    files.save(checkpoint, partial / f"{name}.ckpt")
            copies = context.folder.code(context.record).copies()
            digests = {key: copy.digest for key, copy in copies.items()}
            spent = context.record.elapsed + time.monotonic() - context.began
            about: dict[str, Any] = {
                "step": step,
                "waited": self.waited,
                "per_epoch": self._per_epoch,
                "has_gpu": _has_gpu(),
                "seconds": context.record.shared_seconds + spent,
            }
            about |= {"timeline": self.schedule, "kin": self.compatibility_key, "code": digests}
            (partial / "point.json").write_text(json.dumps(about))
            shutil.rmtree(home / str(step), ignore_errors=True)
            partial.rename(home / str(step))
        before = set(self._kept.values())
        self._kept |= dict.fromkeys(takers, step)
        for old in before - {*self._kept.values(), *self._ends}:
            shutil.rmtree(home / str(old), ignore_errors=True)

    def _give_up(self, context: RunContext, why: str) -> None:
        if why and self._due:
            context.notice(f"Runs that begin alike share no steps from here on, because {why}.")
        self.waited, self._due = None, {}
        self._tell(context)

    def _tell(self, context: RunContext) -> None:
        if len(self.family) > 1 or self.waited is not None:
            passed = [name for name in self.family if name not in self._due]
            status = TrunkStatus(max(self._per_epoch, 0), None if self.waited is None else passed)
            home: Path = context.folder.branches_dir
            with contextlib.suppress(OSError):
                home.mkdir(exist_ok=True)
                write_json(home / "status.json", status._asdict(), sync=False)


def _has_gpu() -> bool:
    return torch.cuda.is_available() or torch.backends.mps.is_available()


def _waiting(trainer: Any) -> int:
    stoppers = (each for each in trainer.callbacks if isinstance(each, EarlyStopping))
    return max((stopper.wait_count for stopper in stoppers), default=0)
