"""Building a run's objects from its resolved config: the work behind the steps of `Train`."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from dlk.data.splits import Splits
from dlk.errors import ConfigError, Diagnostic
from dlk.execute.attributes import read_attributes
from dlk.execute.data import data_key, load_data
from dlk.facts import Facts
from dlk.loggers.base import Foreign, Logger
from dlk.process import devices
from dlk.process.isolation import isolated
from dlk.process.seeds import reseed
from dlk.registry import catalog
from dlk.registry.hooks import declared_facts, overrides
from dlk.registry.resolved import ConfigResolver, ResolvedConfig
from dlk.runs.context import RunContext
from dlk.runs.migrate import created_files
from dlk.runs.plan import study_dir
from dlk.runs.spec import RunSpec
from dlk.usercode.inputs import Inputs

if TYPE_CHECKING:
    from dlk.weights.start import StartingWeights


@dataclass(frozen=True)
class ManagersStart:
    """Stands in for `StartingWeights` where the manager reads `--ckpt` itself."""

    path: Path
    digest: str
    facts = None

    def load_into(self, module: Any, reinit: Any, anew: Any) -> None:
        raise ConfigError(f"--ckpt: {self.path} holds no weights for an imodel.")


Start: TypeAlias = "StartingWeights | ManagersStart"


class Builder:
    """Builds any run of a project. It keeps the data and the starting weights that they share."""

    def __init__(self, resolver: ConfigResolver, *, has_stages: bool = False) -> None:
        self.resolver, self._has_stages = resolver, has_stages
        self.forget()

    def forget(self) -> None:
        self._data: dict[str, Splits] = {}
        self._start: Start | None = None
        self._inputs: dict[Path, Inputs] = {}

    def inputs(self, save_dir: Path) -> Inputs:
        if save_dir not in self._inputs:
            folder = Path(os.path.abspath(save_dir))
            study = folder.parent if self._has_stages else study_dir(folder)
            known = (each for each in self._inputs.values() if each.save_dir == study)
            self._inputs[save_dir] = next(known, None) or Inputs(study, created_files(study))
        return self._inputs[save_dir]

    def data(self, root: Mapping[str, Any]) -> Splits:
        resolved = self.resolver.resolve(root)
        if "data" in resolved.replaced:  # the subclass may change what it gets in place
            return load_data(resolved, self.inputs(resolved.save_dir))
        if (key := data_key(resolved)) not in self._data:
            self._data[key] = load_data(resolved, self.inputs(resolved.save_dir))
        return self._data[key]

    def start(self, path: Path, root: Mapping[str, Any]) -> Start:
        """The starting weights in a file. Only the latest are kept, as they may be large."""
        path = Path(os.path.abspath(path))
        if self._start is None or self._start.path != path:
            resolved = self.resolver.resolve(root)
            if not resolved.hooks("manager").takes_ckpt:
                message = f'the manager "{resolved.parts["manager"].name}" takes no --ckpt.'
                raise ConfigError(
                    Diagnostic(message, hint="Name the file or folder in its inputs.")
                )
            if hash_start := resolved.hooks("manager").hash_start:
                self._start = ManagersStart(path, hash_start(path))
            else:
                from dlk.weights.start import StartingWeights

                self._start = StartingWeights(path)
        return self._start

    def start_of(self, spec: RunSpec) -> Start | None:
        start = self.start(spec.start_file, spec.root) if spec.start_file else None
        if start and start.digest != spec.hashes.get("weights"):
            raise ConfigError(f"{start.path} is not the file that the command checked.")
        return start

    def datamodule(
        self,
        root: Mapping[str, Any],
        data: Any,
        start: Start | None,
        context: RunContext | None = None,
    ) -> Any:
        resolved = self._checked(root, "datamodule", context)
        return build_datamodule(resolved, data, start.facts if start else None)

    def manager(self, root: Mapping[str, Any], context: RunContext) -> Any:
        resolved, folder = self._checked(root, "manager", context), context.folder
        context.seed = resolved.settings.seed
        supplies: Mapping[str, Callable[[], Any]] = {
            **run_supplies(resolved),
            "context": lambda: context,
            "dirpath": lambda: str(folder.output_dir),
            "name": lambda: folder.name,
            "run_name": lambda: folder.name,
        }
        manager = resolved.parts["manager"]
        # Not in output/, which a script may want empty, and which shows whether it has saved.
        apart = {**supplies, "dirpath": lambda: str(folder.path / "logs")}
        for logger in (each.build(apart) for each in manager.loggers if not context.debug):
            context.loggers.append(
                logger if isinstance(logger, Logger) else Foreign(context, logger)
            )
        return manager.build(supplies)

    def imodel(
        self,
        root: Mapping[str, Any],
        data: Any,
        datamodule: Callable[[], Any],
        start: Start | None,
        context: RunContext | None = None,
    ) -> Any:
        resolved = self._checked(root, "imodel", context)
        if resolved.formulas():
            # One of its own where possible, as not every `setup` can be run twice.
            is_ours = "datamodule" not in resolved.replaced
            source = self.datamodule(root, data, start, context) if is_ours else datamodule()
            resolved.linked = read_attributes(resolved, source)
            if context:
                from dlk.weights.files import is_plain

                kept = {key: value for key, value in resolved.linked.items() if is_plain(value)}
                context.portable["linked"] = kept  # so that `dlk.load` needs no data
        imodel = build_imodel(resolved, lambda: facts_of(datamodule()))
        self.initialise(imodel, root, data, start, resolved)
        return imodel

    def initialise(
        self,
        imodel: Any,
        root: Mapping[str, Any],
        data: Any,
        start: Start | None,
        resolved: ResolvedConfig | None = None,
    ) -> None:
        """Give an imodel its starting weights and the original splits, unless it has them."""
        if imodel is not None and not hasattr(imodel, "_dlk_initialised"):
            imodel._dlk_initialised = True
            initialise(imodel, resolved := resolved or self.resolver.resolve(root), start)
            if data and (datamodule := resolved.parts.get("datamodule")):
                data = datamodule.hooks.original_splits(data, datamodule.arguments)
            imodel._origin_valid_data = (data or {}).get("valid")
            imodel._origin_test_data = (data or {}).get("test")

    def warm(self, spec: RunSpec) -> None:
        """Import and load what a run needs, in the process that it will be forked from."""
        self.resolver.resolve(spec.root).hooks("manager").warm_up()
        if datamodule := self._shared_datamodule(spec):
            datamodule.is_precomputed()

    def precompute(self, specs: Iterable[RunSpec]) -> None:
        """Do what these runs' datamodules share, in a fork that may use every core, or a GPU."""
        distinct = {
            repr((spec.hashes.get("data"), spec.root.get("task", {}).get("datamodule"))): spec
            for spec in specs
        }
        for spec in distinct.values() if devices.can_fork(devices.cores()) else ():
            if (datamodule := self._shared_datamodule(spec)) and not datamodule.is_precomputed():
                isolated(functools.partial(_precompute, datamodule, spec.gpus))
                datamodule.is_precomputed()  # so that the runs' forks share one copy

    def _shared_datamodule(self, spec: RunSpec) -> Any:
        """Load the run's inputs, and build its datamodule if that is built in: its tensors stay."""
        resolved = self.resolver.resolve(spec.root)
        start, path = self.start_of(spec), resolved.settings.data_path
        if "data" in resolved.replaced or not path:
            return None
        data = self.data(spec.root)
        if data.digest and data.digest != spec.hashes.get("data"):
            raise ConfigError(f"{path} does not hold the data that the command checked.")
        datamodule = resolved.parts.get("datamodule")
        is_builtin = datamodule and catalog.is_builtin("datamodule", datamodule.name)
        is_ours = is_builtin and "datamodule" not in resolved.replaced
        return self.datamodule(spec.root, data, start) if is_ours else None

    def _checked(
        self, root: Mapping[str, Any], part: str, context: RunContext | None
    ) -> ResolvedConfig:
        """A subclass of Train may have changed the config since the command checked it."""
        resolved = self.resolver.resolve(root)
        if faults := [*resolved.faults, *resolved.foreign_faults.get(part, ())]:
            raise ConfigError(*(f"{p.message} {p.hint}".strip() for p in faults))
        resolved.output = context.folder.output_dir if context else None
        return resolved

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out what is large, and can be read again from its files."""
        return Builder, (ConfigResolver(self.resolver.variables, self.resolver.replaced),)


def _precompute(datamodule: Any, gpus: int) -> None:
    import torch

    with devices.threads(devices.cores()):
        datamodule.precompute(torch.device("cuda" if gpus and devices.gpus() else "cpu"))


def run_supplies(resolved: ResolvedConfig) -> dict[str, Callable[[], Any]]:
    """What fills the placeholders of any component."""

    def output() -> Path:
        folder = resolved.output or Path(_scratch().name)
        with contextlib.suppress(OSError):  # a stored run may be read-only
            folder.mkdir(exist_ok=True)
        return folder.absolute()

    return {"output": output, "linked": lambda: resolved.linked}


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="dlk-")


def build_datamodule(resolved: ResolvedConfig, data: Any, fitted: Facts | None) -> Any:
    if "datamodule" not in resolved.parts:
        return None
    reseed(resolved.settings.seed)
    supplies = run_supplies(resolved) | {"data": lambda: data or None, "fitted": lambda: fitted}
    return resolved.parts["datamodule"].build(supplies)


def facts_of(datamodule: Any) -> Facts:
    if (facts := declared_facts(datamodule)) is None:
        raise ConfigError(
            "a component asks for dlk.Facts, and the datamodule gives none. "
            "Use a built-in datamodule, or set `self.facts = dlk.Facts(...)` in yours."
        )
    return facts


def build_imodel(resolved: ResolvedConfig, facts: Callable[[], Facts]) -> Any:
    if "imodel" not in resolved.parts:
        return None
    supplies = run_supplies(resolved)
    if any("facts" in each.supplied.values() for each in resolved.parts["imodel"].walk()):
        known = facts()
        supplies["facts"] = lambda: known
    reseed(resolved.settings.seed)  # the initial weights follow from the seed alone
    imodel = resolved.parts["imodel"].build(supplies)
    supplies["total_steps"] = lambda: _total_steps(imodel.trainer)
    supplies["steps_per_iteration"] = lambda: imodel.trainer.steps_per_iteration
    return imodel


def _total_steps(trainer: Any) -> Any:
    """dlk's own Trainer tells this reading of the budget from one by the user's code."""
    is_ours = hasattr(type(trainer), "steps_for_schedule")
    return trainer.steps_for_schedule if is_ours else trainer.estimated_stepping_batches


def initialise(imodel: Any, resolved: ResolvedConfig, start: Start | None) -> None:
    """Load the starting weights, and freeze what the config says."""
    frozen = resolved.settings.patterns("freeze")

    def anew(seed: int) -> Any:
        from pytorch_lightning.utilities.seed import isolate_rng

        if seed == resolved.settings.seed or "imodel" not in resolved.parts:
            return imodel
        seeded = replace(resolved, settings=replace(resolved.settings, seed=seed))
        with isolate_rng(include_cuda=False):
            return build_imodel(seeded, lambda: facts_of(start))

    def apply(module: Any) -> None:
        from dlk.weights.start import freeze

        if start:
            start.load_into(module, resolved.settings.patterns("reinit"), anew)
        if frozen:
            freeze(module, frozen)

    if imodel is None or not (start or frozen):
        return
    if not (overrides(type(imodel), "setup") or overrides(type(imodel), "configure_model")):
        apply(imodel)
        return
    # It may make its layers only in those hooks, after which the lightning manager calls this.
    imodel._dlk_after_setup = apply
    with contextlib.suppress(ConfigError):
        apply(imodel)
