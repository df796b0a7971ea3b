"""Finding and reading presets: FOLDER/KIND/NAME.hjson, from the first folder that has it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from dlk.config.faults import error, quote
from dlk.config.node import Node
from dlk.config.read import read_file
from dlk.errors import Diagnostic, Place, did_you_mean

BUILT_IN = Path(__file__).parent.parent / "presets"


def list_presets(dirs: Iterable[Path] = ()) -> dict[str, dict[str, Path]]:
    """Each preset's file by kind and name, from `dirs` in order and then dlk's own."""
    found: dict[str, dict[str, Path]] = {}
    for folder in (*dirs, BUILT_IN):
        for file in sorted(Path(folder).glob("*/*.hjson")):
            found.setdefault(file.parent.name, {}).setdefault(file.stem, file)
    return found


class Presets:
    """Reads each preset once, so that every run and trial sees the same text."""

    def __init__(self, dirs: Sequence[Path], warnings: list[Diagnostic]) -> None:
        self._files = list_presets(dirs)
        self._warnings = warnings
        self._read: dict[Path, Node] = {}

    def has(self, kind: str, name: str) -> bool:
        return name in self._files.get(kind, {})

    def get(self, kind: str, name: str, place: Place) -> Node:
        files = self._files.get(kind, {})
        if name not in files:
            listed = f"The {kind} presets are: {', '.join(sorted(files))}. " if files else ""
            direct = f"To name a component directly, write {{_name: {quote(name)}}}."
            hint = did_you_mean(name, files) + listed + direct
            raise error(f"there is no {kind} preset {quote(name)}.", place, hint)
        if files[name] not in self._read:
            self._read[files[name]] = read_file(files[name], self._warnings)
        return self._read[files[name]]
