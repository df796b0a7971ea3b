"""The checks that start a run's script, and so are no part of a dry run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from dlk.credentials import fill_secrets
from dlk.errors import ConfigError, Diagnostic, Place
from dlk.prepare.project import Project
from dlk.runs.folder import set_aside
from dlk.runs.scoring import Notes
from dlk.runs.spec import Job

Run = tuple[Mapping[str, Any], Callable[[Sequence[str]], Place | None] | None]
"""A run's `root`, and what tells where a path in it was written."""


def ask_programs(project: Project, runs: Iterable[Run]) -> None:
    """Raise what the parsers of these runs' scripts say against their values."""
    runs = [
        r for r in runs if (r[0].get("task", {}).get("manager") or {}).get("_name") == "command"
    ]
    if not runs:
        return
    from dlk.managers.command.patterns import LineReader
    from dlk.managers.command.question import sweep_faults
    from dlk.managers.command.script import Script

    configs = [project.builder.resolver.resolve(root) for root, _ in runs]
    given = [(fill_secrets(each.parts["manager"].arguments), each.settings) for each in configs]
    reader = LineReader(given[0][0].get("metrics") or {}, given[0][1].monitor)
    found = sweep_faults([(Script.of(each), settings.seed) for each, settings in given], reader)
    if faults := [_placed(fault, runs[index]) for index, fault in found]:
        raise ConfigError(*faults)


def raise_refusals(jobs: Sequence[Job]) -> None:
    """If each of these new runs ended at its script's parser, that is a mistake in the study."""
    refusals = [(Notes.read(job.folder) or Notes()).refusals for job in jobs]
    if jobs and all(refusals) and not any(job.seen_attempts for job in jobs):
        set_aside(job.folder for job in jobs)  # or they would keep their names from the right runs
        raise ConfigError(
            *(
                _placed(Diagnostic.at(*fault), (job.spec.root, job.spec.locate))
                for job, faults in zip(jobs, refusals, strict=True)
                for fault in faults
            )
        )


def _placed(fault: Diagnostic, run: Run) -> Diagnostic:
    return fault._replace(place=run[1](fault.path) if run[1] else None, path=())
