"""Building a run's objects from its blueprint: the work behind the steps of `Train`."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from dlk.data.splits import Splits
from dlk.errors import ConfigError
from dlk.facts import Facts
from dlk.hashing import hash_text, hash_tree
from dlk.process.seeds import reseed
from dlk.registry.blueprint import Blueprint
from dlk.registry.component import Component
from dlk.runs.context import RunContext


class Start(Protocol):
    """What `--ckpt` names, read once for a whole sweep."""

    @property
    def path(self) -> Path: ...
    @property
    def digest(self) -> str: ...
    @property
    def facts(self) -> Facts | None: ...
    def load_into(self, module: Any, reinit: list[str]) -> None: ...


def data_key(blueprint: Blueprint) -> str:
    """Equal for the runs that can share loaded data."""
    datamodule = blueprint.parts.get("datamodule")
    reader = datamodule.name if datamodule and _has_reader(datamodule) else None
    key = [blueprint.settings.data_path, reader, _reading(datamodule), _reads_tables(blueprint)]
    return json.dumps(key, default=str)


def load_data(blueprint: Blueprint) -> Splits:
    data_path, datamodule = blueprint.settings.data_path, blueprint.parts.get("datamodule")
    if data_path is None:
        return Splits()
    if not _reads_tables(blueprint):  # the user's code reads it, and dlk only notes its content
        path = Path(data_path).expanduser()
        if not path.exists() and ":" not in data_path:
            raise ConfigError(f'data_path: there is no file or folder "{data_path}".')
        digest = hash_tree(path, blueprint.save_dir) if path.exists() else hash_text([data_path])
        return Splits(digest=digest)
    if datamodule and _has_reader(datamodule):
        splits: Splits = datamodule.target.read(data_path, _reading(datamodule))  # type: ignore[attr-defined]
        return splits
    from dlk.data.tables import read_tables

    return read_tables(data_path)


def _reads_tables(blueprint: Blueprint) -> bool:
    datamodule = blueprint.parts.get("datamodule")
    if (datamodule and "data" in datamodule.supplied) or "datamodule" in blueprint.replaced:
        return True
    # An imodel still gets the original splits, where the data is of a kind that has them.
    data_path = (blueprint.settings.data_path or "").lower()
    has_splits = data_path.startswith("sklearn:") or data_path.endswith((".pkl", ".pickle"))
    return has_splits and "imodel" in blueprint.parts


def _has_reader(datamodule: Component) -> bool:
    return hasattr(datamodule.target, "read_settings")


def _reading(datamodule: Component | None) -> dict[str, Any]:
    names = getattr(datamodule.target, "read_settings", ()) if datamodule else ()
    return {name: datamodule.value(name) for name in names} if datamodule else {}


def build_datamodule(blueprint: Blueprint, data: Any, fitted: Facts | None) -> Any:
    if "datamodule" not in blueprint.parts:
        return None
    reseed(blueprint.settings.seed)
    supplies = {"data": lambda: data or None, "fitted": lambda: fitted}
    return blueprint.parts["datamodule"].build(supplies)


def facts_of(datamodule: Any) -> Facts:
    facts = getattr(datamodule, "facts", None)
    if not isinstance(facts, Facts):
        raise ConfigError(
            "a component asks for dlk.Facts, and the datamodule gives none. "
            "Use a built-in datamodule, or set `self.facts = dlk.Facts(...)` in yours."
        )
    return facts


def build_manager(blueprint: Blueprint, context: RunContext) -> Any:
    folder, context.seed = context.folder, blueprint.settings.seed
    supplies: Mapping[str, Callable[[], Any]] = {
        "context": lambda: context,
        "dirpath": lambda: str(folder.output_dir),
        "name": lambda: folder.name,
        "run_name": lambda: folder.name,
    }
    return blueprint.parts["manager"].build(supplies)


def build_imodel(blueprint: Blueprint, facts: Callable[[], Facts]) -> Any:
    if "imodel" not in blueprint.parts:
        return None
    supplies: dict[str, Callable[[], Any]] = {}
    if any("facts" in each.supplied.values() for each in blueprint.parts["imodel"].walk()):
        known = facts()
        supplies["facts"] = lambda: known
    reseed(blueprint.settings.seed)  # the initial weights follow from the seed alone
    imodel = blueprint.parts["imodel"].build(supplies)
    supplies["total_steps"] = lambda: imodel.trainer.estimated_stepping_batches
    supplies["steps_per_iteration"] = lambda: imodel.trainer.steps_per_iteration
    return imodel


def initialise(imodel: Any, blueprint: Blueprint, start: Start | None) -> None:
    """Load the starting weights, and freeze what the config says."""
    frozen = blueprint.settings.patterns("freeze")

    def apply(module: Any) -> None:
        from dlk.weights.start import freeze

        if start:
            start.load_into(module, blueprint.settings.patterns("reinit"))
        if frozen:
            freeze(module, frozen)

    if imodel is None or not (start or frozen):
        return
    hooks = [getattr(type(imodel), hook, None) for hook in ("setup", "configure_model")]
    if all(hook is None or hook.__module__.startswith("pytorch_lightning.") for hook in hooks):
        apply(imodel)
        return
    # It may make its layers only in those hooks, after which the lightning manager calls this.
    imodel._dlk_after_setup = apply
    with contextlib.suppress(ConfigError):
        apply(imodel)
