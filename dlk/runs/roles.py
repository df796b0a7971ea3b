"""Roles are no part of a run's identity, so stored runs take on those that the study now gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dlk.config import VARIANT
from dlk.runs.grouping import SEED, group
from dlk.runs.record import Record
from dlk.runs.spec import RunSpec

Changes = dict[str, Any]
"""New values for some fields of a record."""


def as_planned(stored: Record, spec: RunSpec) -> Changes:
    """What the record of this spec's run must change. It joins a group that it did not search."""
    wanted = dict.fromkeys([SEED, *spec.pooled], "pooled") | _by_path([spec])
    added = {k: v for k, v in group(spec).items() if spec.paths[k] not in stored.paths.values()}
    fields = {
        "params": added | stored.params,
        "paths": {key: spec.paths[key] for key in added} | stored.paths,
        "roles": dict.fromkeys(added, "compared") | _by_key(stored, wanted),
        "pooled": spec.pooled,
        "follows": spec.follows or stored.follows,
        "require": spec.require,
    }
    return {name: value for name, value in fields.items() if value != getattr(stored, name)}


def beside(records: Mapping[str, Record], specs: Sequence[RunSpec]) -> dict[str, Changes]:
    """What the other records of a save_dir must change: shared axes' roles, and `_require`."""
    wanted = _by_path(specs)
    pooled = sorted({path for spec in specs for path in spec.pooled})
    roles = {name: _by_key(each, _by_path([each]) | wanted) for name, each in records.items()}
    changes: dict[str, Changes] = {
        n: {"roles": r, "pooled": pooled} for n, r in roles.items() if r != records[n].roles
    }
    for name, each in records.items():
        if each.require != specs[0].require and each.study in ("", specs[0].study):
            changes.setdefault(name, {})["require"] = specs[0].require
    return changes


def saved_roles(saved: Mapping[str, Any], record: Record) -> dict[str, Any]:
    """The `_run` block of a config.json, brought in line with its amended record."""
    added = [key for key in record.params if key not in saved.get("params", {})]
    labels = [*saved.get("labels", ()), *(key for key in added if key == VARIANT)]
    fixed = [*saved.get("fixed", ()), *(key for key in added if key != VARIANT)]
    listed: dict[str, list[str]] = {"pooled": [], "compared": []}
    for key, role in record.roles.items():
        if key not in labels and record.paths[key] != SEED:
            listed[role].append(record.paths[key])
    own = {"params": record.params, "paths": record.paths, "follows": record.follows}
    return {**saved, **own, **listed, "labels": labels, "fixed": fixed}


def _by_path(runs: Sequence[Record | RunSpec]) -> dict[str, str]:
    """The role of each searched path, which is "" for a tuned one."""
    return {path: run.roles.get(key, "") for run in runs for key, path in run.paths.items()}


def _by_key(stored: Record, by_path: Mapping[str, str]) -> dict[str, str]:
    return {key: role for key, path in stored.paths.items() if (role := by_path.get(path))}
