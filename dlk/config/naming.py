"""What each run is called, and each of its choices: in its name, and in `params`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from dlk.config.axes import Choice
from dlk.config.faults import Faults, error, quote
from dlk.config.links import why_missing
from dlk.config.names import folder_key, literal, name_part, safe_name, with_suffix
from dlk.config.node import MISSING, Node, Steps, canonical, value_at
from dlk.config.overrides import outline
from dlk.config.paths import block_of, dotted, locate_in_run, split, within
from dlk.config.runs import Linked, leaves
from dlk.config.saved import Saved
from dlk.credentials import hide
from dlk.errors import ConfigError, Diagnostic, NameCollision

T = TypeVar("T", bound=Hashable)


@dataclass
class Namer:
    focus: Node
    kinds: frozenset[str]
    saved: Saved | None
    fallback: str
    is_part: bool = False
    """The runs are one group's among others, so even a single one shows its values."""

    def names(self, runs: Sequence[Linked]) -> list[tuple[str, str]]:
        """Each run's name, and the same before it was cut to a folder's length."""
        labels = name_labels(choice for run in runs for choice in run.choices)
        if self.saved:
            names = self._rerun_names(runs, labels, self.saved)
        elif self.focus.value:
            names = self._focus_names(runs)
        elif len(runs) == 1 and not self.is_part and all(map(_is_fixed, runs[0].choices)):
            names = [self._root_name(runs[0])]
        else:
            names = self._searched_names(runs, labels)
        short = [safe_name(name) for name in names]
        self.check_distinct(short, runs)
        return list(zip(short, names, strict=True))

    def _root_name(self, run: Linked) -> str:
        name = value_at(run.document, ("root", "_name"))
        return self.fallback if name is MISSING else str(name)

    def _searched_names(self, runs: Sequence[Linked], labels: dict[Steps, str]) -> list[str]:
        names = [_joined(run.choices, labels) or self._root_name(run) for run in runs]
        # Different values can print alike: 1 and "1", or 64 and [64].
        uses = Counter(names)
        return [
            with_suffix(name, f"-{run.digest[:8]}") if uses[name] > 1 else name
            for name, run in zip(names, runs, strict=True)
        ]

    def _focus_paths(self, run: Linked) -> list[Steps]:
        return [
            locate_in_run(run.written.shape, (), split(key, label.place), self.kinds, label.place)
            for key, label in self.focus.value.items()
        ]

    def _focus_names(self, runs: Sequence[Linked]) -> list[str]:
        faults = Faults()
        names = []
        paths = {run.written.shape: run for run in runs}
        located = {shape: self._focus_paths(run) for shape, run in paths.items()}
        for run in runs:
            shown = located[run.written.shape]
            groups = {c.path: c.shown for c in run.choices if c.column.source == "label"}
            parts = [name_part(path[-1], groups[path]) for path in groups if path not in shown]
            for (key, label), path in zip(self.focus.value.items(), shown, strict=True):
                value = groups.get(path, value_at(run.document, path))
                if value is MISSING:
                    message = f"the _focus path {quote(key)} does not exist."
                    faults.add(error(message, label.place, why_missing(run.document, path)))
                parts.append(literal(f"{label.value}{hide(value, path[-1])}"))
            faults.raise_any()
            names.append("_".join(parts))
        return names

    def _rerun_names(
        self, runs: Sequence[Linked], labels: dict[Steps, str], saved: Saved
    ) -> list[str]:
        """Names for a dumped config: its own name, or that name's form with the new values."""
        old = saved.node.plain
        was = {old.get("paths", {}).get(key): value for key, value in old.get("params", {}).items()}

        def is_old(choice: Choice) -> bool:
            path = dotted(choice.path)
            return path in was and canonical(was[path]) == canonical(choice.shown)

        def changed(run: Linked) -> list[Choice]:
            return [choice for choice in run.choices if choice.draw or not is_old(choice)]

        if len(runs) == 1 and "name" in old and not changed(runs[0]):
            return [old["name"]]
        if self.focus.value:
            try:
                names = self._focus_names(runs)
            except ConfigError:
                return self._searched_names(runs, labels)
            for index, run in enumerate(runs):
                shown = [run.links.origin_of(path) for path in self._focus_paths(run)]
                unseen = [c for c in changed(run) if not any(within(p, c.path) for p in shown)]
                names[index] = "_".join(filter(None, [names[index], _joined(unseen, labels)]))
            if len(set(map(folder_key, names))) == len(names):
                return names
        return self._searched_names(runs, labels)

    def check_distinct(self, names: Sequence[str], runs: Sequence[Linked]) -> None:
        first: dict[str, int] = {}
        for index, name in enumerate(names):
            other = first.setdefault(folder_key(name), index)
            if other == index:
                continue
            differing = _differences(runs[other], runs[index])
            keys = ", ".join(map(dotted, differing))
            what = f"one name, {quote(name)}"
            if name != names[other]:
                what = f"names that differ only in case, {quote(names[other])} and {quote(name)}"
            if self.focus.value:
                message, place = f"_focus gives two runs {what}.", self.focus.place
                hint = f"They differ in: {keys}. Add what tells them apart to _focus."
            else:
                message, place = (
                    f"two runs get {what}.",
                    runs[index].place(next(iter(differing), ())),
                )
                hint = f"They differ in: {keys}. On macOS and Windows they would share a folder."
            raise NameCollision(Diagnostic(message, place, hint))


def _is_fixed(choice: Choice) -> bool:
    return choice.column.source == "file" and not choice.column.distribution


def _joined(choices: Sequence[Choice], labels: dict[Steps, str]) -> str:
    return "_".join(name_part(labels[choice.path], choice.shown) for choice in choices)


def _differences(a: Linked, b: Linked) -> list[Steps]:
    first, second = ({p: canonical(v) for p, v in leaves(run.document, ())} for run in (a, b))
    return [path for path in first | second if first.get(path) != second.get(path)]


def param_keys(choices: Iterable[Choice]) -> dict[tuple[Steps, str], str]:
    """By owner and written key: that key, with as much of its block's path as sets it apart."""

    def spellings(item: tuple[Steps, str]) -> list[str]:
        owner, key = item
        block = block_of(owner)[1:]
        partial = [".".join((*block[start:], key)) for start in reversed(range(len(block)))]
        return [key, *partial, ".".join((*owner[1:], key)), ".".join((*owner, key))]

    return _shortest_distinct({(c.owner, c.column.key) for c in choices}, spellings)


def name_labels(choices: Iterable[Choice]) -> dict[Steps, str]:
    """By path: its last step, with as many steps before that as set it apart."""

    def spellings(path: Steps) -> list[str]:
        steps = outline(path) or path
        starts = [i for i, step in enumerate(steps) if not step.lstrip("-").isdigit()]
        return [*(".".join(steps[start:]) for start in reversed(starts)), dotted(path)]

    return _shortest_distinct({choice.path for choice in choices}, spellings)


def _shortest_distinct(items: set[T], spellings: Callable[[T], Sequence[str]]) -> dict[T, str]:
    remaining = {item: list(spellings(item)) for item in items}
    while True:
        users = defaultdict(list)
        for options in remaining.values():
            users[options[0]].append(options)
        clashing = [o for group in users.values() if len(group) > 1 for o in group if len(o) > 1]
        if not clashing:
            return {item: options[0] for item, options in remaining.items()}
        for options in clashing:
            del options[0]
