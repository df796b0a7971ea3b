"""A save_dir's `.plan.json`: its stages and its planned groups, which no run's folder can tell.

Reports read it to keep the config's order, and to know what has not started. Nothing trains by it.
"""

from __future__ import annotations

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from dlk.config import safe_name
from dlk.errors import ConfigError, Diagnostic, Place
from dlk.files import file_lock, write_json
from dlk.runs import migrate
from dlk.runs.grouping import disagree, group, group_key, token
from dlk.runs.spec import Job, RunSpec
from dlk.runs.store import RunStore

_FILE = ".plan.json"


@dataclass
class PlannedGroup:
    """What the last command meant to train for one combination of compared values."""

    group: dict[str, Any] = field(default_factory=dict)
    runs: list[str] = field(default_factory=list)
    """The folder names of a grid."""
    trials: int = 0
    """How many trials a sampler is to propose."""
    ranges: dict[str, list[Any]] = field(default_factory=dict)
    """A sampler's axes, by key: a distribution's name and ends, or "list" and the values."""

    @property
    def key(self) -> Hashable:
        return token(self.group) if self.group else None


@dataclass
class StoredPlan:
    stages: list[str] = field(default_factory=list)
    groups: dict[Hashable, PlannedGroup] = field(default_factory=dict)
    """By `group_key`, in the config's order."""


def read(save_dir: Path) -> StoredPlan:
    file = save_dir / _FILE
    try:
        stored = json.loads(file.read_bytes()) if file.exists() else migrate.read_plan(save_dir)
        names, groups = stored["stages"], [PlannedGroup(**each) for each in stored["groups"]]
        kinds = {tuple(map(type, vars(each).values())) for each in groups}
        if kinds - {(dict, list, int, dict)} or names != [safe_name(str(n)) for n in names]:
            raise ValueError("it is not what dlk writes")
    except (OSError, LookupError, TypeError, ValueError) as error:
        hint = "The study's command writes it anew."
        raise ConfigError(Diagnostic(f"cannot be read: {error}.", Place(str(file)), hint)) from None
    return StoredPlan(names, {each.key: each for each in groups})


def read_or_empty(save_dir: Path) -> StoredPlan:
    """The stored plan, for a command that goes on to replace a damaged one."""
    with contextlib.suppress(ConfigError):
        return read(save_dir)
    return StoredPlan()


def stages(save_dir: Path) -> list[Path]:
    """The folders of a study's stages, in order; none for a study without stages."""
    return [save_dir / name for name in read(save_dir).stages]


def study_dir(save_dir: Path) -> Path:
    """The folder that holds all the stages, if `save_dir` is one of them; or else `save_dir`."""
    return save_dir.parent if save_dir.name in read_or_empty(save_dir.parent).stages else save_dir


def write_stages(save_dir: Path, names: Sequence[str]) -> None:
    _update(save_dir, lambda old: replace(old, stages=list(names)))


def write_groups(store: RunStore, planned: Sequence[PlannedGroup]) -> None:
    """Store these groups. Those that the command leaves out keep their place, if they have runs."""
    new = {each.key: each for each in planned}

    def merged(old: StoredPlan) -> StoredPlan:
        left_out = old.groups.keys() - new.keys()
        begun = left_out and left_out & set(map(group_key, store.records.values()))
        # A group that one of the new ones takes in, or divides, is from before a change of roles.
        others = {k for k in begun if all(disagree(old.groups[k].group, p.group) for p in planned)}
        kept = {key: each for key, each in old.groups.items() if key in new or key in others}
        return replace(old, groups=kept | new if others else new)

    _update(store.save_dir, merged)


def write_grid(jobs: Iterable[Job], store_of: Callable[[RunSpec], RunStore]) -> None:
    """Store a grid's groups. A grid that has never had any needs no plan."""
    stores: dict[RunStore, dict[Hashable, PlannedGroup]] = defaultdict(dict)
    for job in jobs:
        planned, key = stores[store_of(job.spec)], group_key(job.spec)
        planned.setdefault(key, PlannedGroup(group(job.spec))).runs.append(job.name)
    for store, planned in stores.items():
        has_plan = (store.save_dir / _FILE).exists() or read_or_empty(store.save_dir).groups
        if any(planned) or has_plan:
            write_groups(store, list(planned.values()))


def _update(save_dir: Path, change: Callable[[StoredPlan], StoredPlan]) -> None:
    def as_json(plan: StoredPlan) -> dict[str, Any]:
        return {"stages": plan.stages, "groups": [*map(asdict, plan.groups.values())]}

    with contextlib.suppress(ConfigError):  # a damaged one is replaced
        if as_json(change(old := read(save_dir))) == as_json(old):
            return
    with contextlib.suppress(OSError):  # such a folder fails its runs, with the cause
        save_dir.mkdir(parents=True, exist_ok=True)
        with file_lock(save_dir / ".plan.lock"):  # commands may start together
            write_json(save_dir / _FILE, as_json(change(read_or_empty(save_dir))))
