"""What the last command planned for each group, which no run's own folder can tell.

Reports read it to keep the config's order, and to know what has not started. Nothing trains by it.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dlk.errors import ConfigError, Diagnostic, Place
from dlk.runs.files import write_json
from dlk.runs.grouping import disagree, group, group_key, token
from dlk.runs.spec import Job, RunSpec
from dlk.runs.store import RunStore

_FILE = ".outline.json"


@dataclass
class PlannedGroup:
    group: dict[str, Any] = field(default_factory=dict)
    runs: list[str] = field(default_factory=list)
    """A grid's folders."""
    trials: int = 0
    """How many a sampler is to propose."""
    ranges: dict[str, list[Any]] = field(default_factory=dict)
    """A sampler's, by key: a distribution's name and ends, or "list" and the values."""

    @property
    def key(self) -> Hashable:
        return token(self.group) if self.group else None


def read(save_dir: Path) -> dict[Hashable, PlannedGroup]:
    """By `group_key`, in order."""
    try:
        planned = [PlannedGroup(**each) for each in json.loads((save_dir / _FILE).read_bytes())]
        kinds = [list(map(type, vars(each).values())) for each in planned]
        if any(each != [dict, list, int, dict] for each in kinds):
            raise ValueError("it is not what dlk writes")
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, TypeError, ValueError) as error:
        hint = "The study's command writes it anew."
        fault = Diagnostic(f"cannot be read: {error}.", Place(str(save_dir / _FILE)), hint)
        raise ConfigError(fault) from None
    return {each.key: each for each in planned}


def write(store: RunStore, planned: Sequence[PlannedGroup]) -> None:
    """A command for some of the groups leaves the others that have runs as they were, in place."""
    try:
        old = read(store.save_dir)
    except ConfigError:
        old = {}
    new = {each.key: each for each in planned}
    begun = set(map(group_key, store.records.values())) if old.keys() - new.keys() else set()
    # A group that one of the new ones takes in, or divides, is from before a change of roles.
    others = {
        k for k in begun & old.keys() if all(disagree(old[k].group, p.group) for p in planned)
    }
    kept = {key: each for key, each in old.items() if key in new or key in others}
    merged = list((kept | new if kept.keys() - new.keys() else new).values())
    if merged != list(old.values()):
        with contextlib.suppress(OSError):  # such a folder fails its runs, with the cause
            store.save_dir.mkdir(parents=True, exist_ok=True)
            write_json(store.save_dir / _FILE, [vars(each) for each in merged])


def write_grid(jobs: Iterable[Job], store_of: Callable[[RunSpec], RunStore]) -> None:
    """A grid that has never had groups needs no outline."""
    stores: dict[RunStore, dict[Hashable, PlannedGroup]] = defaultdict(dict)
    for job in jobs:
        planned, key = stores[store_of(job.spec)], group_key(job.spec)
        if key not in planned:
            planned[key] = PlannedGroup(group(job.spec))
        planned[key].runs.append(job.name)
    for store, planned in stores.items():
        if any(planned) or os.path.exists(store.save_dir / _FILE):
            write(store, list(planned.values()))
