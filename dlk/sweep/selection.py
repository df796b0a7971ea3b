"""The runs and stages that `--only` and `--stage` ask for."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from typing import Any

from dlk.config import Plan, Stage
from dlk.errors import ConfigError, Diagnostic, Place, did_you_mean


def select(runs: Sequence[Any], glob: str | None, *, may_miss: bool = False) -> list[Any]:
    """The jobs, or planned runs, that `--only` names. They may all be in another stage."""
    if glob is None:
        return list(runs)
    chosen = [
        run
        for run in runs
        if any(n == glob or fnmatch.fnmatchcase(n, glob) for n in (run.name, run.full_name) if n)
    ]
    if not chosen and not may_miss:
        raise no_match(glob, [run.name for run in runs])
    return chosen


def no_match(glob: str, names: Sequence[str]) -> ConfigError:
    hint = "With a _sampler it chooses among the trials proposed so far, and there are none."
    if names:
        hint = f"{did_you_mean(glob, names[:1000])}The first run is {names[0]}; * matches anything."
    return ConfigError(Diagnostic(f'--only "{glob}" matches no run.', Place("command line"), hint))


def needed(plan: Plan, name: str | None) -> list[Stage]:
    """The stage of this name and those that it goes on from, in order; or else all."""
    by_name = {stage.name: stage for stage in plan.stages}
    if name is None:
        return plan.stages
    if name not in by_name:
        known = f"The stages are: {', '.join(by_name)}." if by_name else "It has no _stages."
        message = f'--stage: this study has no stage "{name}".'
        raise ConfigError(
            Diagnostic(message, Place("command line"), did_you_mean(name, by_name) + known)
        )
    follows = by_name[name].follows
    return [*(needed(plan, follows) if follows else ()), by_name[name]]


def only_in(stage: str, glob: str | None) -> str | None:
    """What `--only` asks of one stage. It may start with a stage's name, as in `tune/*`."""
    if glob is None or "/" not in glob:
        return glob
    which, _, rest = glob.partition("/")
    return rest if fnmatch.fnmatchcase(stage, which) else ""
