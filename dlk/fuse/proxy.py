"""A copy of the runs' module that has nothing until the step asks, and then only what all share.

So the step can neither read one run's value for another's, nor leave anything behind in a run.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

from lightning_fabric.utilities.data import AttributeDict
from torch import Tensor, nn

from dlk.facts import Facts
from dlk.fuse.fingerprint import fingerprint, is_scalar
from dlk.fuse.recorded import (
    METRICS,
    FusionAbort,
    MetricProxy,
    Opaque,
    Refusal,
    StepCalls,
    unwatched,
)
from dlk.fuse.rules import Unfusable
from dlk.managers.lightning.internals.requests import StepRequest
from dlk.registry.hooks import package_of

_ABSENT = type("Absent", (), {})
_HOMES = ("_parameters", "_buffers")
_LIBRARIES = ("torch", "lightning")
_IN_STEP = {"current_epoch", "global_step"}
_OF_TRAINER = {
    *("training", "validating", "testing", "predicting", "sanity_checking", "fast_dev_run"),
    *("max_epochs", "max_steps", "estimated_stepping_batches", "num_training_batches"),
    *("world_size", "global_rank", "local_rank", "is_global_zero", "num_devices"),
}


class Differ(FusionAbort):
    """The runs cannot all share this step. Not an Exception, so that users' code lets it by."""

    def __init__(self, what: str, kinds: Sequence[Any]) -> None:
        """Runs with equal `kinds` may yet share it."""
        super().__init__(what)
        self.kinds = kinds


class ModuleLayout:
    """A run's module, as it stands when the run offers a request."""

    def __init__(self, request: StepRequest) -> None:
        self.request = request
        self.modules: dict[str, nn.Module] = dict(request.module.named_modules())
        self.places = {id(module): place for place, module in enumerate(self.modules.values())}
        self.tensors: dict[str, Tensor] = {}
        """Its parameters and buffers, by name."""
        self.numbers: dict[int, int] = {}
        shape: list[Any] = []
        for path, module in self.modules.items():
            own = vars(module)
            shape += path, type(module), *map(self.places.get, map(id, own["_modules"].values()))
            shape += () if isinstance(module, METRICS) else own
            for key, each in (*own["_parameters"].items(), *own["_buffers"].items()):
                if each is not None and id(each) not in self.numbers:
                    if nn.parameter.is_lazy(each):
                        raise Unfusable("the model has a lazy layer")
                    self.numbers[id(each)] = len(self.tensors)
                    self.tensors[f"{path}.{key}" if path else key] = each
                    shape += each.shape, each.dtype, each.requires_grad, each.device
                shape += key, self.numbers.get(id(each))
        self.shape = tuple(shape)
        """Equal for modules with the same classes and tensors, tied in the same way."""


class _Children(dict[str, Any]):
    """A proxy's `_modules`, where `nn.Module` looks last for an attribute that it lacks.

    So a proxy can keep its class, which code may ask for, and torch needs no patch.
    """

    def __init__(self, children: Any, absent: Container[str], fetch: Callable[[str], Any]) -> None:
        super().__init__(children)
        self._absent, self._fetch = absent, fetch
        self.unread: set[str] = set()
        """The attributes that were looked for and then not read, which is to assign to them."""

    def __contains__(self, name: Any) -> bool:
        if name in self._absent:
            self.unread.add(name)
        return name in self._absent or super().__contains__(name)

    def __missing__(self, name: str) -> Any:
        if name not in self._absent:
            raise KeyError(name)
        self.unread.discard(name)
        return self._fetch(name)


