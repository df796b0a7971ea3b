"""Before a sweep: which runs of a user's module can share their steps, by trying one step."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pytorch_lightning.loggers.logger import DummyLogger

from dlk.execute.runner import Runner
from dlk.fuse.own.group import FusedGroup, FusedRun
from dlk.fuse.trial_step import brief
from dlk.managers.lightning.internals.patching import patched
from dlk.process.seeds import seed_run
from dlk.process.signals import Interrupted
from dlk.runs.context import RunContext
from dlk.runs.folder import RunFolder
from dlk.runs.spec import Job


class TrialOutcome(NamedTuple):
    refusal: str = ""
    parted_by: str = ""
    """Why the runs could take the step only apart."""
    bytes_each: int = 0


def families(runner: Runner, compatible: Sequence[Job]) -> list[tuple[list[int], TrialOutcome]]:
    """Sort runs into families, each as its places in `compatible` and the outcome of its trial.

    A config cannot tell a rate from a width, so a pair of runs is tried for each searched value.
    This only makes the groups efficient: a group itself sets apart whatever differs.
    """
    values = [{path: repr(value) for path, value in job.spec.values.items()} for job in compatible]

    @functools.cache
    def tried(*rows: int) -> TrialOutcome:
        return _try_out(runner, [compatible[row] for row in rows])

    differences = [{path for path, _ in each.items() ^ values[0].items()} for each in values]
    parting: dict[str, str] = {}
    for path in sorted(set().union(*differences)):
        if not path.startswith("task.manager."):
            rows = [row for row, paths in enumerate(differences) if path in paths]
            nearest = min(rows, key=lambda row: len(differences[row]))
            if why := tried(0, nearest).parted_by:
                parting[path] = why
    found: dict[Any, list[int]] = {}
    for row, each in enumerate(values):
        found.setdefault(tuple(map(each.get, parting)), []).append(row)
    alone = TrialOutcome(f"no other run is like it: {[*parting.values(), ''][0]}")
    unfinished = [
        rows for rows in found.values() if not all(compatible[r].is_finished for r in rows)
    ]
    return [(rows, tried(rows[0]) if len(rows) > 1 else alone) for rows in unfinished]


def _try_out(runner: Runner, jobs: Sequence[Job]) -> TrialOutcome:
    """Take the runs through one step and one validation batch, on the CPU, in scratch folders."""
    errors: list[str] = []
    build_manager = runner.builder.manager

    def harmless_manager(*arguments: Any) -> Any:
        manager = build_manager(*arguments)
        manager.loggers = [DummyLogger() for _ in manager.loggers]
        manager.arguments |= {"accelerator": "cpu", "devices": 1}
        if manager.arguments.get("limit_val_batches") != 0:
            manager.arguments["limit_val_batches"] = 1
        return manager

    def live(run: FusedRun) -> None:
        job = replace(run.job, folder=RunFolder(Path(scratch, run.job.name)))
        job.folder.path.mkdir()
        seed_run(job.spec.seed)
        try:
            run.attach(RunContext(job.folder, job.new_record(), job.spec.seed))
            runner.train(job, run.context)
        except (Exception, SystemExit) as error:  # alone, each run records it in its folder
            errors.append(f"starting it raised {brief(error)}")
        except Interrupted:
            pass

    group = FusedGroup(jobs, live)
    with (
        tempfile.TemporaryDirectory(prefix="dlk-") as scratch,
        patched(runner.builder, manager=harmless_manager),
        group.started(),
    ):
        if any(run.thread.request is None for run in group.runs):
            return TrialOutcome([*errors, "it takes no step"][0])
        answers = group.answers(most=1)
        if refusals := [answer for _, answer in answers if isinstance(answer, str)]:
            return TrialOutcome(refusals[0])
        most = max(vmap_batch.bytes_each for vmap_batch in group.vmap_batches.values())
        outcome = TrialOutcome("", "".join(group.parted_by[:1]), most)
        if not (name := group.changed_global()) and _reach_validation(answers):
            group.answers()
            name = group.changed_global()
        return TrialOutcome(f"a step changes the global {name}") if name else outcome


def _reach_validation(answers: list[tuple[FusedRun, Any]]) -> bool:
    """Bring the runs to a validation, if they have one.

    No hook of an epoch's end is called, as those may write results elsewhere.
    """
    trainers = [run.thread.request.trainer for run, _ in answers]
    if not all(each.enable_validation and each.check_val_every_n_epoch == 1 for each in trainers):
        return False
    for trainer, (run, answer) in zip(trainers, answers, strict=True):
        trainer.val_check_batch = 1
        run.thread.resume(answer)
    return all(run.thread.request for run, _ in answers)
