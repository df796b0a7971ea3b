"""The check that starts a run's program, and so is no part of a dry run."""

from __future__ import annotations

from collections.abc import Sequence

from dlk.errors import ConfigError
from dlk.prepare.project import Project
from dlk.runs.spec import RunSpec


def ask_programs(project: Project, specs: Sequence[RunSpec]) -> None:
    """Raise what the parsers of these runs' scripts say against their values."""
    specs = [spec for spec in specs if spec.values.get("task.manager._name") == "command"]
    managers = [project.builder.resolver.resolve(spec.root).parts["manager"] for spec in specs]
    if not managers or not (ask := managers[0].hooks.ask_program):
        return
    runs = [(manager.arguments, spec.seed) for manager, spec in zip(managers, specs, strict=True)]
    found = ask(runs, specs[0].objective.monitor)
    if faults := [f._replace(place=specs[index].place(*f.path), path=()) for index, f in found]:
        raise ConfigError(*faults)
