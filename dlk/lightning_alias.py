"""Lightning is published twice, as `lightning` and as `pytorch_lightning`, and a class from one
is a stranger to the other. So a process gets one of the two under both names: `lightning` if that
was imported before dlk, as at the top of a notebook, and else `pytorch_lightning`."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGES = {"pytorch": "pytorch_lightning", "fabric": "lightning_fabric"}


def install() -> None:
    """Does nothing in a process that has already imported both."""
    if "lightning" not in sys.modules:
        homes = {f"lightning.{part}": package for part, package in _PACKAGES.items()}
        sys.meta_path.insert(0, _Alias(homes | {"lightning": ""}))
    elif sys.modules.keys().isdisjoint(_PACKAGES.values()):
        sys.meta_path.insert(0, _Alias({name: f"lightning.{p}" for p, name in _PACKAGES.items()}))


class _Alias:
    """An import hook that answers for some packages with the modules of others."""

    def __init__(self, homes: dict[str, str]) -> None:
        self.homes = homes

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        for alias, home in self.homes.items():
            if name == alias or (home and name.startswith(f"{alias}.")):
                real = home + name.removeprefix(alias)
                loader: Any = self
                return ModuleSpec(name, loader, loader_state=real, is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ and (real := module.__spec__.loader_state):
            sys.modules[module.__name__] = importlib.import_module(real)
            return
        vars(module).update({key: importlib.import_module(real) for key, real in _PACKAGES.items()})
        names = ("Callback", "LightningDataModule", "LightningModule", "Trainer", "seed_everything")
        vars(module).update({name: getattr(module.pytorch, name) for name in names})
        vars(module).update(Fabric=module.fabric.Fabric, __version__=module.pytorch.__version__)
