"""The `_run` block of a dumped config.json: the name, params and links of the run it came from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from dlk.config import links as linking
from dlk.config.axes import Choice, Column, Expansion, label
from dlk.config.faults import error, quote
from dlk.config.node import MISSING, Node, Steps, canonical, from_python, value_at
from dlk.config.paths import ROOT, block_of, dotted, full, within
from dlk.errors import ConfigError, Diagnostic


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def is_lineage(value: Any) -> bool:
    """Whether a value has the form of a run's `follows`."""
    form = {"stage": str, "group": dict, "setting": str}
    return isinstance(value, list) and all(
        isinstance(each, dict) and all(isinstance(each.get(key), form[key]) for key in form)
        for each in value
    )


_FORMS: dict[str, Callable[[Any], bool]] = {
    "name": lambda value: isinstance(value, str),
    "params": lambda value: isinstance(value, dict),
    "paths": lambda value: isinstance(value, dict) and _is_texts(list(value.values())),
    "variables": _is_texts,
    "follows": is_lineage,
    "labels": _is_texts,
    "fixed": _is_texts,
    "pooled": _is_texts,
    "compared": _is_texts,
    "links": lambda value: isinstance(value, dict) and all(map(_is_texts, value.values())),
}


class Saved(NamedTuple):
    node: Node

    @property
    def variables(self) -> frozenset[str]:
        return frozenset(self.node.plain.get("variables", ()))

    @property
    def labels(self) -> list[Choice]:
        params, keys = self.node.plain.get("params", {}), self.node.plain.get("labels", ())
        return [label(key, params[key], self.node.place) for key in keys if key in params]

    def restore(
        self, expansion: Expansion, kinds: frozenset[str], warnings: list[Diagnostic]
    ) -> Expansion:
        """Give the run its old params as one-value axes, and its links so that overrides spread."""
        paths, params = self.node.plain.get("paths", {}), self.node.plain.get("params", {})
        unnamed = {*self.node.plain.get("labels", ()), *self.node.plain.get("fixed", ())}
        choices = []
        for index, (key, shown) in enumerate(params.items()):
            if key in paths and key not in unnamed:
                path = full(paths[key])
                column = Column(key, path, self.node.place, (-1, index), (), source="saved")
                choices.append(Choice(column, (), path, shown))
        searched = {choice.path for choice in expansion.choices}
        choices = [choice for choice in choices if choice.path not in searched]
        return Expansion(
            self._relink(expansion.node, kinds, warnings), (*choices, *expansion.choices)
        )

    def _relink(self, document: Node, kinds: frozenset[str], warnings: list[Diagnostic]) -> Node:
        """Restore the links that change nothing: values edited in the file stand as they are."""
        table = {
            source[1:] if source[:1] == "=" else f"root.{source}": [f"root.{t}" for t in targets]
            for source, targets in self.node.plain.get("links", {}).items()
        }
        while any(table.values()):
            entry = ("_link", from_python(table, self.node.place))
            linked = Node(document.value, document.place, (*document.directives, entry))
            try:
                after = linking.apply(linking.links_of(linked, kinds), linked.plain)
            except ConfigError:
                after = {}
            stale = [
                (source, target)
                for source, targets in table.items()
                for target in targets
                if not _agree(document.plain, after, tuple(target.split(".")))
            ]
            if not stale:
                return linked
            for source, target in stale:
                table[source].remove(target)
                message = f"{quote(target)} no longer follows {quote(source)}: they differ."
                warnings.append(Diagnostic(message, document.nearest(target.split(".")).place))
        return document


def _agree(before: Any, after: Any, path: Steps) -> bool:
    values = [value_at(before, path), value_at(after, path)]
    return MISSING not in values and canonical(values[0]) == canonical(values[1])


def read_saved(document: Node) -> Saved | None:
    node = document.child("_run")
    if node is None:
        return None
    hint = "dlk writes _run into config.json; restore it, or remove it."
    if not node.is_object:
        raise error("_run must be an object.", node.place, hint)
    for key, is_valid in _FORMS.items():
        if key in node.value and not is_valid(node.plain[key]):
            raise error(f"_run.{key} has the wrong form.", node.value[key].place, hint)
    return Saved(node)


def dump_links(links: linking.Links) -> dict[str, list[str]]:
    table: dict[str, list[str]] = {}
    for source, target, *_ in links.copies:
        # A value that was copied into itself cannot be copied again with the same result.
        if not within(source, target) and not within(target, source):
            formula = links.formulas.get(source)
            key = f"={formula.spelled_out}" if formula else dotted(source)
            table.setdefault(key, []).append(dotted(target))
    return table


def check_variable_reaches(saved: Saved, choice: Choice, links: linking.Links) -> None:
    """Refuse to override a variable whose link is gone, as nothing would change."""
    path = choice.path
    was_variable = dotted(path[: len(block_of(path)) + 2]) in saved.variables
    reads = (read for link in links.copies for read in links.reads(link.source))
    still_feeds = any(within(path, read) or within(read, path) for read in reads)
    if was_variable and not still_feeds and block_of(path) == ROOT:
        message = f"{quote(choice.column.key)} fed a link that this file no longer holds."
        raise error(
            message, choice.column.place, "Set the link's targets, or use the study's file."
        )
