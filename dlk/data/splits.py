"""Loaded data, before any tensors are made."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from dlk.data.table import Origin

T = TypeVar("T")


class Splits(dict[str, Any]):
    """`train`, and perhaps `valid` and `test`, as `Train.get_data` returns them."""

    def __init__(self, splits: Mapping[str, Any] | None = None, digest: str = "") -> None:
        super().__init__(splits or {})
        self.digest = digest
        """A hash of the content that was read, whatever its path: part of each run's identity."""
        self.origins: dict[str, Origin] = {}
        """Where each split's rows are in the user's files, for messages."""
        self.prepared: dict[Hashable, Any] = {}


def prepare_once(data: Mapping[str, Any], key: Hashable, prepare: Callable[[], T]) -> T:
    """Tensorise or tokenise once per sweep; `key` holds every setting that `prepare` reads."""
    if not isinstance(data, Splits):
        return prepare()
    if key not in data.prepared:
        data.prepared[key] = prepare()
    result: T = data.prepared[key]
    return result