class ModuleProxy:
    """Stands for the modules of runs that have one `ModuleLayout.shape`."""

    step: StepCalls

    def __init__(self, runs: Sequence[ModuleLayout]) -> None:
        self.runs, first = runs, runs[0]
        self.hook = first.request.hook
        self._copies: dict[int, Any] = {
            id(module): MetricProxy(path, lambda: self.step)
            if isinstance(module, METRICS)
            else object.__new__(type(module))
            for path, module in first.modules.items()
        }
        self._places = {id(self._copies[key]): place for key, place in first.places.items()}
        self._homes: list[tuple[dict[str, Any], str, int]] = []
        self._expected: list[tuple[str, dict[str, Any], dict[str, Any]]] = []
        self._mutable: list[tuple[str, Any, Any]] = []
        self._empty: list[tuple[str, Any]] = []
        self._lists: list[tuple[str, str, list[Any], list[Any]]] = []
        self._children: list[tuple[str, _Children]] = []
        self.module = self._copies[id(first.request.module)]
        for path, module in first.modules.items():
            if not isinstance(module, METRICS):
                self._furnish(path, module)

    def __call__(self, step: StepCalls, tensors: Sequence[Tensor], batch: Any, index: int) -> Any:
        """Call the step's hook with these weights, in the order of `ModuleLayout.tensors`."""
        self.step, FusionAbort.latest = step, None
        for home, key, number in self._homes:
            home[key] = tensors[number]
        arguments = (batch, index)[: 1 + self.runs[0].request.takes_index]
        try:
            output = getattr(self.module, self.hook)(*arguments)
        finally:
            for prefix, children in self._children:
                if children.unread:
                    raise self._keeps_state(prefix + min(children.unread))
        if FusionAbort.latest:
            raise FusionAbort.latest
        for home, key, number in self._homes:
            if home.get(key) is not tensors[number]:
                raise Unfusable(f"the model assigns to {key}, where it could change it in place")
        return output

    def check_unchanged(self) -> None:
        """Refuse a step that has left anything behind, but for an evaluation's list of outputs."""
        for path, name, items, was in self._lists:
            is_outputs = self.hook != "training_step" and (not was or isinstance(was[0], Opaque))
            for item in items[len(was) :] if is_outputs else ():
                self.step.append(path, name, item)
                items[len(was)] = Opaque()
                was.append(items[len(was)])
            if len(items) != len(was) or not all(map(operator.is_, items, was)):
                raise self._keeps_state(f"{path}.{name}" if path else name)
        changed = [name for name, value in self._empty if value]
        changed += [n for n, value, was in self._mutable if fingerprint(value, self._places) != was]
        for prefix, own, old in self._expected:
            if len(own) != len(old) or not all(map(operator.is_, own.values(), old.values())):
                names = own.keys() | old.keys()
                changed += [prefix + n for n in names if own.get(n, _ABSENT) is not old.get(n)]
        if changed:
            raise self._keeps_state(changed[0])

    def _keeps_state(self, name: str) -> Unfusable:
        return Unfusable(f"its {self.hook} keeps state in self.{name}")

    def _furnish(self, path: str, module: nn.Module) -> None:
        first, theirs, own = self.runs[0], vars(module), vars(self._copies[id(module)])
        prefix, expected = f"{path}." if path else "", {}

        def fetch(name: str) -> Any:
            of_class = getattr(type(module), name, _ABSENT)
            values = [vars(run.modules[path]).get(name, of_class) for run in self.runs]
            value: Any
            if name == "_trainer":
                value = _Trainer(self)
            elif name == "_hparams" and all(type(each) is AttributeDict for each in values):
                value = _Hparams(
                    lambda key, each: self.shared(f"{prefix}hparams.{key}", each), values
                )
            elif name.endswith("_hooks") and values[0]:  # by numbers that differ between runs
                hooks = self.shared(prefix + name, [list(each.values()) for each in values])
                value = dict(zip(values[0], hooks, strict=True))
            elif name in theirs and all(map(_is_list_of_scalars, values)):
                self._agree(prefix + name, [*map(repr, values)])
                self._lists.append((path, name, value := list(values[0]), list(value)))
            else:
                value = self.shared(prefix + name, values)
            own[name] = expected[name] = value
            return value

        children = {key: self._copies.get(id(each)) for key, each in theirs["_modules"].items()}
        own["_modules"] = _Children(children, theirs, fetch)
        self._children.append((prefix, own["_modules"]))
        self._expected.append((prefix, own["_modules"], dict(own["_modules"])))
        for home in _HOMES:
            own[home] = dict.fromkeys(theirs[home])
            numbers = {key: first.numbers.get(id(each)) for key, each in theirs[home].items()}
            self._homes += [(own[home], key, n) for key, n in numbers.items() if n is not None]
        if not path:
            own["log"] = lambda *args, **kwargs: self.step.log(*args, **kwargs)
            own["log_dict"] = lambda *args, **kwargs: self.step.log_dict(*args, **kwargs)
        expected.update(own)
        self._expected.append((prefix, own, expected))
        kind: type = type(module)
        names, containers = _of_class(kind)  # these would be found before any fetch
        for name in (containers | (theirs.keys() & names)) - own.keys():
            fetch(name)

    @unwatched
    def shared(self, name: str, values: list[Any]) -> Any:
        """A copy of a value that all the runs have. Raises `Differ`."""
        value = values[0]
        if all(map(is_scalar, values)):
            self._agree(name, [*map(repr, values)])
            return value
        if type(value) is Facts and values.count(value) == len(values):  # large, and frozen
            return value
        is_container = isinstance(value, dict | list | set)
        if is_container and all(type(each) is type(value) and not each for each in values):
            self._empty.append((name, value := copy.copy(value)))
            return value
        fingerprints = [
            fingerprint(each, run.places) for each, run in zip(values, self.runs, strict=True)
        ]
        if any(each.holds_model for each in fingerprints) or self._is_alias(value):
            raise Refusal(f"its {self.hook} reaches weights through self.{name}")
        if not all(each.is_sure for each in fingerprints):
            raise Refusal(
                f"self.{name} holds a random generator, or cannot be compared between runs"
            )
        self._agree(name, [each.digest for each in fingerprints])
        value = copy.deepcopy(value, dict(self._copies))
        self._mutable.append((name, value, fingerprint(value, self._places)))
        return value

    def _is_alias(self, value: Any) -> bool:
        items = value.values() if isinstance(value, dict) else value
        found = items if isinstance(value, dict | list | tuple) else [value]
        storages = {each.untyped_storage().data_ptr() for each in found if isinstance(each, Tensor)}
        owned = self.runs[0].tensors.values() if storages else ()
        return any(tensor.untyped_storage().data_ptr() in storages for tensor in owned)

    def _agree(self, name: str, kinds: list[Any]) -> None:
        if len(set(kinds)) > 1:
            raise Differ(f"its {self.hook} reads self.{name}", kinds)


