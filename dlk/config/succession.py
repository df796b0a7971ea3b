"""What a later stage takes from the one before it: a winner's runs, or stand-ins for them."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from dlk.config.axes import Axis, Choice, Expansion
from dlk.config.node import canonical
from dlk.config.overrides import aims_at
from dlk.config.runs import PlannedRun

_UNKNOWN = "best"
_MOST_NUMBERS_TO_PROBE = 8


def parents(winner: Sequence[PlannedRun], edits: Sequence[Axis]) -> list[Expansion]:
    """The winner's replicates, ready for `edits`; of those that the edits make alike, one."""
    columns = [column for edit in edits for column in edit]
    kept: dict[str, Expansion] = {}
    for run in winner:
        choices = tuple(_settled(c) for c in run.linked.choices if c.column.source != "label")
        left = [c.shown for c in choices if not any(aims_at(e, c.path) for e in columns)]
        kept.setdefault(canonical(left), Expansion(run.linked.written, choices))
    return list(kept.values())


def _settled(choice: Choice) -> Choice:
    if choice.draw is None:
        return choice
    return choice._replace(column=choice.column.taking((), distribution=None), draw=None)


def stand_ins(runs: Sequence[PlannedRun]) -> list[list[PlannedRun]]:
    """The first setting of each group, showing a word for each value that has yet to win."""
    groups = defaultdict(list)
    for run in runs:
        groups[canonical(run.group) if run.roles else ""].append(run)
    found = []
    for group in groups.values():
        tuned = group[0].tuned
        setting = []
        open_keys: set[str] = set()
        for run in group:
            if run.tuned == tuned:
                setting.append(run)
            elif len(open_keys) < len(tuned):
                open_keys |= {key for key in tuned if run.params.get(key) != tuned[key]}
        found.append([_undecided(run, open_keys) for run in setting])
    return found


def _undecided(run: PlannedRun, keys: set[str]) -> PlannedRun:
    choices = [
        choice._replace(shown=_UNKNOWN) if key in keys or choice.draw else choice
        for key, choice in zip(run.params, run.linked.choices, strict=False)
    ]
    return dataclasses.replace(run, linked=run.linked._replace(choices=choices))


def possible_winners(runs: Sequence[PlannedRun]) -> list[PlannedRun]:
    """A few runs that between them have each tuned value; of many numbers, the two extremes."""
    found: dict[int, PlannedRun] = {}
    for key in dict.fromkeys(key for run in runs for key in run.params if key not in run.roles):
        examples = list({id(run.params[key]): run for run in runs if key in run.params}.values())
        is_numeric = all(isinstance(run.params[key], int | float) for run in examples)
        if is_numeric and len(examples) > _MOST_NUMBERS_TO_PROBE:
            examples.sort(key=lambda run: run.params[key])
            examples = [examples[0], examples[-1]]
        if len(examples) > 1:
            found |= {id(run): run for run in examples}
    return list(found.values())
