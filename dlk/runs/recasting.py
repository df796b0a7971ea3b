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
    """For a stored run that is this spec's: also its group, which it may not have searched."""
    wanted = _roles_by_path([spec])
    own = {
        path: wanted.get(path, "pooled" if path in spec.pooled else None) for path in _paths(stored)
    }
    added = {k: v for k, v in group(spec).items() if spec.paths[k] not in own}
    follows = {"follows": spec.follows} if spec.follows not in ([], stored.follows) else {}
    return _with_roles(stored, own, spec.pooled, added, spec.paths) | follows


def beside(records: Mapping[str, Record], specs: Sequence[RunSpec]) -> dict[str, Changes]:
    """For the other runs in the specs' save_dir: the roles of the axes that they share."""
    wanted = _roles_by_path(specs)
    pooled = sorted({path for spec in specs for path in spec.pooled})
    found = {}
    for name, stored in records.items():
        was = _roles_by_path([stored])
        now = was | {path: wanted[path] for path in was if path in wanted}
        if now != was:
            found[name] = _with_roles(stored, now, pooled, {}, {})
    return found


def saved_roles(saved: Mapping[str, Any], record: Record) -> dict[str, Any]:
    """The `_run` block of a config.json, brought in line with its amended record."""
    added = [key for key in record.params if key not in saved.get("params", {})]
    labels = [*saved.get("labels", ()), *(key for key in added if key == VARIANT)]
    fixed = [*saved.get("fixed", ()), *(key for key in added if key != VARIANT)]
    listed = {
        role: [
            record.paths[key]
            for key in record.roles
            if record.roles[key] == role and key not in labels and record.paths[key] != SEED
        ]
        for role in ("pooled", "compared")
    }
    own = {"params": record.params, "paths": record.paths, "follows": record.follows}
    return {**saved, **own, **listed, "labels": labels, "fixed": fixed}


def _paths(run: Record | RunSpec) -> dict[str, str]:
    return {run.paths[key]: key for key in run.params if key in run.paths}


def _roles_by_path(runs: Sequence[Record | RunSpec]) -> dict[str, str | None]:
    """None for a tuned axis. The first release recorded no roles, and pooled the seed."""
    return {
        path: run.roles.get(key, "pooled" if path == SEED else None)
        for run in runs
        for path, key in _paths(run).items()
    }


def _with_roles(
    stored: Record,
    roles: Mapping[str, str | None],
    pooled: list[str],
    compared: dict[str, Any],
    paths: Mapping[str, str],
) -> Changes:
    roles = {SEED: "pooled"} | {path: role for path, role in roles.items() if role or path != SEED}
    is_same = all(roles.get(path) == role for path, role in _roles_by_path([stored]).items())
    if is_same and not compared and pooled == stored.pooled:
        return {}
    kept = {key: role for path, key in _paths(stored).items() if (role := roles.get(path))}
    return {
        "params": compared | stored.params,
        "paths": {key: paths[key] for key in compared} | stored.paths,
        "roles": dict.fromkeys(compared, "compared") | kept,
        "pooled": pooled,
    }
