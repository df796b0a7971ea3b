"""Pickles that are read without calling what they name, but for a few makers of plain data."""

from __future__ import annotations

import copyreg
import dataclasses
import enum
import functools
import inspect
import io
import pathlib
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from dlk.attributes import shapes
from dlk.credentials import redact
from dlk.registry.hooks import package_of

Pickled = dict[str, Any]
"""The `bytes` of a pickle, and its `tensors`, which torch writes and reads much faster."""

_MAKERS = {
    "builtins": "bytearray complex dict frozenset iter list range set slice tuple",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "pathlib": "PosixPath WindowsPath",
    "itertools": "count cycle",
    "functools": "partial",
    "random": "Random",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "array": "array _array_reconstructor",
    "types": "SimpleNamespace",
    "torch": "Generator Size device",
    "numpy": """dtype ndarray scalar _frombuffer _reconstruct _mareconstruct SeedSequence MT19937
        PCG64 __bit_generator_ctor __generator_ctor __randomstate_ctor
        __pyx_unpickle_SeedSequence""",
    "pandas": """BlockManager SingleBlockManager StringDtype _new_Index _new_DatetimeIndex
        _unpickle_block _unpickle_timestamp _timedelta_unpickle __pyx_unpickle_NDArrayBacked""",
    "pyarrow": "_restore_array chunked_array py_buffer type_for_alias",
    "dlk": "_cell _function _method",
}
_HOLD_CODE = {"defaultdict", "partial", "_cell", "_function", "_method"}
"""These makers keep a function that they are given, and do not call it."""
_SET_STATE = {*_MAKERS, "scipy", "sklearn", "torchmetrics", "lightning", "transformers"}
"""The packages whose `__setstate__` only sets attributes."""
_NEW = (vars(copyreg)["__newobj__"], vars(copyreg)["__newobj_ex__"])


def dumps(value: Any, name_of: Callable[[Any], Any], *, trusted: bool) -> Pickled:
    """Pickle a value, with a mere reference to each object that `name_of` knows.

    Unless the reader will hold it as `trusted`, this raises for what `loads` would refuse.
    """
    pickler = _Pickler(file := io.BytesIO(), name_of, trusted)
    pickler.dump(value)
    data: Any = bytearray(file.getbuffer())
    if redact(text := data.decode("latin-1")) != text:
        raise pickle.PicklingError("no checkpoint may hold a credential")
    if not trusted and (torch := sys.modules.get("torch")):
        data = torch.frombuffer(data, dtype=torch.uint8)
    return {"bytes": data, "tensors": pickler.tensors}


def loads(pickled: Pickled, named: Callable[[Any], Any], *, trusted: bool) -> Any:
    @functools.cache
    def referred(key: Any) -> Any:
        return _tensor(*pickled["tensors"][key]) if isinstance(key, int) else named(key)

    class Reader(pickle.Unpickler if trusted else _Guarded):  # type: ignore[misc]
        persistent_load = staticmethod(referred)

    data = pickled["bytes"]
    return Reader(io.BytesIO(data if isinstance(data, bytearray) else data.numpy())).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: Any, name_of: Callable[[Any], Any], trusted: bool) -> None:
        super().__init__(file, protocol=4)
        self._name_of, self._is_trusted = name_of, trusted
        self._places: dict[Any, int] = {}
        self.tensors: list[tuple[Any, ...]] = []

    def persistent_id(self, value: Any) -> Any:
        name = self._name_of(value)
        if name or not shapes.is_a(value, "torch.Tensor") or package_of(value) != "torch":
            return name
        if value not in self._places:
            self._places[value] = len(self.tensors)
            kind = value.requires_grad and value.is_leaf, shapes.is_a(value, "torch.Parameter")
            self.tensors.append((value.detach().to("cpu", copy=True), value.device.type, *kind))
        return self._places[value]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.MethodType):
            return _method, (value.__func__, value.__self__)
        if isinstance(value, pathlib.Path):
            return type(value), (str(value),)  # in one piece, for `name_of`
        if isinstance(value, types.CellType):
            return _cell, (value.cell_contents,)
        if inspect.isfunction(value) and ".<locals>" in value.__code__.co_qualname:
            where = value.__globals__["__name__"], value.__code__.co_qualname.partition(".<")[0]
            index = [*_code_in(*where)].index(value.__code__)
            return _function, (*where, index, value.__defaults__, value.__closure__)
        if isinstance(value, type) or inspect.isfunction(value) or self._is_trusted:
            return NotImplemented
        if callable(value) and not hasattr(value, "__self__") and hasattr(value, "__qualname__"):
            return NotImplemented  # a compiled function, which is saved by its name
        if isinstance(reduced := value.__reduce_ex__(4), tuple):
            maker, arguments, *state = reduced[:3]
            _check_new(arguments[0]) if maker in _NEW else _check_call(maker, arguments)
            if state and state[0] is not None:
                _check_state(type(value))
        return reduced


