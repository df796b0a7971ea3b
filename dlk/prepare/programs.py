"""The check that starts a run's program, and so is no part of a dry run."""

from __future__ import annotations

from collections.abc import Sequence

from dlk.credentials import fill_secrets
from dlk.errors import ConfigError
from dlk.prepare.project import Project
from dlk.runs.spec import RunSpec


def ask_programs(project: Project, specs: Sequence[RunSpec]) -> None:
    """Raise what the parsers of these runs' scripts say against their values."""
    specs = [spec for spec in specs if spec.values.get("task.manager._name") == "command"]
    if not specs:
        return
    from dlk.managers.command.patterns import LineReader
    from dlk.managers.command.question import sweep_faults
    from dlk.managers.command.script import Script

    given = [project.builder.resolver.resolve(s.root).parts["manager"].arguments for s in specs]
    runs = [(Script.of(fill_secrets(a)), spec.seed) for a, spec in zip(given, specs, strict=True)]
    reader = LineReader(given[0].get("metrics") or {}, specs[0].objective.monitor)
    found = sweep_faults(runs, reader)
    if faults := [f._replace(place=specs[index].place(*f.path), path=()) for index, f in found]:
        raise ConfigError(*faults)
