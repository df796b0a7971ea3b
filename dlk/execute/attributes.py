"""The values that links take from a built datamodule."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from dlk.config import compute, paths_in
from dlk.errors import ConfigError, Diagnostic, Place, did_you_mean
from dlk.files import file_lock
from dlk.process.seeds import reseed
from dlk.registry.hooks import overrides
from dlk.registry.resolved import ResolvedConfig


def read_attributes(resolved: ResolvedConfig, datamodule: Any) -> dict[str, Any]:
    """Set the datamodule up as training would, and work out each of the imodel's formulas."""
    from dlk.managers.lightning.inference import set_up_alone

    # Runs take turns, as they do under the manager. Setup draws what it will draw there.
    lock = resolved.save_dir / ".prepare.lock"
    is_shared = overrides(datamodule, "prepare_data") and lock.parent.is_dir()
    with file_lock(lock) if is_shared else contextlib.nullcontext():
        reseed(resolved.settings.seed)
        set_up_alone(datamodule)
    found = {}
    for formula, path in resolved.formulas().items():
        values = {each: _attribute(resolved, datamodule, each, path) for each in paths_in(formula)}
        found[formula] = compute(formula, values, Place("_link"))
    return found


def names_only_known(resolved: ResolvedConfig) -> bool:
    """Whether the datamodule's code mentions each linked name, so that none is a mere typo."""
    classes = getattr(resolved.parts["datamodule"].target, "__mro__", ())
    members = [(name, each) for cls in classes for name, each in vars(cls).items()]
    known = {name for name, _ in members}
    known |= {n for _, each in members if inspect.isfunction(each) for n in each.__code__.co_names}
    return all(path.split(".")[1] in known for f in resolved.formulas() for path in paths_in(f))


def _attribute(resolved: ResolvedConfig, datamodule: Any, name: str, at: Sequence[str]) -> Any:
    def step(owner: Any, key: str) -> Any:
        if isinstance(owner, Mapping) and key in owner:
            return owner[key]
        if key.lstrip("-").isdecimal():
            return owner[int(key)]
        if hasattr(owner, key):
            return getattr(owner, key)
        if owner is datamodule and key in defaults:  # a parameter that it does not keep
            return defaults[key]
        others = [each for each in dir(owner) if each[0] != "_"]
        message = f'the link\'s source "{name}" is no parameter, and no attribute after setup.'
        raise ConfigError(Diagnostic.at(at, message, did_you_mean(key, others)))

    defaults = resolved.parts["datamodule"].defaults if "datamodule" in resolved.parts else {}
    value = functools.reduce(step, name.split(".")[1:], datamodule)
    is_numpys = type(value).__module__ == "numpy" and not value.shape
    return value.item() if is_numpys else value
