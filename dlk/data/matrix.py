"""Batches that are dicts by column name, while the columns lie side by side in one matrix."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils import _pytree as pytree

Layout = Mapping[str, int | slice]


if TYPE_CHECKING:
    _Dict = MutableMapping[str, Any]
else:

    class _Dict(MutableMapping, dict):
        """A true dict whose `items`, `get` and the rest go through its subclass's methods."""


class TableBatch(_Dict):
    """A column is cut from `matrix` only when asked for: 64 views cost more than a small model."""

    def __init__(
        self, tensors: Any = (), matrix: Tensor | None = None, layout: Layout | None = None
    ) -> None:
        self.tensors: dict[str, Any] = dict(tensors)
        self.matrix = matrix
        self.layout = layout or {}

    def __getitem__(self, name: str) -> Any:
        if self.matrix is not None and name in self.layout:
            return self.matrix[..., self.layout[name]]
        return self.tensors[name]

    def __iter__(self) -> Iterator[str]:
        yield from self.layout
        yield from self.tensors

    def __len__(self) -> int:
        return len(self.layout) + len(self.tensors)

    def __setitem__(self, name: str, value: Any) -> None:
        self._separate(name)
        self.tensors[name] = value

    def __delitem__(self, name: str) -> None:
        self._separate(name)
        del self.tensors[name]

    def _separate(self, name: str) -> None:
        if name in self.layout:
            self.tensors, self.matrix, self.layout = self.copy(), None, {}

    def copy(self) -> dict[str, Any]:
        return dict(self.items())

    def __or__(self, other: Any) -> Any:
        return self.copy() | other

    def __ror__(self, other: Any) -> Any:
        return other | self.copy()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce__(self) -> tuple[Any, ...]:
        return TableBatch, (self.tensors, self.matrix, self.layout)

    def to(self, *args: Any, **kwargs: Any) -> TableBatch:
        """Lightning calls this to move the batch, where it would otherwise move each column."""
        moved = {
            name: value.to(*args, **kwargs) if isinstance(value, Tensor) else value
            for name, value in self.tensors.items()
        }
        matrix = None if self.matrix is None else self.matrix.to(*args, **kwargs)
        return TableBatch(moved, matrix, self.layout)


def _flatten(batch: TableBatch) -> tuple[list[Any], Any]:
    matrix = [] if batch.matrix is None else [batch.matrix]
    return [*batch.tensors.values(), *matrix], (list(batch.tensors), batch.layout)


def _unflatten(values: Any, context: Any) -> TableBatch:
    names, layout = context
    values = list(values)
    matrix = values.pop() if len(values) > len(names) else None
    return TableBatch(zip(names, values, strict=True), matrix, layout)


# So that torch.func.vmap can map over a stack of batches.
pytree.register_pytree_node(TableBatch, _flatten, _unflatten)
