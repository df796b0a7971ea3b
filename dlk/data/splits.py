"""Loaded data, before any tensors are made."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from dlk.errors import ConfigError, Diagnostic

if TYPE_CHECKING:
    from dlk.data.table import Origin

T = TypeVar("T")

SPLITS = ("train", "valid", "test")
SPLIT_NAMES = {
    "train": "train",
    "valid": "valid",
    "validation": "valid",
    "val": "valid",
    "dev": "valid",
    "test": "test",
}
UNSCORED = "the test split has no labels, so it is not scored; `dlk predict` takes it"
PLACEHOLDER = "if that is a placeholder, the test scores mean nothing"
FEWEST_ALIKE = 20
"""From this many test rows on, one label for all of them is unlikely to be true."""


class Splits(dict[str, Any]):
    """`train`, and perhaps `valid` and `test`, as `Train.get_data` returns them."""

    def __init__(self, splits: Mapping[str, Any] | None = None, digest: str = "") -> None:
        super().__init__(splits or {})
        self.digest = digest
        """A hash of the content that was read, whatever its path: part of each run's identity."""
        self.is_cut = False
        """Whether dlk chose each row's split."""
        self.origins: dict[str, Origin] = {}
        """Where each split's rows are in the user's files, for messages."""
        self.notes: list[str] = []
        """What the reader passed over or decided, beyond the notes of one split's origin."""
        self.prepared: dict[Hashable, Any] = {}


def bad_setting(parameter: str, message: str, hint: str = "") -> ConfigError:
    """A fault on the line of this parameter of the datamodule."""
    key = f"task.datamodule.config.{parameter}"
    return ConfigError(Diagnostic.at(key, f"{parameter}: {message}", hint))


def reader_notes(data: Mapping[str, Any]) -> list[str]:
    """Everything that was passed over or decided while `data` was read."""
    if not isinstance(data, Splits):
        return []
    return [*data.notes, *(note for origin in data.origins.values() for note in origin.described())]


def prepare_once(data: Mapping[str, Any], key: Hashable, prepare: Callable[[], T]) -> T:
    """Tensorise or tokenise once per sweep; `key` holds every setting that `prepare` reads."""
    if not isinstance(data, Splits):
        return prepare()
    if key not in data.prepared:
        data.prepared[key] = prepare()
    result: T = data.prepared[key]
    return result
