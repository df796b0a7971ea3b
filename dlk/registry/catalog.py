"""Which class a name stands for."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from dlk.config import MODULE_KINDS, is_import_path
from dlk.errors import ConfigError, Diagnostic, did_you_mean
from dlk.process import startup
from dlk.registry.builtins import BUILTINS

Target = Callable[..., Any]
T = TypeVar("T", bound=Target)

_registered: dict[str, dict[str, Target]] = {}
_BASES = {
    "torch.optim.optimizer.Optimizer": "optimizer",
    "torch.optim.lr_scheduler.LRScheduler": "scheduler",
}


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


def block_kinds() -> list[str]:
    """The kinds that a run is built from; the others steer a sweep."""
    return [kind for kind in kinds() if kind not in ("launcher", "pruner", "sampler")]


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
    if not is_import_path(name):
        known = f"There are: {', '.join(names(kind))}. " if names(kind) else ""
        hint = f"{did_you_mean(name, names(kind))}{known}Yours needs _plugins or an import path."
        raise ConfigError(Diagnostic(f'there is no {kind} named "{name}".', hint=hint))
    return import_callable(name)


def lookup_any(key: str, name: str) -> tuple[str, Target]:
    """For a block whose key may be no kind: the kind that its name or its class implies.

    So `criterion: {_name: "mse"}` is a loss, and `opt_g: {_name: "torch.optim.Adam"}` an optimizer.
    """
    if name in names(key) or (key in MODULE_KINDS and (names(key) or is_import_path(name))):
        return key, lookup(key, name)
    if is_import_path(name):
        target = import_callable(name)
        bases = [f"{c.__module__}.{c.__name__}" for c in getattr(target, "__mro__", ())]
        return next((_BASES[base] for base in bases if base in _BASES), key), target
    homes = [kind for kind in block_kinds() if name in names(kind)]
    if len(homes) == 1:
        return homes[0], lookup(homes[0], name)
    if homes:
        message = f'"{name}" is the name of a {" and of a ".join(homes)}.'
        raise ConfigError(
            Diagnostic(message, hint=f"Say which with the key, as in {homes[0]}@{key}.")
        )
    near = did_you_mean(name, [each for kind in block_kinds() for each in names(kind)])
    hint = f"{near}Yours needs _plugins or an import path."
    raise ConfigError(Diagnostic(f'there is no {key} named "{name}".', hint=hint))


def before_users_code() -> None:
    startup.stop_deferring()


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
        raise ConfigError(Diagnostic(message, hint=hint)) from None
    if not callable(target):
        raise ConfigError(f'"{path}" is not a class or a function.')
    return target
