"""Which class a name stands for."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from dlk.errors import ConfigError, Fault, did_you_mean
from dlk.process import startup
from dlk.registry import lightning_alias
from dlk.registry.builtins import BUILTINS

Target = Callable[..., Any]
T = TypeVar("T", bound=Target)

_registered: dict[str, dict[str, Target]] = {}


def register(kind: str, name: str) -> Callable[[T], T]:
    """Make a class available as `{_name: name}` in blocks of this kind."""
    if name in BUILTINS.get(kind, {}):
        raise ValueError(f'the {kind} "{name}" is built in; register yours under another name')

    def add(target: T) -> T:
        _registered.setdefault(kind, {})[name] = target
        return target

    return add


class Entry(NamedTuple):
    kind: str
    name: str
    target: Target


def registered() -> list[Entry]:
    return [Entry(kind, *item) for kind, targets in _registered.items() for item in targets.items()]


def restore(entries: Iterable[Entry]) -> None:
    for kind, name, target in entries:
        register(kind, name)(target)


def kinds() -> list[str]:
    return list(BUILTINS | _registered)


def names(kind: str) -> list[str]:
    return sorted({*BUILTINS.get(kind, {}), *_registered.get(kind, {})})


def is_builtin(kind: str, name: str) -> bool:
    return name in BUILTINS.get(kind, {})


def lookup(kind: str, name: str) -> Target:
    """The class behind a registered name or an import path."""
    if name in _registered.get(kind, {}):
        return _registered[kind][name]
    if is_builtin(kind, name):
        builtin: Target = pkgutil.resolve_name(BUILTINS[kind][name])
        return builtin
    if "." not in name and ":" not in name:
        known = f"There are: {', '.join(names(kind))}. " if names(kind) else ""
        hint = f"{did_you_mean(name, names(kind))}{known}Yours needs _plugins or an import path."
        raise ConfigError(Fault(f'there is no {kind} named "{name}".', hint=hint))
    return import_callable(name)


def before_users_code() -> None:
    startup.stop_deferring()
    lightning_alias.install()


def import_callable(path: str) -> Target:
    """Import `package.module.Name` or `package.module:Name`."""
    if not path.startswith("torch."):
        before_users_code()
    try:
        target: Target = pkgutil.resolve_name(path)
    except Exception as error:  # the module is the user's, and can raise anything
        hint = ""
        if isinstance(error, AttributeError) and error.name and error.obj is not None:
            hint = did_you_mean(error.name, dir(error.obj))
        message = f'cannot import "{path}": {type(error).__name__}: {error}'
        raise ConfigError(Fault(message, hint=hint)) from None
    if not callable(target):
        raise ConfigError(f'"{path}" is not a class or a function.')
    return target
