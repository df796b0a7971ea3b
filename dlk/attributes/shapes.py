"""How to read an object's state, and how to put it back."""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import inspect
import io
import itertools
import numbers
import pickle
import random
import sys
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MappingView
from typing import Any

from dlk.registry.hooks import package_of
from dlk.usercode.modules import is_own_module

ITEMS = "[]"
"""The member that holds a container's items, as a tuple. A dict's keys and values alternate."""

_CONTAINERS = (dict, list, set, deque, tuple, frozenset)
_MOST_ITEMS = 256
"""A longer container is a leaf: following a million rows one by one would take seconds."""
_GLANCE = 2**16
_ATOMS = (type(None), int, float, complex, str, bytes, range, enum.Enum)
_VIEWS = (types.MappingProxyType, types.CodeType, MappingView)
_COMPILED = 1 << 7 | 1 << 8
"""CPython's flags for a class that Python code can neither instantiate nor change."""
_BOUND = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_WRAPPERS = (*_BOUND, functools.partial, staticmethod, classmethod, property)
_WRAPPED = ("__self__", "__func__", "func", "args", "keywords", "fget")
_OF_A_FUNCTION = ("__defaults__", "__kwdefaults__", "__dict__")
_HANDLES = (
    *("_abc", "_thread", "concurrent", "logging", "os", "socket", "threading", "typing", "weakref"),
    *("h5py", "lmdb", "loguru", "matplotlib", "mlflow", "rich", "tensorboardX", "tqdm", "wandb"),
    "tokenizers",  # each call sets its padding anew
    *("torch._dynamo", "torch.distributed", "torch.utils.tensorboard"),
)
_HANDLE_CLASSES = {
    "lightning.Logger",
    "lightning.LightningOptimizer",
    "numpy.memmap",
    "_csv.writer",
}


class StateShape(enum.Enum):
    ATOM = enum.auto()
    """It cannot change: a number, a text, or a library's class or function."""
    HANDLE = enum.auto()
    """It leads out of the run, as a lock, a logger or the Trainer does. It is left alone."""
    HOLDER = enum.auto()
    """It consists of `members`, which are followed one by one."""
    FIXED = enum.auto()
    """A holder whose members cannot be set, such as a tuple or a bound method."""
    LEAF = enum.auto()
    """It is compared and saved as a whole: an array, a DataFrame, a long list."""


def shape_of(value: Any) -> StateShape:
    cls: type = type(value)  # a proxy may lie about its class, or raise
    shape = _shape_of_class(cls)
    if shape is StateShape.ATOM:
        return shape
    if issubclass(cls, (type, types.FunctionType, types.ModuleType)):
        return (
            StateShape.HOLDER if is_own(value) or "__wrapped__" in vars(value) else StateShape.ATOM
        )
    if issubclass(cls, _CONTAINERS) and len(value) > _MOST_ITEMS:
        return StateShape.LEAF
    if issubclass(cls, io.IOBase) and (value.closed or not value.readable()):
        return StateShape.HANDLE
    return StateShape.ATOM if shape is StateShape.LEAF and _is_seeded_by_dlk(value) else shape


@functools.cache
def _shape_of_class(cls: Any) -> StateShape:
    bases = _bases(cls)
    if issubclass(cls, _ATOMS + _VIEWS) or bases & {"torch.dtype", "torch.device", "numpy.generic"}:
        return StateShape.ATOM
    is_part = hasattr(cls, "state_dict") or issubclass(cls, _CONTAINERS)
    homes = (
        f"{base.__module__}." for base in cls.__mro__ if base is cls or base.__module__ != "typing"
    )
    if (
        (package_of(cls) in ("dlk", "lightning") and not is_part)
        or bases & _HANDLE_CLASSES
        or any(home.startswith(f"{name}.") for home in homes for name in _HANDLES)
    ) and "torch.Module" not in bases:
        return StateShape.HANDLE
    if issubclass(cls, (tuple, frozenset, *_WRAPPERS)):
        return StateShape.FIXED
    if issubclass(cls, (*_CONTAINERS, types.CellType, types.SimpleNamespace)):
        return StateShape.HOLDER
    ways = ("__reduce__", "__reduce_ex__", "__getstate__")
    is_plain = is_part or is_own(cls) or all(getattr(cls, w) is getattr(object, w) for w in ways)
    # A compiled class may keep state where Python cannot see it.
    is_compiled = any(base.__flags__ & _COMPILED for base in cls.__mro__[:-1])
    is_open = cls.__new__ is object.__new__ and not is_compiled
    return StateShape.HOLDER if is_plain and is_open else StateShape.LEAF


