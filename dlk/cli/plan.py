"""`--dry-run`: the plan, as a table of what varies or as JSON."""

from __future__ import annotations

import json
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dlk.config import Stage, collector_paused, load_plan
from dlk.report.alignment import as_lines
from dlk.report.wording import counted
from dlk.sweep.search.space import known_runs
from dlk.sweep.selection import needed, no_match, only_in, select

if TYPE_CHECKING:
    from dlk.runs.spec import RunSpec
    from dlk.sweep.stages import Stages
    from dlk.sweep.sweep import Sweep

_SAMPLED = "These are the trials known so far: the _sampler proposes the others as the study runs."
_WAIT = "wait"
_MOST_KNOWN = 5000


class _PlanRow(NamedTuple):
    name: str
    root: dict[str, Any]
    params: dict[str, Any]
    action: str = "train"
    stage: Stage | None = None


@collector_paused()
def show_unchecked(
    config: Path,
    overrides: Sequence[str],
    searches: Sequence[str],
    presets: Sequence[Path],
    only: str | None,
    stage: str | None,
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
    known = known_runs(plan)
    rows = [] if plan.stage else [_PlanRow(r.name, r.root, r.params) for r in select(known, only)]
    for each in needed(plan, stage):
        runs = plan.previews[each.name].runs if each.follows else known
        for run in select(runs, only_in(each.name, only), may_miss=True):
            rows.append(
                _PlanRow(run.name, run.root, run.params, _WAIT if each.follows else "train", each)
            )
    if only is not None and not rows:
        raise no_match(only, [run.name for run in known])
    _show(rows, as_json=as_json)


def show_checked(study: Sweep | Stages, *, as_json: bool) -> None:
    from dlk.sweep.stages import Stages

    for message in study.messages:
        print(message, file=sys.stderr)
    rows = []
    if isinstance(study, Stages):
        if count := len(study.adopted):
            print(f"{counted(count, 'stored run')} will move to the first stage.", file=sys.stderr)
        adopted = set(study.adopted.values())
        for step in study.steps.values():
            rows += _rows(step.sweep, adopted) if step.sweep else []
            rows += [
                _PlanRow(r.name, r.root, r.params, _WAIT, step.stage) for r in study.chosen(step)
            ]
    else:
        rows = _rows(study)
    _show(rows, as_json=as_json)


def _rows(sweep: Sweep, adopted: Collection[RunSpec] = ()) -> list[_PlanRow]:
    if sweep.sampler:
        each = " for each group" if sweep.plan.runs[0].group else ""
        print(f"{_SAMPLED} It will go on to {sweep.sampler.trials} trials{each}.", file=sys.stderr)
    if sweep.plan.race_margin is not None:
        print("A _race adds replicates as they are needed; these are due so far.", file=sys.stderr)
    if count := len(sweep.matcher.superseded):
        print(
            f"{count:,} stored runs follow an older winner, and will be set aside.", file=sys.stderr
        )
    if sentence := sweep.savings():
        print(sentence, file=sys.stderr)
    actions = {job: "move" if job.spec in adopted else job.action for job in sweep.jobs}
    stage = sweep.plan.stage
    return [_PlanRow(j.name, j.spec.root, j.spec.params, actions[j], stage) for j in sweep.jobs]


def _encoded(value: Any, known: dict[int, str]) -> str:
    """A root as JSON. Runs share most of their blocks, so each object is encoded once."""
    if id(value) not in known:
        if type(value) is dict and dict in map(type, value.values()):
            pairs = [f"{_encoded(k, known)}: {_encoded(v, known)}" for k, v in value.items()]
            text = f"{{{', '.join(pairs)}}}"
        else:
            text = json.dumps(value)
        if len(known) > _MOST_KNOWN:  # a run's outer blocks are its own, and would fill the memory
            known.clear()
        known[id(value)] = text
    return known[id(value)]


def _as_json(row: _PlanRow, known: dict[int, str]) -> str:
    stage = {"stage": row.stage.name} if row.stage else {}
    waits = {"waits_for": row.stage.follows} if row.stage and row.action == _WAIT else {}
    head = json.dumps({"name": row.name, **stage, **waits}).removesuffix("}")
    return f'{head}, "config": {{"root": {_encoded(row.root, known)}}}}}'


def _show(rows: Sequence[_PlanRow], *, as_json: bool) -> None:
    if as_json:
        known: dict[int, str] = {}
        print("[", ",\n".join(_as_json(row, known) for row in rows), "]", sep="\n")
        return
    keys = list(dict.fromkeys(key for row in rows for key in row.params))
    table = [["run", *keys, "action"]]
    for row in rows:
        cells = [_cell(row.params[key]) if key in row.params else "" for key in keys]
        name = f"{row.stage.name}/{row.name}" if row.stage else row.name
        table.append([name, *cells, row.action])
    if all(row.action == "train" for row in rows):
        table = [cells[:-1] for cells in table]
    print("\n".join(as_lines(table)))
    print(counted(len(rows), "run"))


def _cell(value: Any) -> str:
    if type(value) in (int, float):
        return repr(value)
    is_bare = isinstance(value, str) and value.isprintable() and value
    text = value if is_bare else json.dumps(value, ensure_ascii=False)
    return str(text if text.isprintable() else json.dumps(value))
