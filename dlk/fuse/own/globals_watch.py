"""The user's global variables and class attributes, which the runs in one process share."""

from __future__ import annotations

import inspect
import sys
from types import ModuleType
from typing import Any

from dlk.fuse.own.fingerprint import Fingerprint, fingerprint
from dlk.managers.lightning.attributes import summary
from dlk.managers.lightning.internals.requests import StepRequest
from dlk.usercode.modules import is_served

_LARGEST = 2**16


def holdings(request: StepRequest) -> dict[str, Fingerprint]:
    """What a run holds. It may have that from a cache or a default argument, as others do."""
    modules = dict(request.module.named_modules(prefix="self"))
    places = {id(module): place for place, module in enumerate(modules.values())}
    found = {"training data": request.loader, "validation data": request.trainer.val_dataloaders}
    for path, module in modules.items():
        found |= {
            f"behind {path}.{key}": each for key, each in vars(module).items() if key[0] != "_"
        }
    return {name: fingerprint(value, places) for name, value in found.items()}


class GlobalsWatch:
    def __init__(self, module: object) -> None:
        """Those of the code that is imported by now. `module` may be of a script or a notebook."""
        served = [
            each for name, each in list(sys.modules.items()) if each and is_served(each, name)
        ]
        is_in_main = type(module).__module__ == "__main__"
        self._modules = [*served, *[sys.modules["__main__"]] * is_in_main]
        self._known = self._now()

    def change(self) -> str:
        """The name of one that has changed since the last call, or ""."""
        was, self._known = self._known, self._now()
        return next((name for name, now in self._known.items() if was.get(name) != now), "")

    def _now(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for module in self._modules:
            for name, value in list(vars(module).items()):
                if isinstance(value, type) and value.__module__ == module.__name__:
                    found |= {f"{name}.{key}": each for key, each in vars(value).items()}
                found[f"{module.__name__}.{name}"] = value
        return {
            name: value if inspect.isroutine(value) else summary(value, largest=_LARGEST, saved=())
            for name, value in found.items()
            if ".__" not in name and not isinstance(value, ModuleType)
        }