class _Guarded(pickle._Unpickler):
    """Python's own unpickler, with a check before each instruction that calls something."""

    stack: list[Any]
    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)

    def find_class(self, module: str, name: str) -> Any:
        is_there = module in sys.modules or module.partition(".")[0] in _SET_STATE
        found = super().find_class(module, name) if is_there else None
        is_constant = shapes.is_a(found, "torch.dtype", "pandas.NAType")
        _refuse_unless(callable(found) or is_constant, f"{module}.{name}")
        return found

    @classmethod
    def check(cls, instruction: bytes, check: Callable[[list[Any]], None]) -> None:
        carry_out = cls.dispatch[instruction[0]]

        def checked(self: Any) -> None:
            check(self.stack)
            carry_out(self)

        cls.dispatch[instruction[0]] = checked


_Guarded.check(pickle.REDUCE, lambda stack: _check_call(*stack[-2:]))
_Guarded.check(pickle.NEWOBJ, lambda stack: _check_new(stack[-2]))
_Guarded.check(pickle.NEWOBJ_EX, lambda stack: _check_new(stack[-3]))
_Guarded.check(pickle.BUILD, lambda stack: _check_state(type(stack[-2])))
del _Guarded.dispatch[pickle.INST[0]], _Guarded.dispatch[pickle.OBJ[0]]


def _is_maker(code: Any) -> bool:
    if isinstance(code, type):
        is_output = issubclass(code, dict) and dataclasses.is_dataclass(code)  # as of transformers
        if is_output or issubclass(code, enum.Enum) or shapes.is_own(code):
            return True
    return getattr(code, "__name__", None) in _MAKERS.get(package_of(code), "").split()


def _check_call(maker: Any, arguments: tuple[Any, ...]) -> None:
    _refuse_unless(_is_maker(maker), maker)
    for each in arguments if maker.__name__ not in _HOLD_CODE else ():
        is_data_class = isinstance(each, type) and package_of(each) in ("numpy", "pandas")
        _refuse_unless(not callable(each) or is_data_class or _is_maker(each), each)


def _check_new(cls: type) -> None:
    makes_empty = cls.__new__ in (object.__new__, dict.__new__, list.__new__)
    is_known = issubclass(cls, tuple) or package_of(cls) in ("numpy", "pandas") or _is_maker(cls)
    _refuse_unless(makes_empty or is_known, cls)


def _check_state(cls: type) -> None:
    owner = next((base for base in cls.__mro__ if "__setstate__" in vars(base)), object)
    _refuse_unless(package_of(owner) in _SET_STATE or shapes.is_own(owner), cls)


def _refuse_unless(is_safe: bool, what: Any) -> None:
    if not is_safe:
        raise pickle.UnpicklingError(f"loading {what} could run code")


def _tensor(values: Any, device: str, requires_grad: bool, is_parameter: bool) -> Any:
    torch = sys.modules["torch"]
    is_there = torch.get_device_module(device).is_available()
    values = values.to(device if is_there else "cpu", copy=True)
    return (torch.nn.Parameter if is_parameter else torch.Tensor.requires_grad_)(
        values, requires_grad
    )


def _method(function: Any, owner: Any) -> Any:
    return types.MethodType(function, owner)


def _cell(contents: Any) -> Any:
    return types.CellType(contents)


def _function(module: str, outer: str, index: int, defaults: Any, closure: Any) -> Any:
    """A lambda or an inner function, from the code that this process has imported."""
    code = [*_code_in(module, outer)][index]
    return types.FunctionType(code, vars(sys.modules[module]), None, defaults, closure)


def _code_in(module: str, function: str) -> Iterator[types.CodeType]:
    outer: Any = functools.reduce(getattr, function.split("."), sys.modules[module])
    found = [inspect.unwrap(outer).__code__]
    for code in found:  # it grows by the functions inside each
        found += filter(inspect.iscode, code.co_consts)
        yield code
