"""A trained run as live objects. `dlk.load`, `dlk eval` and `dlk predict` stand on `rebuild`."""

from __future__ import annotations

import contextlib
import copy
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.seed import isolate_rng

from dlk.config import is_import_path, kind_at, kind_of, load_plan
from dlk.data.base import DataModule
from dlk.errors import ConfigError, Diagnostic, Place
from dlk.execute import build
from dlk.execute.attributes import read_attributes
from dlk.execute.data import load_data
from dlk.facts import Facts
from dlk.managers.lightning.inference import Restoring, save_as_stock, set_up_as_for_fit
from dlk.prepare.protocol import with_stored_split
from dlk.prepare.stored_code import stored_code
from dlk.process.seeds import reseed
from dlk.registry import catalog, hooks
from dlk.registry.component import FACTORY_KINDS, Steps
from dlk.registry.plugins import load_plugins
from dlk.registry.resolved import ConfigResolver, ResolvedConfig
from dlk.runs.folder import RunFolder
from dlk.weights import files, frozen, tensors
from dlk.weights.locate import find_checkpoint

_LOGGERS = ("logger", "loggers")


def load(run: str | os.PathLike[str]) -> pl.LightningModule:
    """The module of a checkpoint, a run folder (its best) or a sweep (its winner).

    It is on the CPU and in eval mode.
    """
    with isolate_rng(include_cuda=False):
        trained = rebuild(run)
        module = trained.imodel()
    if str(trained.trainer_arguments.get("precision")).startswith("64"):
        trained.restore(module.double())
    return module


def export(run: str | os.PathLike[str], path: str | os.PathLike[str]) -> None:
    """Write what `load` gives as a stock checkpoint, for a class's own `load_from_checkpoint`.

    Hyperparameters that are objects are pickled, so loading it may need `weights_only=False`.
    """
    save_as_stock(load(run), os.fspath(path))


def rebuild(
    run: str | os.PathLike[str], overrides: Sequence[str] = (), *, with_manager: bool = False
) -> TrainedRun:
    """Import a run's code, and check its config, with `overrides` as the command line has them.

    Which code runs is decided by the run folder's config.json, as for training. A checkpoint on
    its own may name only components that are already registered.
    """
    path = find_checkpoint(run)
    checkpoint, place = files.load(path), Place(str(path))
    ours = checkpoint.get("dlk", {})
    if "root" not in ours:
        message = "dlk did not write this checkpoint, so it cannot know what to build."
        raise ConfigError(Diagnostic(message, place, "To fine-tune from it, use --ckpt."))
    folder = RunFolder(path.absolute().parent.parent)
    saved = folder.read_config() if folder.is_run() else None
    config = saved or {"root": ours["root"]}
    if saved and (record := folder.read_record()):
        config = config | {"root": with_stored_split(config["root"], lambda: [record])}
    whole = config["root"]
    if overrides:
        whole = load_plan(config, overrides=overrides, plugin_kinds=lambda _: ()).runs[0].root
    root = _for_inference(whole, with_manager)
    with no_bytecode(), stored_code(folder) if saved else contextlib.nullcontext():
        if not saved:
            load_plugins([])
            if unknown := list(_unregistered(("task",), root["task"])):
                message = f"this checkpoint needs code that is not loaded: {', '.join(unknown)}."
                raise ConfigError(Diagnostic(message, place, "Name its run folder instead."))
        resolved = ConfigResolver(ours["variables"], replaced={"data"}).resolve(root)
    if resolved.faults:
        raise ConfigError(*(fault._replace(place=place) for fault in resolved.faults))
    if not ours.get("facts") and "datamodule" not in root["task"]:
        resolved.parts.pop("datamodule", None)  # the default, which this run did not use
    trainer_arguments = whole["task"].get("manager", {}).get("config", {})
    home = folder if saved else None
    resolved.output, resolved.linked = (
        home.output_dir if home else None,
        dict(ours.get("linked", {})),
    )
    return TrainedRun(path, checkpoint, home, config, resolved, trainer_arguments)


