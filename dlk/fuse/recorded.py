"""What a shared step logs, appends and tells its metrics, kept for each run to repeat."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import numbers
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, ParamSpec, TypeVar

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

from dlk.fuse.rules import Unfusable
from dlk.managers.lightning.internals.requests import StepRequest

_P = ParamSpec("_P")
_T = TypeVar("_T")
METRICS = (Metric, MetricCollection)
_MEMBER = ".."
"""Between a collection's path and a key. A module's name may hold anything but a dot."""
_OPTIONS = {
    name: list(inspect.signature(getattr(pl.LightningModule, name)).parameters)[skipped:]
    for name, skipped in (("log", 3), ("log_dict", 2))
}


def unwatched(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Keep dlk's work inside a step out of the step's op trace."""

    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return call


_unbind_copy: Any = torch.unbind_copy  # torch's stub says that it returns nothing


class FusionAbort(BaseException):
    """Raised into a user's step. It holds even if the step catches it."""

    latest: ClassVar[FusionAbort | None] = None

    def __init__(self, why: str) -> None:
        super().__init__(why)
        FusionAbort.latest = self


class Refusal(FusionAbort, Unfusable):
    """The step has done something that runs cannot share."""


class _Output(NamedTuple):
    """One of the step's `tensors`."""

    number: int
    is_item: bool = False


class _Module(NamedTuple):
    path: str


class _Result(NamedTuple):
    """What an earlier call returned."""

    number: int


