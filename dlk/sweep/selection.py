"""`--only`: a subset of the runs, by name."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from typing import Any

from dlk.errors import ConfigError, Fault, Place, did_you_mean


def select(runs: Sequence[Any], glob: str | None) -> list[Any]:
    """The jobs, or planned runs, that `--only` names."""
    if glob is None:
        return list(runs)
    chosen = [run for run in runs if run.name == glob or fnmatch.fnmatchcase(run.name, glob)]
    if not runs:
        hint = "With a _sampler it chooses among the trials proposed so far, and there are none."
        raise ConfigError(Fault(f'--only "{glob}" matches no run.', Place("command line"), hint))
    if not chosen:
        names = [run.name for run in runs]
        hint = f"{did_you_mean(glob, names[:1000])}The first run is {names[0]}; * matches anything."
        raise ConfigError(Fault(f'--only "{glob}" matches no run.', Place("command line"), hint))
    return chosen
