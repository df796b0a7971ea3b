"""The objects that the runs of a group have in common, and that none of them may change."""

from __future__ import annotations

import dis
import functools
import gc
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from dlk.fuse.fingerprint import fingerprint, objects_in
from dlk.imodels.base import IModel
from dlk.managers.lightning.internals.requests import StepRequest
from dlk.registry.hooks import is_users, overrides, package_of
from dlk.usercode.modules import is_served

_Cache = type(functools.cache(id))
_MODULES_OWN = {*vars(nn.Module()), "_trainer"}
_STANDARD = sys.stdlib_module_names
_ENVIRONMENT = "the environment variables"
_HELD = "an object that several runs hold"


class GlobalsWatch:
    """Tells when the user's code has changed something that is one object for all runs.

    That is its global variables, class attributes, default arguments and `functools` caches, the
    settings of the process, and whatever else two runs hold, as from a library's cache.
    """

    def __init__(self) -> None:
        self.has_hooks = False
        """Whether the user's code runs between steps, so that each run's turn must be checked."""
        self._first: list[StepRequest] = []
        self._classes: list[type] = []
        self._held: Any = None
        self._known: dict[Any, tuple[Any, bytes]] = {}
        self._served: list[ModuleType] = []
        self._imported = 0

    def add(self, request: StepRequest) -> None:
        """Note a run that has started. What the first has left is the state to keep."""
        self._first = [*self._first, request][:2]
        if len(self._first) == 1:
            trainer = request.trainer
            parts = [*request.module.modules(), *trainer.callbacks]
            parts = [part for part in parts if package_of(part) == "__main__"]
            parts += filter(None, [request.module, trainer.datamodule])
            bases = (base for part in parts for base in type(part).mro() if is_users(base))
            self._classes = [base for base in bases if package_of(base) not in _STANDARD]
            self.has_hooks = _has_hooks(trainer)
            self._held = _holdings(request)  # it waits while the others start
            self._known = self._now()

    def begin_training(self) -> None:
        """From here on, the first run may change all that it has for itself."""
        self._held = None
        if self._known and len(self._first) > 1:
            one, other = (objects_in(_holdings(request)) for request in self._first)
            self._held = [each for key, each in one.items() if key in other]
        self._known = self._now() if self._first else {}

    def change(self) -> str:
        """Name something that has changed since the last call, or return ""."""
        if not self._known:
            return ""
        imported, was, self._known = self._imported, self._known, self._now()
        has_imported = imported != self._imported
        for key in dict.fromkeys([*self._known, *was]):
            before, now = (known.get(key, (None, b""))[1] for known in (was, self._known))
            if has_imported and (key == _ENVIRONMENT or not before):  # an import may set those
                continue
            is_cache_entry = isinstance(key, tuple)
            if before != now and not (is_cache_entry and not (before and now)):
                return key[0] if is_cache_entry else key
        return ""

    def state(self) -> set[tuple[str, bytes]]:
        """Each name with a digest, to compare with those of another fork of this process."""
        named = ((k[0] if isinstance(k, tuple) else k, v[1]) for k, v in self._known.items())
        return {(name, digest) for name, digest in named if name != _HELD}

    def _now(self) -> dict[Any, tuple[Any, bytes]]:
        """Each object is kept beside its digest, so that no other can take its `id`."""
        if self._imported != len(sys.modules):
            self._imported, modules = len(sys.modules), list(sys.modules.items())
            self._served = [each for name, each in modules if each and is_served(each, name)]
        found: dict[Any, Any] = dict(self._variables())
        if not (found or self._classes):
            return {}
        for name, value in list(found.items()):
            if isinstance(value, _Cache):
                found[name] = value.__wrapped__
                found |= {(f"what {name} returns", id(x)): x for x in _results(value)}
        settings = torch.get_default_dtype(), torch.get_float32_matmul_precision(), os.getcwd()
        found |= {"a setting of the process": settings, _HELD: self._held}
        found[_ENVIRONMENT] = vars(os.environ)["_data"]
        return {key: (value, fingerprint(value).digest) for key, value in found.items()}

    def _variables(self) -> Iterator[tuple[str, Any]]:
        namespaces = [vars(module) for module in self._served]
        found = {(names["__name__"], key): names[key] for names in namespaces for key in names}
        own = {names["__name__"] for names in namespaces}
        pending = [*self._classes, *found.values()]
        own |= {each.__module__ for each in self._classes}
        # A notebook holds much else, so there only the names that its code uses are looked at.
        for each in _definitions(pending, own):
            if isinstance(each, type):
                owner = f"{each.__module__}.{each.__qualname__}"
                members = {(owner, key): _unwrapped(x) for key, x in vars(each).items()}
            else:
                names = _globals_named(each.__code__) & each.__globals__.keys()
                members = {(each.__module__, key): each.__globals__[key] for key in sorted(names)}
            found |= members
            pending += members.values()
        for (owner, key), value in found.items():
            if not key.startswith("__") or key == "__init__":
                is_librarys = isinstance(value, FunctionType) and value.__module__ not in own
                yield f"the global {owner}.{key}", id(value) if is_librarys else value


def _definitions(pending: list[Any], modules: set[str]) -> Iterator[Any]:
    """The classes and functions of these modules, in a list that grows meanwhile."""
    seen = set()
    for each in pending:
        each = each.__wrapped__ if isinstance(each, _Cache) else each
        if isinstance(each, type | FunctionType) and each.__module__ in modules:
            if id(each) not in seen:
                yield each
            seen.add(id(each))


@functools.cache
def _globals_named(code: CodeType) -> frozenset[str]:
    names = (each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL"))
    inner = (_globals_named(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(names).union(*inner)


def _unwrapped(attribute: Any) -> Any:
    if isinstance(attribute, property):
        return attribute.fget
    return attribute.__func__ if isinstance(attribute, staticmethod | classmethod) else attribute


def _results(cache: Any) -> Iterator[Any]:
    """What a `functools` cache holds. It shows that only to the garbage collector."""
    for each in gc.get_referents(cache):
        if each is not vars(cache):
            yield from each.values() if type(each) is dict else ()
            yield each if type(each) is not dict or cache.cache_info().maxsize else None


def _holdings(request: StepRequest) -> list[Any]:
    """A run's loaders and weights, and the plain attributes of its modules and its datamodule."""
    trainer, module = request.trainer, request.module
    owners = [*module.modules(), *filter(None, [trainer.datamodule])]
    values = [v for owner in owners for key, v in vars(owner).items() if key not in _MODULES_OWN]
    values += *module.parameters(), *module.buffers()
    return [request.loader, trainer.val_dataloaders, *(v for v in values if not callable(v))]


def _has_hooks(trainer: Any) -> bool:
    module = trainer.lightning_module
    owners = [module, trainer.datamodule, *trainer.callbacks]
    named = [(owner, name) for owner in owners for name in dir(owner) if name.startswith("on_")]
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return bool(
        any(overrides(owner, name) and is_users(getattr(owner, name)) for owner, name in named)
        or any(is_users(each) or hasattr(each, "lr_lambdas") for each in schedulers)
        or (isinstance(module, IModel) and is_users(module))
        or trainer.reload_dataloaders_every_n_epochs
    )
