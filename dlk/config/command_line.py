"""The command line's overrides and searches, sorted by what they change."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dlk.config.axes import Axes, Axis
from dlk.config.edits import last_wins
from dlk.config.faults import Faults
from dlk.config.node import Node
from dlk.config.overrides import parse_value, read_override, read_search, split_override
from dlk.config.paths import VARIANT
from dlk.config.sections import is_stage_section, is_top_level, override_top_level


class CommandLine:
    def __init__(
        self, document: Node, overrides: Sequence[str], searches: Sequence[str], faults: Faults
    ) -> None:
        self.document = document
        """With the changes that hold for every stage."""
        self.sections: list[tuple[str, Node]] = []
        """The changes to what a stage may set too."""
        self.picks: Node | None = None
        """The variants that it asks for."""
        typed: list[tuple[str, Callable[[str, Axes], Axis], str]] = []
        for read, texts in ((read_override, overrides), (read_search, searches)):
            for text in texts:
                with faults.gather():
                    key, value = split_override(text)
                    if read is read_search or not is_top_level(key):
                        typed.append((key, read, text))
                    elif is_stage_section(key):
                        self.sections.append((key, parse_value(value)))
                    else:
                        self.document = override_top_level(self.document, key, parse_value(value))
        variants = self.document.child("_variants")
        self._edits = []
        for key, reader, text in typed:
            if key == VARIANT and variants and variants.value:
                self.picks = parse_value(split_override(text)[1])
            else:
                self._edits.append((reader, text))

    def edits(self, axes: Axes, faults: Faults) -> list[Axis]:
        edits = []
        for read, text in self._edits:
            with faults.gather():
                edits.append(read(text, axes))
        return last_wins(edits, faults)