class Call(NamedTuple):
    """A call of a method of the module or metric at `path`. "append" goes to one of its lists."""

    path: str
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class StepCalls:
    """One step's calls. After vmap, each of its `tensors` has a row for each run."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.calls: list[Call] = []
        self.tensors: list[Tensor] = []
        self._rows: dict[int, Sequence[Tensor]] = {}

    def row(self, number: int, row: int) -> Tensor:
        """A run's own copy of one of the `tensors`."""
        if number not in self._rows:
            self._rows[number] = _unbind_copy(self.tensors[number])
        return self._rows[number][row]

    def log(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        self.record(
            "", "log", (name, value), dict(zip(_OPTIONS["log"], args, strict=False)) | options
        )

    def log_dict(self, dictionary: Any, *args: Any, **options: Any) -> None:
        options |= dict(zip(_OPTIONS["log_dict"], args, strict=False))
        if isinstance(dictionary, MetricProxy | Pending):
            self.record("", "log_dict", (dictionary,), options)
        else:
            for name, value in dictionary.items():
                self.log(name, value, **options)

    def append(self, path: str, attribute: str, item: Any) -> None:
        leaves, structure = pytree.tree_flatten(item)
        self.record(path, "append", (attribute, structure, *leaves), {})

    @unwatched
    def record(self, path: str, method: str, args: Any, kwargs: dict[str, Any]) -> Pending:
        kept = {key: self._keep(value) for key, value in kwargs.items()}
        self.calls.append(Call(path, method, tuple(map(self._keep, args)), kept))
        return Pending(self, len(self.calls) - 1)

    def _keep(self, value: Any) -> Any:
        if isinstance(value, Tensor | Item):
            tensor = value.tensor if isinstance(value, Item) else value
            self.tensors.append(tensor.detach().clone())
            return _Output(len(self.tensors) - 1, isinstance(value, Item))
        if isinstance(value, MetricProxy):
            return _Module(value.path)
        if isinstance(value, Pending) and value.step is self:
            return _Result(value.number)
        if isinstance(value, numbers.Number | str | pytree.TreeSpec | None) or inspect.isbuiltin(
            value
        ):
            return value
        raise Refusal(f"its step logs, keeps or gives a metric a {type(value).__name__}")

    def methods(self) -> list[tuple[str, str]]:
        return [call[:2] for call in self.calls]

    def outline(self) -> list[Any]:
        """Equal for steps that make the same calls, whatever the numbers in them."""
        return [
            (path, method, [*map(_blank, args)], kwargs | {"batch_size": None})
            for path, method, args, kwargs in self.calls
        ]

    def numbers(self, row: int | None) -> list[Tensor]:
        """All the values in its calls, for one run or from a step that was not batched."""
        found = []
        for call in self.calls:
            for value in (*call.args, *call.kwargs.values()):
                if isinstance(value, _Output):
                    tensor = self.tensors[value.number]
                    found.append(tensor if row is None else tensor[row])
                elif isinstance(value, numbers.Number):
                    found.append(torch.tensor(value))
        return found


def _blank(value: Any) -> Any:
    return numbers.Number if isinstance(value, numbers.Number) else (type(value), value)


def _refuse(*args: Any) -> Any:
    raise Refusal("its step uses a metric's value, or that of .item(), for more than logging")


class Opaque:
    """A value that differs by run, and that Python must therefore not look at."""

    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = _refuse
    __float__ = __int__ = __index__ = __getitem__ = __format__ = __repr__ = __neg__ = _refuse

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("__") else _refuse()


class Pending(Opaque):
    """What a metric will return."""

    def __init__(self, step: StepCalls, number: int) -> None:
        self.step, self.number = step, number

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse


def _arithmetic(operation: Callable[[Any, Any], Tensor]) -> tuple[Any, Any]:
    def forward(self: Item, other: Any) -> Any:
        return Item(operation(self.tensor.double(), _operand(other)))

    def reflected(self: Item, other: Any) -> Any:
        return Item(operation(_operand(other), self.tensor.double()))

    return unwatched(forward), unwatched(reflected)


def _operand(value: Any) -> Any:
    if isinstance(value, Item):
        return value.tensor
    return value if isinstance(value, int | float) else _refuse()


class Item(Opaque):
    """What `.item()` gives: each run's number, as in `log("acc", hits.item() / len(y))`."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach().reshape(())

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)


class MetricProxy(nn.Module):
    """In the place of a torchmetrics object."""

    def __init__(self, path: str, step: Callable[[], StepCalls]) -> None:
        super().__init__()
        self.path, self._step = path, step

    def __setattr__(self, name: str, value: Any) -> None:
        if "_step" in vars(self):
            raise Refusal(f"its step sets {name} of the metric {self.path}")
        super().__setattr__(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Pending:
        return self._step().record(self.path, "__call__", args, kwargs)

    def update(self, *args: Any, **kwargs: Any) -> None:
        self._step().record(self.path, "update", args, kwargs)

    def compute(self) -> Pending:
        return self._step().record(self.path, "compute", (), {})

    def __getitem__(self, name: str) -> MetricProxy:
        return MetricProxy(f"{self.path}{_MEMBER}{name}", self._step)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise Refusal(f"its step asks the metric {self.path} for {name}")


def stretches(steps: Sequence[StepCalls]) -> list[Stretch]:
    """The calls of all the steps of one request."""
    return [Stretch([*alike]) for _, alike in itertools.groupby(steps, StepCalls.outline)]


class Stretch:
    """Steps with one outline. Between the first and the last, only their sums matter."""

    def __init__(self, steps: list[StepCalls]) -> None:
        self.steps, self.middle, calls = steps, steps[1:-1], steps[0].calls
        values = [value for call in calls for value in (*call.args, *call.kwargs.values())]
        self.awaited = {value.number for value in values if isinstance(value, _Result)}
        self.uses = Counter(map(_target, calls))
        self.sums: dict[int, tuple[Any, Any]] = {}
        self._columns: dict[int, list[Any]] = {}
        for number, call in enumerate(calls if self.middle else ()):
            is_plain = not any(isinstance(each, _Output) for each in call.kwargs.values())
            is_number = call.method == "log" and not isinstance(call.args[1], _Module | _Result)
            if is_number and is_plain and self.uses[_target(call)] == 1:
                self.sums[number] = self._values_and_sizes(number)

    def _values_and_sizes(self, number: int) -> tuple[Any, Any]:
        """As `log` would convert them; by step, and then by run unless all runs share them."""
        calls, dtype = [step.calls[number] for step in self.middle], torch.get_default_dtype()
        if isinstance(value := calls[0].args[1], _Output):
            values = torch.stack([step.tensors[value.number].flatten() for step in self.middle])
            dtype = torch.double if values.dtype is torch.double and not value.is_item else dtype
        else:
            values = torch.tensor([call.args[1] for call in calls], dtype=dtype)
        given = [call.kwargs.get("batch_size") for call in calls]
        sizes = [s.size if n is None else n for s, n in zip(self.middle, given, strict=True)]
        return values.to(dtype).numpy(force=True), np.array(sizes)

    def play(self, request: StepRequest, row: int) -> None:
        """Leave this run's logs and metrics as the steps would have."""
        first, last = self.steps[0], self.steps[-1]
        left = [n for n, call in enumerate(first.calls) if not self._in_one(n, call, request, row)]
        self._repeat(first, {n: first.calls[n] for n in left}, request, row)
        if self.middle:
            ways = {n: self._shorten(n, first.calls[n], request, row) for n in left}
            methods = {number: method for number, method in ways.items() if method}
            for step in self.middle if methods else ():
                calls = {n: step.calls[n]._replace(method=how) for n, how in methods.items()}
                self._repeat(step, calls, request, row, is_inner=True)
        if last is not first:
            self._repeat(last, {n: last.calls[n] for n in left}, request, row)

    def _in_one(self, number: int, call: Call, request: StepRequest, row: int) -> bool:
        """Make all the steps' updates in one call, if the metric has an `update_many`."""
        is_only = call.method == "update" and not call.kwargs and self.uses[_target(call)] == 1
        if not is_only or not hasattr(metric := _find(request.module, call.path), "update_many"):
            return False
        if number not in self._columns:
            columns = zip(*(step.calls[number].args for step in self.steps), strict=True)
            self._columns[number] = [
                torch.stack([step.tensors[column[0].number] for step in self.steps], 1)
                if isinstance(column[0], _Output)
                else column
                for column in columns
            ]
        metric.update_many(*(x[row] if isinstance(x, Tensor) else x for x in self._columns[number]))
        return True

    def _shorten(self, number: int, call: Call, request: StepRequest, row: int) -> str | None:
        """Make this call for all of the middle at once, or name the method to call at each step."""
        if number in self.sums:
            values, sizes = self.sums[number]
            request.accumulate(call.args[0], values[:, row] if values.ndim > 1 else values, sizes)
            return None
        if call.method == "append":
            return call.method
        if not call.path:
            return None if isinstance(call.args[-1], _Module) else call.method
        metric = _find(request.module, call.path)
        if number in self.awaited or call.method == "compute" or not _only_adds_up(metric):
            return call.method
        if self.uses[_target(call)] > 1 or not _only_counts(metric, call):
            return "update"
        columns = [[step.tensors[each.number][row] for step in self.middle] for each in call.args]
        if len({tensor.shape[1:] for tensor in columns[0]}) > 1 or not _are_alike(columns[0]):
            return "update"
        metric.update(*map(torch.cat, columns))
        return None

    @staticmethod
    def _repeat(
        step: StepCalls,
        calls: dict[int, Call],
        request: StepRequest,
        row: int,
        *,
        is_inner: bool = False,
    ) -> None:
        results: dict[int, Any] = {}

        def real(value: Any) -> Any:
            if isinstance(value, _Output):
                tensor = step.row(value.number, row)
                return tensor.item() if value.is_item else tensor
            if isinstance(value, _Module):
                return _find(request.module, value.path)
            return results[value.number] if isinstance(value, _Result) else value

        is_silent = is_inner and not any(call.method.startswith("log") for call in calls.values())
        with contextlib.nullcontext() if is_silent else request.logging(step.size):
            for number, (path, method, args, kwargs) in calls.items():
                owner, values = _find(request.module, path), [*map(real, args)]
                if method == "append":
                    getattr(owner, values[0]).append(values[1].unflatten(values[2:]))
                else:
                    keywords = {key: real(value) for key, value in kwargs.items()}
                    results[number] = getattr(owner, method)(*values, **keywords)


def _target(call: Call) -> Any:
    """What the call adds to: a logged name, or a metric with all that is in it."""
    return call.path.partition(_MEMBER)[0] or (call.method, call.args[0])


def _find(module: nn.Module, path: str) -> Any:
    attribute, *keys = path.split(_MEMBER, 1)
    found: Any = module.get_submodule(attribute)
    return found[keys[0]] if keys else found


def _only_adds_up(metric: Any) -> bool:
    """Whether `update` leaves the state that a call would, without the batch's own value."""
    joins = (dim_zero_sum, dim_zero_cat, dim_zero_max, dim_zero_min)
    return type(metric).__module__.startswith(
        ("torchmetrics.classification", "torchmetrics.aggregation")
    ) and all(join in joins for join in metric._reductions.values())


def _only_counts(metric: Metric, call: Call) -> bool:
    """Whether one update with many batches gives the bits of one with each."""
    states = metric.metric_state.values()
    return (
        type(metric).__module__.startswith("torchmetrics.classification")
        and all(isinstance(each, Tensor) and each.dtype is torch.long for each in states)
        and not call.kwargs
        and len(call.args) == 2
        and all(isinstance(each, _Output) and not each.is_item for each in call.args)
    )


def _are_alike(predictions: list[Tensor]) -> bool:
    """torchmetrics takes a batch for probabilities if it lies in [0, 1], and else for logits."""
    if not predictions[0].is_floating_point():
        return predictions[0].ndim > 0
    return predictions[0].ndim > 0 and (
        len({bool(low >= 0 and high <= 1) for low, high in map(torch.aminmax, predictions)}) == 1
    )