@functools.cache
def _bases(cls: type) -> frozenset[str]:
    """Its classes as "package.Class", so that no package need be imported to ask."""
    return frozenset(f"{package_of(base)}.{base.__name__}" for base in cls.__mro__)


def is_a(value: Any, *classes: str) -> bool:
    cls: type = type(value)
    return not _bases(cls).isdisjoint(classes)


def is_own(code: Any) -> bool:
    """Whether a module, a class or a function is from the user's own files, or their notebook."""
    name = code.__name__ if isinstance(code, types.ModuleType) else code.__module__
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return bool(name == "__main__" or (file and is_own_module(file)))


def is_generator(value: Any) -> bool:
    return is_a(value, "random.Random", "numpy.RandomState", "numpy.Generator", "torch.Generator")


def _is_seeded_by_dlk(value: Any) -> bool:
    numpys = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
    torchs = getattr(sys.modules.get("torch"), "default_generator", None)
    return any(value is each for each in (vars(random)["_inst"], numpys, torchs))


def members(holder: Any) -> dict[str, Any]:
    """What a holder refers to, by name. For a function, that is its closure and its globals."""
    if type(holder) in _CONTAINERS:
        return {ITEMS: _items(holder)}
    if isinstance(holder, types.FunctionType):
        if not is_own(holder) or "__wrapped__" in vars(holder):
            return dict(vars(holder))
        names, space = _names_in(holder.__code__, holder.__module__), holder.__globals__
        found = {name: space[name] for name in names if name in space}
        found |= zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True)
        return found | {name: getattr(holder, name) for name in _OF_A_FUNCTION}
    if isinstance(holder, type | types.ModuleType):
        found = {k: v for k, v in vars(holder).items() if k[:2] != "__" or inspect.isfunction(v)}
        return found | {"__bases__": getattr(holder, "__bases__", ())}
    if isinstance(holder, types.CellType):
        try:
            return {"cell_contents": holder.cell_contents}
        except ValueError:  # it is empty
            return {}
    cls: type = type(holder)
    names = _WRAPPED if isinstance(holder, _WRAPPERS) else _slots(cls)
    found = {name: getattr(holder, name) for name in names if hasattr(holder, name)}
    found |= {"__class__": cls, **getattr(holder, "__dict__", {})}
    return found | {ITEMS: _items(holder)} if isinstance(holder, _CONTAINERS) else found


def set_member(holder: Any, key: str, *value: Any) -> None:
    """Set one of a holder's `members`, past any `__setattr__` of its own; or delete it."""
    cls: type = type(holder)
    if key == ITEMS:
        fill(holder, *value)
    elif isinstance(holder, type):
        (setattr if value else delattr)(holder, key, *value)
    elif key in ("__class__", *_OF_A_FUNCTION, *_slots(cls)) or cls is types.CellType:
        (object.__setattr__ if value else object.__delattr__)(holder, key, *value)
    else:
        space = holder.__globals__ if isinstance(holder, types.FunctionType) else vars(holder)
        (space.__setitem__ if value else space.pop)(key, *value)


@functools.cache
def _slots(cls: type) -> tuple[str, ...]:
    slotted = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return tuple(k for each in slotted for k, v in each.items() if inspect.ismemberdescriptor(v))


@functools.cache
def _names_in(code: types.CodeType, module: str) -> tuple[str, ...]:
    """The globals that code may use. A notebook has many that are merely named like attributes."""
    names = code.co_names
    if module == "__main__":
        names = tuple(op.argval for op in dis.get_instructions(code) if "GLOBAL" in op.opname)
    inner = (_names_in(each, module) for each in code.co_consts if inspect.iscode(each))
    return (*names, *itertools.chain(*inner))


def _items(container: Any) -> tuple[Any, ...]:
    is_dict = isinstance(container, dict)
    return tuple(itertools.chain.from_iterable(container.items()) if is_dict else container)


def content(leaf: Any) -> Any:
    """What `fill` needs to restore a leaf in place; or the leaf itself, if it must be replaced."""
    if isinstance(leaf, dict | list | set | deque):
        return _items(leaf)
    if is_a(leaf, "torch.Tensor"):
        return leaf.detach(), leaf.grad if leaf.is_leaf else None
    if is_a(leaf, "numpy.ndarray"):
        return leaf.view()
    if is_a(leaf, "numpy.Generator"):
        return leaf.bit_generator.state
    if is_generator(leaf):
        return leaf.getstate() if isinstance(leaf, random.Random) else leaf.get_state()
    if isinstance(leaf, io.IOBase) and not leaf.writable():
        return leaf.tell()
    return leaf


