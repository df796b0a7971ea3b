"""Building a run's objects from its blueprint: the work behind the steps of `Train`."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from dlk.errors import ConfigError
from dlk.facts import Facts
from dlk.registry.blueprint import Blueprint
from dlk.registry.component import Component
from dlk.runs.context import RunContext
from dlk.seeding import reseed

if TYPE_CHECKING:
    from dlk.data.splits import Splits
    from dlk.weights.start import StartingWeights


def data_key(blueprint: Blueprint) -> str:
    """Equal for the runs that can share loaded data."""
    datamodule = blueprint.parts.get("datamodule")
    reader = datamodule.name if datamodule and _has_reader(datamodule) else None
    return json.dumps([blueprint.settings.data_path, reader, _reading(datamodule)], default=str)


def load_data(blueprint: Blueprint) -> Splits:
    from dlk.data.splits import Splits

    data_path, datamodule = blueprint.settings.data_path, blueprint.parts.get("datamodule")
    if data_path is None or not (datamodule or "imodel" in blueprint.parts):
        return Splits()
    if datamodule and _has_reader(datamodule):
        splits: Splits = datamodule.target.read(data_path, _reading(datamodule))  # type: ignore[attr-defined]
        return splits
    from dlk.data.tables import read_tables

    return read_tables(data_path)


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
    folder = context.folder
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


def initialise(imodel: Any, blueprint: Blueprint, start: StartingWeights | None) -> None:
    """Load the starting weights, and freeze what the config says."""
    if imodel is None:
        return
    if start:
        start.load_into(imodel, blueprint.settings.patterns("reinit"))
    if frozen := blueprint.settings.patterns("freeze"):
        from dlk.weights.start import freeze

        freeze(imodel, frozen)
