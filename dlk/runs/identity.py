"""When two runs are the same run: their values, their data and their starting weights."""

from __future__ import annotations

import enum
import json
import math
import re
from collections.abc import Iterable
from typing import Any

from dlk.config import BUDGET_KEYS
from dlk.hashing import hash_json
from dlk.runs.record import Record
from dlk.runs.spec import RunSpec

BUDGET_PATHS = tuple(f"task.manager.config.{key}" for key in sorted(BUDGET_KEYS))
_INPUTS = {"data": "the data", "weights": "the starting weights"}


class Relation(enum.Enum):
    SAME = enum.auto()
    LARGER_BUDGET = enum.auto()
    DIFFERENT = enum.auto()


def budget(run: Record | RunSpec) -> list[Any]:
    return [run.values.get(path) for path in BUDGET_PATHS]


def digest(record: Record | RunSpec, keys: Iterable[str]) -> str:
    """Hash these values, the budget aside, with the data and the starting weights."""
    values = {key: record.values[key] for key in keys if key not in BUDGET_PATHS}
    inputs = [record.hashes.get(name) for name in _INPUTS]
    return hash_json([values, inputs])


def compare(stored: Record, wanted: RunSpec) -> Relation:
    """Where `wanted` has a default, `stored` may have nothing."""
    changed = _changed_values(stored, wanted)
    if _changed_inputs(stored, wanted) or any(key not in BUDGET_PATHS for key in changed):
        return Relation.DIFFERENT
    if not changed:
        return Relation.SAME
    larger = all(limit(wanted.values.get(k)) >= limit(stored.values.get(k)) for k in changed)
    # A run with no limit at all, once stopped, can be given one.
    is_endless = all(limit(each) == math.inf for each in budget(stored))
    if not (larger or (is_endless and stored.state != "done")) or stored.depends_on_budget:
        return Relation.DIFFERENT
    return Relation.SAME if stored.state == "pruned" else Relation.LARGER_BUDGET


def differences(stored: Record, wanted: RunSpec) -> dict[str, str]:
    """Each path that differs, with a sentence that gives both values."""
    found = {}
    for key in _changed_values(stored, wanted):
        was, now = _show(stored.values, key), _show(wanted.values, key)
        found[key] = f"{key} was {was} and is now {now}"
        if was.startswith('"sha256:') and now.startswith('"sha256:'):
            found[key] = f'{key} was {was[:20]}" and is now {now[:20]}": its content has changed'
        if key in BUDGET_PATHS and stored.depends_on_budget:
            found[key] += " (its schedule depends on the total, so it cannot be continued)"
    for name in _changed_inputs(stored, wanted):
        was, now = (hashes.get(name, "none")[:12] for hashes in (stored.hashes, wanted.hashes))
        found["config.data_path" if name == "data" else name] = (
            f"{_INPUTS[name]} changed: the hash was {was} and is now {now}"
        )
    return found


def changed_data(stored: Record, wanted: RunSpec) -> list[str]:
    """What differs, if the two are one run but for the content of their data; or else nothing."""
    changed = [key for key in _changed_values(stored, wanted) if key not in BUDGET_PATHS]
    is_content = (_bare(stored.values.get(k)) == _bare(wanted.values.get(k)) for k in changed)
    inputs = _changed_inputs(stored, wanted)
    return changed + inputs if all(is_content) and "weights" not in inputs else []


def _bare(value: Any) -> str:
    return re.sub(r"sha256:\w+", "", repr(value))


def _changed_values(stored: Record, wanted: RunSpec) -> list[str]:
    old, new = stored.values, wanted.values
    # repr tells 1 from 1.0, which Lightning reads as one batch and as all of them.
    changed = [
        k for k in new if (repr(old[k]) != repr(new[k]) if k in old else k not in wanted.defaults)
    ]
    return changed + [key for key in old if key not in new]


def _changed_inputs(stored: Record, wanted: RunSpec) -> list[str]:
    return [name for name in _INPUTS if stored.hashes.get(name) != wanted.hashes.get(name)]


def limit(budget: Any) -> float:
    return budget if isinstance(budget, int) and budget >= 0 else math.inf


def _show(values: dict[str, Any], key: str) -> str:
    return json.dumps(values[key], ensure_ascii=False) if key in values else "not set"