def fill(leaf: Any, saved: Any) -> None:
    """Put `content` back, so that whatever shares the leaf, such as a view, sees it too."""
    if isinstance(leaf, dict):
        leaf.clear()
        for key, value in zip(saved[::2], saved[1::2], strict=True):
            leaf[key] = value
    elif isinstance(leaf, list | set | deque):
        leaf.clear()
        (leaf.update if isinstance(leaf, set) else leaf.extend)(saved)
    elif is_a(leaf, "torch.Tensor"):
        values, gradient = saved
        is_alike = all(getattr(leaf, k) == getattr(values, k) for k in ("shape", "dtype", "device"))
        if is_alike and 0 not in leaf.stride() and not is_a(values, "torch.Parameter"):
            leaf.data.copy_(values)
        else:  # a parameter stands for memory that the leaf has come to share with it
            leaf.data = values.data
        leaf.grad = gradient
    elif is_a(leaf, "numpy.ndarray"):
        if leaf.flags.writeable:
            leaf[...] = saved
    elif is_a(leaf, "numpy.Generator"):
        leaf.bit_generator.state = saved
    elif is_generator(leaf):
        (leaf.setstate if isinstance(leaf, random.Random) else leaf.set_state)(saved)
    else:
        leaf.seek(saved)


def checksum(leaf: Any, is_followed: Callable[[Any], bool]) -> int | None:
    """Equal for as long as a leaf is unchanged, or None if its state cannot be read.

    What `is_followed` apart from it counts by its identity alone.
    """
    if inspect.isgenerator(leaf):
        return {"GEN_CREATED": 0, "GEN_CLOSED": 1}.get(inspect.getgeneratorstate(leaf))
    summer = _Summer()
    try:
        _Summing(summer, is_followed).dump(content(leaf))
    except Exception:  # a class's own way of pickling can raise anything
        # torch's compiled code and its streams hold nothing that training changes.
        return 0 if package_of(leaf) == "torch" and not isinstance(leaf, Iterator) else None
    return summer.sum


def memory_of(value: Any) -> tuple[Any, ...] | None:
    """Equal for tensors that are one and the same in memory."""
    with contextlib.suppress(RuntimeError, ValueError):  # sparse, sharded or not yet made
        if is_a(value, "torch.Tensor") and value.data_ptr():
            return value.data_ptr(), value.shape, value.stride(), value.dtype
    return None


def values_of(tensor: Any) -> Any:
    """A tensor's bytes, as an array. Of a sparse one, those of the values that it has."""
    torch, tensor = sys.modules["torch"], tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse().coalesce().values()
    return tensor.cpu().resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy()


def sum_of_numbers(value: Any, start: int = 0) -> int:
    """A checksum of how the arrays and integers in some containers begin, in any process."""
    if issubclass(type(value), Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return functools.reduce(lambda total, item: sum_of_numbers(item, total), items, start)
    if is_a(value, "torch.Tensor") and not value.is_nested:
        return zlib.crc32(values_of(value)[:_GLANCE], start)
    if is_a(value, "numpy.ndarray") and not value.dtype.hasobject:
        return zlib.crc32(value.flat[:_GLANCE].tobytes(), start)
    return zlib.crc32(b"%d" % value, start) if isinstance(value, numbers.Integral) else start


class _Summer:
    sum = 0

    def write(self, data: Any) -> None:
        self.sum = zlib.crc32(pickle.PickleBuffer(data).raw(), self.sum)


class _Summing(pickle.Pickler):
    def __init__(self, summer: _Summer, is_followed: Callable[[Any], bool]) -> None:
        super().__init__(summer, protocol=5)
        self._summer, self._is_followed = summer, is_followed

    def reducer_override(self, value: Any) -> Any:
        if value is int:
            return NotImplemented
        is_code = isinstance(value, type) or inspect.isroutine(value)
        if is_code or self._is_followed(value) or shape_of(value) is StateShape.HANDLE:
            return int, (id(value),)
        if is_a(value, "torch.Tensor"):
            self._summer.write(values_of(value))
            return int, (hash(value.shape),)
        return NotImplemented
