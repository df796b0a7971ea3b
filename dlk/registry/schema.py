"""A constructor, read as the schema of its component."""

from __future__ import annotations

import ast
import functools
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import pydantic

from dlk.registry.catalog import Target
from dlk.registry.hooks import hooks_of

REQUIRED = inspect.Parameter.empty

# What a Python programmer types without quotes, and Hjson hands over as a string.
# 10_000 is a number, but 64_128 may as well be two.
_PYTHON_LITERAL = re.compile(
    r"True|False|None|[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|\d+(_\d{3})*_000)"
)
_JSON_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?")


@dataclass(frozen=True, eq=False)
class Parameter:
    """One parameter of a constructor."""

    # Without a docstring, early Python 3.11 makes one from the signature, and fails on REQUIRED.
    name: str
    annotation: Any = Any
    default: Any = REQUIRED
    forwarded: bool = False
    """It belongs to the class that the constructor hands its other keywords to."""

    def names_class(self, name: str) -> bool:
        """Whether the annotation is dlk's class of this name, alone or in a union."""
        if isinstance(self.annotation, str):  # imported only under TYPE_CHECKING
            return re.search(rf"\b{name}\b", self.annotation) is not None
        options = typing.get_args(self.annotation) or (self.annotation,)
        return any(
            isinstance(option, type)
            and option.__name__ == name
            and option.__module__.startswith("dlk.")
            for option in options
        )

    @property
    def takes_a_list(self) -> bool:
        return self._may_be(lambda option: hasattr(option, "__iter__") and option is not str)

    @property
    def takes_an_object(self) -> bool:
        return self._may_be(lambda option: option not in (bool, int, float, str, type(None)))

    @property
    def takes_only_a_list(self) -> bool:
        return not self._may_be(lambda option: option not in (list, tuple, Sequence, type(None)))

    def _may_be(self, fits: Callable[[type], bool]) -> bool:
        """Whether some class in the annotation fits. What is no class rules nothing out."""
        return any(
            option in (Any, object) or not isinstance(option, type) or fits(option)
            for option in _options(self.annotation)
        )

    def convert(self, value: Any, *, reads_literals: bool = True) -> Any:
        """Give a config's value this parameter's type, or raise pydantic's ValidationError."""
        is_text = not reads_literals or (isinstance(self.default, str) and self._untyped)
        literal = value if is_text else python_literals(value)
        # Without a type, an integer default still says that 1e5 means a count.
        is_whole = isinstance(literal, float) and literal > 1 and literal.is_integer()
        if self._untyped and type(self.default) is int and is_whole:
            return int(literal)
        try:
            return self._validate(literal)
        except pydantic.ValidationError:
            if type(literal) is type(self.default) and self._default_defies_annotation:
                return literal
            if literal is value or literal == value:
                raise
            return self._validate(value)

    @property
    def _default_defies_annotation(self) -> bool:
        """As in `lr: int = 1e-3` or `device: torch.device = "cpu"`, which Python lets pass."""
        try:
            self._validate(self.default)
        except pydantic.ValidationError as error:
            if any(each["type"] == "is_instance_of" for each in error.errors()):
                return True
        return self.annotation is int and type(self.default) is float

    def _validate(self, value: Any) -> Any:
        result = self._adapter.validate_python(value)
        if isinstance(value, bool) and not isinstance(result, bool):  # true is not the number 1
            return self._adapter.validate_python(value, strict=True)
        return list(result) if isinstance(result, Iterator) else result

    @property
    def _untyped(self) -> bool:
        return self.annotation is Any or isinstance(self.annotation, str)

    @functools.cached_property
    def _adapter(self) -> pydantic.TypeAdapter[Any]:
        annotation = self.annotation
        if isinstance(annotation, types.ModuleType):  # `scheduler: torch.optim.lr_scheduler`
            annotation = Any
        elif self._untyped:
            by_default = {bool: bool | None, float: float | None, int: int | float | None}
            annotation = by_default.get(type(self.default), Any)
        elif self.default is None:
            annotation = typing.Optional[annotation]  # noqa: UP045 (not every annotation has `|`)
        # A class with a pydantic config of its own takes no other, unless it is wrapped.
        config = pydantic.ConfigDict(arbitrary_types_allowed=True)
        try:
            wrapped: Any = typing.cast(Any, typing.NewType)("Value", annotation)
            return pydantic.TypeAdapter(wrapped, config=config)
        except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation, TypeError):
            return pydantic.TypeAdapter(Any)

    @property
    def type_name(self) -> str:
        return _type_name(self.annotation)