def _is_list_of_scalars(value: Any) -> bool:
    return type(value) is list and all(map(is_scalar, value))


@functools.cache
def _of_class(kind: type) -> tuple[set[str], set[str]]:
    """The names of a class's attributes, and of those that a step could add to."""
    own = [each for each in kind.__mro__ if package_of(each) not in _LIBRARIES]
    items = [item for each in own for item in vars(each).items() if item[0][:2] != "__"]
    return set(dir(kind)), {name for name, value in items if isinstance(value, list | dict | set)}


class _Hparams(Mapping[str, Any]):
    """The runs' `hparams`, compared key by key: they differ in the rate, if nothing else."""

    __slots__ = ("_all", "_known", "_shared")

    def __init__(self, shared: Callable[[str, list[Any]], Any], every: list[Any]) -> None:
        self._shared, self._all, self._known = shared, every, {}  # type: ignore[var-annotated]

    def __getitem__(self, key: str) -> Any:
        if key not in self._known:
            self._known[key] = self._shared(key, [each.get(key, _ABSENT) for each in self._all])
        if self._known[key] is _ABSENT:
            raise KeyError(key)
        return self._known[key]

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._shared("keys()", [list(each) for each in self._all]))

    def __len__(self) -> int:
        return len(list(self.__iter__()))


class _Trainer:
    """What a shared step may know of the runs' trainers."""

    def __init__(self, proxy: ModuleProxy) -> None:
        vars(self)["_proxy"] = proxy

    def __setattr__(self, name: str, value: Any) -> None:
        raise Refusal(f"its {self._proxy.hook} sets self.trainer.{name}")

    def __getattr__(self, name: str) -> Any:
        proxy = self._proxy
        if name in _IN_STEP:
            return getattr(proxy.runs[0].request.trainer, name)
        if name not in _OF_TRAINER:
            raise Refusal(f"its {proxy.hook} uses self.trainer.{name}")
        values = [getattr(run.request.trainer, name) for run in proxy.runs]
        vars(self)[name] = proxy.shared(f"trainer.{name}", values)
        return vars(self)[name]
