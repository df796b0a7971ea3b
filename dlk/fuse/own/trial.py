"""Before a sweep: which runs of a user's module can share their steps, by trying one step."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pytorch_lightning.loggers.logger import DummyLogger

from dlk.execute.build import Builder
from dlk.fuse.own.group import Group, Seat
from dlk.fuse.rehearsal import brief
from dlk.process.seeds import seed_run
from dlk.process.signals import Interrupted
from dlk.runs.context import RunContext
from dlk.runs.folder import RunFolder
from dlk.runs.spec import Job


class Outcome(NamedTuple):
    refusal: str = ""
    parted_by: str = ""
    """Why the runs could take the step only apart."""
    bytes_each: int = 0


def families(builder: Builder, kin: Sequence[Job]) -> list[tuple[list[int], Outcome]]:
    """Each with its runs' places in `kin`.

    A config cannot tell a rate from a width, so a pair of runs is tried for each searched value.
    This only makes the groups efficient: a group itself sets apart whatever differs.
    """
    values = [{path: repr(value) for path, value in job.spec.values.items()} for job in kin]

    @functools.cache
    def tried(*rows: int) -> Outcome:
        return _try_out(builder, [kin[row] for row in rows])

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
    alone = Outcome(f"no other run is like it: {[*parting.values(), ''][0]}")
    unfinished = [rows for rows in found.values() if not all(kin[r].is_finished for r in rows)]
    return [(rows, tried(rows[0]) if len(rows) > 1 else alone) for rows in unfinished]


def _try_out(builder: Builder, jobs: Sequence[Job]) -> Outcome:
    """On the CPU, and in folders that are thrown away."""
    errors: list[str] = []

    def live(seat: Seat) -> None:
        job = seat.job
        folder = RunFolder(Path(scratch, job.name))
        folder.path.mkdir()
        seed_run(job.spec.seed)
        try:
            context = RunContext(folder, job.new_record(), job.spec.seed)
            manager, imodel, datamodule = seat.build(builder, context)
            manager.loggers = [DummyLogger() for _ in manager.loggers]
            manager.arguments |= {"accelerator": "cpu", "devices": 1}
            if manager.arguments.get("limit_val_batches") != 0:
                manager.arguments["limit_val_batches"] = 1
            manager.fit(imodel, datamodule)
        except (Exception, SystemExit) as error:  # alone, each run records it in its folder
            errors.append(f"starting it raised {brief(error)}")
        except Interrupted:
            pass

    group = Group(jobs, live)
    with tempfile.TemporaryDirectory(prefix="dlk-") as scratch, group.seated():
        if any(seat.turns.request is None for seat in group.seats):
            return Outcome([*errors, "it takes no step"][0])
        answers = group.answers(most=1)
        if refusals := [answer for _, answer in answers if isinstance(answer, str)]:
            return Outcome(refusals[0])
        most = max(cohort.bytes_each for cohort in group.cohorts.values())
        outcome = Outcome("", "".join(group.parted_by[:1]), most)
        if not (name := group.changed_global()) and _reach_validation(answers):
            group.answers()
            name = group.changed_global()
        return Outcome(f"a step changes the global {name}") if name else outcome


def _reach_validation(answers: list[tuple[Seat, Any]]) -> bool:
    """Whether it is there. No hook of an end is called, as those may write results elsewhere."""
    trainers = [seat.turns.request.trainer for seat, _ in answers]
    if not all(each.enable_validation and each.check_val_every_n_epoch == 1 for each in trainers):
        return False
    for trainer, (seat, answer) in zip(trainers, answers, strict=True):
        trainer.val_check_batch = 1
        seat.turns.resume(answer)
    return all(seat.turns.request for seat, _ in answers)
