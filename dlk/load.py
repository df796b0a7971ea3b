"""A trained run's datamodule and imodel, rebuilt without its training data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dlk.config import Plugin, kind_of
from dlk.errors import ConfigError, Fault, Place
from dlk.execute import build
from dlk.facts import Facts
from dlk.registry import catalog
from dlk.registry.blueprint import Blueprints
from dlk.registry.component import FACTORY_KINDS
from dlk.registry.plugins import load_plugins, make_importable
from dlk.runs.folder import RunFolder
from dlk.weights import files


def restore(path: Path) -> tuple[Any, Any]:
    """The datamodule and the imodel, with the checkpoint's weights, in eval mode.

    Which code runs is decided by the run folder's config.json, as for training. A checkpoint on
    its own may name only components that are already registered.
    """
    checkpoint, place = files.load(path), Place(str(path))
    ours = checkpoint.get("dlk", {})
    if not ours.get("facts"):
        message = "this checkpoint was not trained with a built-in datamodule."
        raise ConfigError(Fault(message, place, "dlk cannot know how to prepare its input."))
    folder = RunFolder(path.absolute().parent.parent)
    config = folder.read_config() if folder.is_run() else None
    if config:
        _import_sources(folder, config)
    else:
        load_plugins([])
    root = _for_inference((config or ours)["root"])
    if not config and (unknown := list(_unregistered("root", root))):
        message = f"this checkpoint needs code that is not loaded: {', '.join(unknown)}."
        raise ConfigError(Fault(message, place, "Predict from its run folder instead."))

    blueprint = Blueprints(ours["variables"], replaced={"data"}).of(root)
    if blueprint.problems:
        raise ConfigError(*(Fault(p.message, place, p.hint) for p in blueprint.problems))
    datamodule = build.build_datamodule(blueprint, None, Facts(**ours["facts"]))
    imodel = build.build_imodel(blueprint, lambda: build.facts_of(datamodule))
    try:
        imodel.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        raise ConfigError(Fault(f"these weights do not fit their model: {error}", place)) from None
    return datamodule, imodel.eval()


def _import_sources(folder: RunFolder, config: Mapping[str, Any]) -> None:
    """Prefer the run's own copies, which are the code that these weights were trained with."""
    place = Place(str(folder.config_file))
    make_importable(Path(config.get("_run", {}).get("source_dir", ".")))
    make_importable(folder.sources_dir)
    plugins = []
    for target in config.get("_plugins", []):
        copy = folder.sources_dir / Path(target).name
        plugins.append(Plugin(str(copy) if copy.is_file() else target, place))
    load_plugins(plugins)


def _for_inference(root: Mapping[str, Any]) -> dict[str, Any]:
    task = {key: block for key, block in root["task"].items() if key != "manager"}
    imodel = task.get("imodel", {})
    if catalog.is_builtin("imodel", imodel.get("_name")):
        task["imodel"] = {k: v for k, v in imodel.items() if kind_of(k) not in FACTORY_KINDS}
    return {"task": {"datamodule": {"_name": "basic"}} | task}


def _unregistered(key: str, block: Mapping[str, Any]) -> Iterator[str]:
    kind, name = kind_of(key), block.get("_name")
    if kind not in ("root", "task") and name not in catalog.names(kind):
        yield f'{kind} "{name}"'
    for inner, child in block.items():
        if isinstance(child, Mapping) and kind_of(inner) != "config":
            yield from _unregistered(inner, child)