@dataclass
class TrainedRun:
    path: Path
    checkpoint: files.Checkpoint
    folder: RunFolder | None
    """None for a checkpoint on its own."""
    config: Mapping[str, Any]
    """As it was stored, without the overrides."""
    resolved: ResolvedConfig
    trainer_arguments: Mapping[str, Any]

    @property
    def facts(self) -> Facts | None:
        stored = self.checkpoint["dlk"].get("facts")
        return Facts(**stored) if stored else None

    @property
    def reads_raw_input(self) -> bool:
        """Whether the datamodule is one of dlk's, which works from the stored facts alone."""
        component = self.resolved.parts.get("datamodule")
        target = component and component.target
        return bool(self.facts) and isinstance(target, type) and issubclass(target, DataModule)

    @property
    def accelerator(self) -> str:
        """Where it predicts: on a GPU if there is one, unless its manager keeps to the CPU."""
        wants_cpu = self.trainer_arguments.get("accelerator") == "cpu"
        return "cuda" if not wants_cpu and torch.cuda.is_available() else "cpu"

    def error(self, message: str, hint: str = "") -> ConfigError:
        return ConfigError(Diagnostic(message, Place(str(self.path)), hint))

    def datamodule(self, data: Any = None) -> Any:
        """The run's datamodule, if it has one. The user's own gets the run's data by default."""
        component = self.resolved.parts.get("datamodule")
        if data is None and component and "data" in component.supplied and not self.reads_raw_input:
            data = load_data(self.resolved)
        datamodule = build.build_datamodule(self.resolved, data, self.facts)
        if isinstance(datamodule, DataModule):
            datamodule.may_use_gpu = self.trainer_arguments.get("accelerator") != "cpu"
        return datamodule

    def imodel(self) -> pl.LightningModule:
        """With its weights, in eval mode. It reads data only if its layers cannot do without."""
        module = self.untrained()
        # Layers that are made in `setup` may be made for one stage, or from the training data.
        has_setup = hooks.overrides(module, "setup")
        stages = ["", "predict", "fit"] if has_setup else [""]
        makes_layers = hooks.overrides(module, "configure_model")
        if makes_layers and self.checkpoint.get("left_out"):
            stages = [*stages[:2], "fit"]  # frozen ones may follow from the run's seed
        for stage in stages:
            try:
                if stage == "fit":
                    self.set_up_as_for_fit(module, self.datamodule())
                elif stage:
                    module.setup(stage)
                module.configure_model()
                self.restore(module)
                break
            except Exception:
                if stage == stages[-1]:
                    raise
                module = self.untrained()
        return module.eval()

    def untrained(self) -> pl.LightningModule:
        """The module as its constructor leaves it."""

        def facts() -> Facts:
            stored = None if self.reads_raw_input else self.facts
            return stored or build.facts_of(self.datamodule())

        if self.resolved.formulas().keys() - self.resolved.linked.keys():
            self.resolved.linked |= read_attributes(self.resolved, self.datamodule())
        built = build.build_imodel(self.resolved, facts)
        module = getattr(built, "_orig_mod", built)
        if not any(base.__name__ == "LightningModule" for base in type(module).__mro__):
            raise self.error(f"this run's imodel is a {type(module).__name__}, no LightningModule.")
        return cast(pl.LightningModule, module)

    def for_trainer(self, module: pl.LightningModule) -> pl.LightningModule:
        """A module of Lightning's other package can be loaded, but dlk's Trainers refuse it."""
        if not isinstance(module, pl.LightningModule):
            message = "both of Lightning's packages were imported before dlk, which runs only one."
            raise self.error(message, "Import dlk first.")
        return module

    def set_up_as_for_fit(self, module: pl.LightningModule, datamodule: Any) -> None:
        reseed(self.resolved.settings.seed)  # so that a random split in `setup` is the run's
        set_up_as_for_fit(self.for_trainer(module), datamodule)

    def restore(self, module: pl.LightningModule) -> None:
        """Load the weights into a module that has all its layers."""
        whole = frozen.whole(self.checkpoint, self.path, module.state_dict())
        checkpoint = self.checkpoint | {"state_dict": copy.copy(whole)}
        module.on_load_checkpoint(checkpoint)
        weights = tensors.compiled_as(checkpoint["state_dict"], module.state_dict())
        try:
            _, left = module.load_state_dict(weights, strict=module.strict_loading) or ((), ())
        except RuntimeError as error:
            raise self.error(f"these weights do not fit their model: {error}") from None
        if left:
            raise self.error(f"these weights have no place in their model: {', '.join(left[:5])}.")

    def restoring(self) -> Restoring:
        """A callback that does so under a Trainer, whose hooks may make the layers anew."""
        return Restoring(self.checkpoint, self.restore)


@contextlib.contextmanager
def no_bytecode() -> Iterator[None]:
    """Importing a run's copy of its code must not write into its folder."""
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before


def _for_inference(root: Mapping[str, Any], with_manager: bool) -> dict[str, Any]:
    """Without what only training needs, so that its packages need not be installed."""
    task = dict(root["task"])
    manager, imodel = task.pop("manager", {"_name": "lightning"}), task.get("imodel", {})
    if with_manager:
        task["manager"] = {k: v for k, v in manager.items() if kind_of(k) not in _LOGGERS}
    if catalog.is_builtin("imodel", imodel.get("_name")):
        task["imodel"] = {k: v for k, v in imodel.items() if kind_of(k) not in FACTORY_KINDS}
    return {"config": root.get("config", {}), "task": task}


def _unregistered(path: Steps, block: Any) -> Iterator[str]:
    children = dict(enumerate(block)) if isinstance(block, list) else block
    if not isinstance(children, Mapping):
        return
    kind, name = kind_at(path), children.get("_name")
    kinds = [kind] if is_import_path(name) else catalog.kinds()
    if len(path) > 1 and name and not any(name in catalog.names(each) for each in kinds):
        yield f'{kind} "{name}"'
    for key, child in children.items():
        if kind_of(str(key)) != "config":
            yield from _unregistered((*path, str(key)), child)
