"""Before a sweep: which runs can share their steps, by trying one step."""

from __future__ import annotations

import contextlib
import functools
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pytorch_lightning.loggers.logger import DummyLogger

from dlk.execute.runner import Runner
from dlk.fuse.group import FusedGroup
from dlk.fuse.rules import brief
from dlk.fuse.run import FusedRun
from dlk.managers.lightning.internals.patching import patched
from dlk.process.isolation import isolated
from dlk.process.seeds import seed_run
from dlk.process.signals import Interrupted
from dlk.registry.hooks import is_users
from dlk.runs.context import RunContext
from dlk.runs.folder import RunFolder
from dlk.runs.spec import Job

_FREE_PATH = re.compile(r"task\.manager\.|task\.imodel\.(optimizer|scheduler)\.")
"""Values in which the runs of a group may differ."""


class TrialResult(NamedTuple):
    refusal: str = ""
    parted_by: str = ""
    """Why the runs could take the step only apart."""
    bytes_each: int = 0


def families(runner: Runner, compatible: Sequence[Job]) -> list[tuple[list[int], TrialResult]]:
    """Sort runs into families, each as its places in `compatible` and the outcome of its trial.

    A config cannot tell a rate from a width, so a pair of runs is tried for each searched value.
    This only makes the groups efficient: a group itself sets apart whatever differs.
    """
    values = [{path: repr(value) for path, value in job.spec.values.items()} for job in compatible]

    @functools.cache
    def tried(*rows: int) -> TrialResult:
        return _try_out(runner, [compatible[row] for row in rows])

    differences = [{path for path, _ in each.items() ^ values[0].items()} for each in values]
    nearest = {}
    for path in sorted(set().union(*differences)):
        rows = [row for row, paths in enumerate(differences) if path in paths]
        nearest[path] = min(rows, key=lambda row: len(differences[row]))
    farthest = max(range(len(values)), key=lambda row: len(differences[row]))
    parting = _what_fills_caches(runner, compatible, nearest, farthest)
    for path, row in nearest.items():
        if path not in parting and not _FREE_PATH.match(path) and (why := tried(0, row).parted_by):
            parting[path] = why
    found: dict[Any, list[int]] = {}
    for row, each in enumerate(values):
        found.setdefault(tuple(map(each.get, parting)), []).append(row)
    alone = TrialResult(f"no other run is like it: {[*parting.values(), ''][0]}")
    left = [rows for rows in found.values() if not all(compatible[r].is_finished for r in rows)]
    return [(rows, tried(rows[0]) if len(rows) > 1 else alone) for rows in left]


def _what_fills_caches(
    runner: Runner, jobs: Sequence[Job], nearest: dict[str, int], farthest: int
) -> dict[str, str]:
    """The searched paths on which a global depends that only the first run in a process sets.

    A cache that is filled with random numbers would give every run those of one seed. Only
    runs that start in separate processes show that.
    """
    parts = runner.builder.resolver.resolve(jobs[0].spec.root).parts.values()
    if not any(is_users(each.target) for part in parts for each in part.walk()):
        return {}

    def start(row: int) -> set[tuple[str, bytes]]:
        with _started(runner, [jobs[row]], []) as group:
            return group.watch.state()

    state = functools.cache(lambda row: isolated(lambda: start(row)))
    if state(0) == state(farthest):
        return {}
    changes = {path: state(0) ^ state(row) for path, row in nearest.items()}
    return {path: f"starting it changes {min(each)[0]}" for path, each in changes.items() if each}


def _try_out(runner: Runner, jobs: Sequence[Job]) -> TrialResult:
    """Take the runs through one step."""
    errors: list[str] = []
    with _started(runner, jobs, errors) as group:
        if any(run.request is None for run in group.runs):
            return TrialResult([*errors, "it takes no step"][0])
        answers = group.answers(most=1)
        if refusals := [answer for _, answer in answers if isinstance(answer, str)]:
            return TrialResult(refusals[0])
        if name := group.watch.change():
            return TrialResult(f"a step changes {name}")
        most = max(vmap_batch.bytes_each for vmap_batch in group.vmap_batches.values())
        return TrialResult("", "".join(group.parted_by[:1]), most)


@contextlib.contextmanager
def _started(runner: Runner, jobs: Sequence[Job], errors: list[str]) -> Iterator[FusedGroup]:
    """A group before its first step, on the CPU and in folders that are thrown away."""
    build_manager = runner.builder.manager

    def harmless_manager(*arguments: Any) -> Any:
        manager = build_manager(*arguments)
        manager.loggers = [DummyLogger() for _ in manager.loggers]
        manager.arguments |= {"accelerator": "cpu", "devices": 1}
        return manager

    def live(run: FusedRun) -> None:
        job = replace(run.job, folder=RunFolder(Path(scratch, run.job.name)))
        job.folder.path.mkdir()
        seed_run(job.spec.seed)
        try:
            run.attach(RunContext(job.folder, job.new_record(), job.spec.seed))
            with _observed(run.job, job.folder):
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
        yield group


def _observed(job: Job, scratch: RunFolder) -> contextlib.AbstractContextManager[None]:
    """A file that the trial leaves elsewhere is the run's own, and no data for the others."""
    if not job.spec.workspace:
        return contextlib.nullcontext()
    inputs = job.spec.workspace.inputs
    return inputs.checking(inputs.trial_of(job.folder.path), str(scratch.path / ".journal"))
