"""Lightning is published twice, as `lightning` and as `pytorch_lightning`, and a class from one
is a stranger to the other. Users' code that imports the first is given the second."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_HOMES = {"pytorch": "pytorch_lightning", "fabric": "lightning_fabric"}


def install() -> None:
    """Does nothing in a process that has already imported `lightning`."""
    if "lightning" not in sys.modules and not any(isinstance(f, _Alias) for f in sys.meta_path):
        sys.meta_path.insert(0, _Alias())


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        top, *rest = name.split(".")
        if top != "lightning" or (rest and rest[0] not in _HOMES):
            return None
        return importlib.util.spec_from_loader(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        _, *rest = module.__name__.split(".")
        if rest:
            real = ".".join([_HOMES[rest[0]], *rest[1:]])
            sys.modules[module.__name__] = importlib.import_module(real)
            return
        vars(module).update({key: importlib.import_module(real) for key, real in _HOMES.items()})
        names = ("Callback", "LightningDataModule", "LightningModule", "Trainer", "seed_everything")
        vars(module).update({name: getattr(module.pytorch, name) for name in names})
        vars(module).update(Fabric=module.fabric.Fabric, __version__=module.pytorch.__version__)