@dataclass(frozen=True)
class Schema:
    parameters: dict[str, Parameter]
    takes_any: bool
    """The constructor has `**kwargs`, so no keyword can be called unknown."""
    rest: str | None = None
    """The name of its `*args`."""


@functools.cache
def schema_of(target: Target) -> Schema:
    function = target.__init__ if isinstance(target, type) else target  # type: ignore[misc]
    if function is object.__init__ and inspect.isfunction(target.__new__):  # as in a NamedTuple
        function = target.__new__
    try:
        declared = list(inspect.signature(function).parameters.values())
    except ValueError:  # written in C
        return Schema({}, takes_any=True)
    if isinstance(target, type):
        inherited_blank = function.__qualname__ in ("object.__init__", "Module.__init__")
        if inherited_blank or function.__qualname__ == "LightningModule.__init__":
            return Schema({}, takes_any=False)
        declared = declared[1:]
    scope = vars(sys.modules.get(getattr(target, "__module__", ""), types)) | getattr(
        inspect.unwrap(function), "__globals__", {}
    )
    parameters = {
        p.name: Parameter(p.name, _evaluate(p.annotation, scope), p.default)
        for p in declared
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
    has_kwargs = any(p.kind is p.VAR_KEYWORD for p in declared)
    stated = hooks_of(target).forwards_to
    if has_kwargs and (other := stated or _next_constructor(target)):
        for name, p in schema_of(other).parameters.items():
            # What the parent requires, the subclass may well be passing itself.
            default = None if p.default is REQUIRED else p.default
            parameters.setdefault(name, Parameter(name, p.annotation, default, forwarded=True))
    rest = next((p.name for p in declared if p.kind is p.VAR_POSITIONAL), None)
    return Schema(parameters, takes_any=has_kwargs and not stated, rest=rest)


def _options(annotation: Any) -> list[Any]:
    """The members of a union, each without its arguments and constraints."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return _options(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [option for argument in arguments for option in _options(argument)]
    return list(map(type, arguments)) if origin is typing.Literal else [origin or annotation]


def _next_constructor(target: Target) -> type | None:
    """The base class that a constructor's `**kwargs` most likely go to."""
    owners = [base for base in getattr(target, "__mro__", ()) if "__init__" in vars(base)]
    return owners[1] if len(owners) > 1 else None


def _evaluate(annotation: Any, scope: dict[str, Any]) -> Any:
    if annotation is inspect.Parameter.empty:
        return Any
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, scope, include_extras=True)["value"]
    except Exception:  # one name that is absent at run time must not cost the other parameters
        return str(annotation)


def python_literals(value: Any) -> Any:
    """A plain value in which texts such as `False`, `.01` and `10_000` mean what Python reads."""
    if isinstance(value, list):
        return [python_literals(item) for item in value]
    if isinstance(value, dict):
        return {key: python_literals(item) for key, item in value.items()}
    # A string that spells a JSON number was quoted on purpose.
    if not isinstance(value, str) or _JSON_NUMBER.fullmatch(value):
        return value
    try:
        return ast.literal_eval(value) if _PYTHON_LITERAL.fullmatch(value) else value
    except (SyntaxError, ValueError):
        return value


def _type_name(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        limits = [m for note in arguments[1:] for m in getattr(note, "metadata", [note])]
        signs = {"gt": ">", "ge": ">=", "lt": "<", "le": "<="}
        bounds = [f"{s} {getattr(m, k)}" for m in limits for k, s in signs.items() if hasattr(m, k)]
        return f"{_type_name(arguments[0])} {' and '.join(bounds)}".strip()
    if origin is typing.Literal:
        return " | ".join(f'"{a}"' if isinstance(a, str) else str(a) for a in arguments)
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(_type_name, arguments))
    if origin is not None and arguments:
        return f"{_type_name(origin)}[{', '.join(map(_type_name, arguments))}]"
    special = {type(None): "null", Ellipsis: "..."}
    if not isinstance(annotation, list) and annotation in special:
        return special[annotation]
    return str(getattr(annotation, "__name__", annotation))
