"""`--dry-run`: the plan, as a table of what varies or as JSON."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dlk.config import load_plan
from dlk.sweep.source import select
from dlk.sweep.space import known_runs

if TYPE_CHECKING:
    from dlk.sweep.sweep import Sweep

_SAMPLED = "These are the trials known so far: the _sampler proposes the others as the study runs."


class _Row(NamedTuple):
    name: str
    root: dict[str, Any]
    params: dict[str, Any]
    action: str = "train"


def show_unchecked(
    config: Path,
    overrides: Sequence[str],
    searches: Sequence[str],
    presets: Sequence[Path],
    only: str | None,
    *,
    as_json: bool,
) -> None:
    if config.is_dir():
        from dlk.weights.locate import find_config

        config = find_config(config)
    plan = load_plan(config, overrides=overrides, searches=searches, presets=presets)
    for warning in plan.warnings:
        print(warning.as_warning(), file=sys.stderr)
    if plan.sampler:
        print(_SAMPLED, file=sys.stderr)
    runs = select(known_runs(plan), only)
    _show([_Row(run.name, run.root, run.params) for run in runs], as_json=as_json)


def show_checked(sweep: Sweep, *, as_json: bool) -> None:
    for message in sweep.messages:
        print(message, file=sys.stderr)
    if sweep.sampler:
        print(f"{_SAMPLED} It will go on to {sweep.sampler.trials} trials.", file=sys.stderr)
    rows = [_Row(job.name, job.spec.root, job.spec.params, job.action) for job in sweep.jobs]
    _show(rows, as_json=as_json)


def _show(rows: Sequence[_Row], *, as_json: bool) -> None:
    if as_json:
        lines = (json.dumps({"name": row.name, "config": {"root": row.root}}) for row in rows)
        print("[", ",\n".join(lines), "]", sep="\n")
        return
    keys = list(dict.fromkeys(key for row in rows for key in row.params))
    table = [["run", *keys, "action"]]
    for row in rows:
        cells = [_cell(row.params[key]) if key in row.params else "" for key in keys]
        table.append([row.name, *cells, row.action])
    if all(row.action == "train" for row in rows):
        table = [cells[:-1] for cells in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        print("  ".join(map(str.ljust, cells, widths)).rstrip())
    print(f"{len(rows):,} run{'s' * (len(rows) != 1)}")


def _cell(value: Any) -> str:
    is_bare = isinstance(value, str) and value.isprintable() and value
    text = value if is_bare else json.dumps(value, ensure_ascii=False)
    return str(text if text.isprintable() else json.dumps(value))
