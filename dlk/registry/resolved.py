"""A run's whole config as components: its settings, datamodule, manager and imodel."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from dlk.config import kind_of, save_dir_of
from dlk.errors import Diagnostic, did_you_mean
from dlk.registry import placeholders
from dlk.registry.component import Component, Steps
from dlk.registry.hooks import Hooks, overrides
from dlk.registry.resolver import BlockResolver
from dlk.registry.schema import schema_of

PARTS = ("datamodule", "manager", "imodel")


@dataclass(frozen=True)
class Settings:
    """What `root.config` holds, besides variables that feed links."""

    save_dir: Annotated[str, Field(min_length=1)] = "runs"
    data_path: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    monitor: str = "val_loss"
    mode: Literal["min", "max"] = "min"
    threads: PositiveInt | None = None
    freeze: str | Sequence[str] = ()
    reinit: str | Sequence[str] = ()

    def patterns(self, key: Literal["freeze", "reinit"]) -> list[str]:
        value = getattr(self, key)
        return [value] if isinstance(value, str) else list(value)


@dataclass
class ResolvedConfig:
    settings: Settings
    config: Component
    """The settings as a component, which knows what was written and what is a default."""
    parts: dict[str, Component]
    faults: list[Diagnostic]
    replaced: Collection[str]
    foreign: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Blocks that name nothing known, for parts that a subclass of Train builds itself."""
    foreign_faults: dict[str, list[Diagnostic]] = dataclasses.field(default_factory=dict)
    """What is wrong with those, should the subclass hand them to dlk after all."""
    lacks_data: bool = False
    """The datamodule needs a `data_path`, and one of the faults says that there is none."""
    output: Path | None = None
    """What `{output}` stands for. Checks have no run folder, and get a temporary one."""
    linked: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The value of each of the `formulas`, once the datamodule has told it."""

    @property
    def save_dir(self) -> Path:
        return Path(self.settings.save_dir).expanduser()

    def hooks(self, part: str) -> Hooks:
        return self.parts[part].hooks if part in self.parts else Hooks()

    def formulas(self) -> dict[str, Steps]:
        """Each formula that waits for the datamodule, with a parameter that it fills."""
        return {
            formula: (*component.path, "config", name)
            for component in self.components()
            for name, (_, value) in component.templates.items()
            for formula in placeholders.formulas_in(value)
        }

    def components(self) -> Iterator[Component]:
        for part in self.parts.values():
            yield from part.walk()


class ConfigResolver:
    """Resolves configs. The runs of a sweep share most blocks, and each is resolved once."""

    def __init__(self, variables: Collection[str], replaced: Collection[str] = ()) -> None:
        self.variables = variables
        self.replaced = replaced
        """The parts, and "data", that a subclass of Train builds in its own way."""
        self._resolved: dict[str, tuple[Component | None, list[Diagnostic]]] = {}

    def resolve(self, root: Mapping[str, Any]) -> ResolvedConfig:
        resolver = BlockResolver(self.variables)
        config = Component("", "root.config", (), Settings)
        resolver.fill(config, root.get("config", {}), {})
        settings = Settings(**config.arguments)
        if "save_dir" not in config.arguments:
            usual = save_dir_of({"_name": root.get("_name")})
            settings = dataclasses.replace(settings, save_dir=usual)
        task = root.get("task", {})
        _refuse_strays(resolver, (), root, ["task"])
        _refuse_strays(resolver, ("task",), task, PARTS)
        resolver.refuse_unless_variables(("task", "config"), task.get("config", {}))
        resolved = ResolvedConfig(settings, config, {}, resolver.faults, self.replaced)

        blocks = {"manager": {"_name": "lightning"}} | {p: task[p] for p in PARTS if p in task}
        has_data = settings.data_path is not None or "data" in self.replaced
        for part, block in blocks.items():
            self._add(resolved, part, block)
        trains = "imodel" in blocks or "imodel" in self.replaced
        imodel = resolved.parts.get("imodel")
        has_loaders = imodel and overrides(imodel.target, "train_dataloader")
        if trains and has_data and "datamodule" not in blocks and not has_loaders:
            self._add(resolved, "datamodule", {"_name": "basic"})
        self._require_parts(resolved, blocks, has_data)
        _inform_datamodule(resolved)
        return resolved

    def _add(self, resolved: ResolvedConfig, part: str, block: Mapping[str, Any]) -> None:
        goal = {"monitor": resolved.settings.monitor, "mode": resolved.settings.mode}
        key = json.dumps([part, block, goal], default=repr)
        key += str(resolved.settings.seed) * ("{seed}" in key)
        if key not in self._resolved:
            resolver = BlockResolver(self.variables, goal, resolved.settings.seed)
            self._resolved[key] = resolver.resolve(("task", part), block), resolver.faults
        component, faults = self._resolved[key]
        if component:
            resolved.parts[part] = component
        if component or part not in self.replaced:
            resolved.faults.extend(faults)
        else:
            resolved.foreign[part], resolved.foreign_faults[part] = block, faults

    def components(self) -> Iterator[Component]:
        """Every component that it has met."""
        for component, _ in self._resolved.values():
            yield from component.walk() if component else ()

    def _require_parts(
        self, resolved: ResolvedConfig, blocks: Collection[str], has_data: bool
    ) -> None:
        datamodule = resolved.parts.get("datamodule")
        needs_imodel = resolved.hooks("manager").needs_imodel
        if needs_imodel and "imodel" not in blocks and not {"imodel", "manager"} & {*self.replaced}:
            hint = 'Add one to root.task, such as imodel: {_name: "classifier", model: {...}}.'
            resolved.faults.append(
                Diagnostic.at(("task",), "this run has no imodel to train.", hint)
            )
        needs_data = datamodule and "data" in datamodule.supplied and not has_data
        if datamodule and needs_data and "datamodule" not in self.replaced:
            is_optional = schema_of(datamodule.target).parameters["data"].default is None
            resolved.lacks_data = not is_optional or datamodule.hooks.read_settings is not None
            # A data_path that is misspelt, or of a wrong type, is among the faults already.
            faulty = [p.path[1] for p in resolved.faults if p.path[:-1] == ("config",)]
            is_reported = any(did_you_mean(key, ["data_path"]) for key in faulty)
            if resolved.lacks_data and not is_reported:
                message = f'datamodule "{datamodule.name}" needs data_path in root.config.'
                resolved.faults.append(Diagnostic.at(("config",), message))


def _inform_datamodule(resolved: ResolvedConfig) -> None:
    """Tell the datamodule what the imodel already says, so that a user says nothing twice."""
    datamodule, imodel = resolved.parts.get("datamodule"), resolved.parts.get("imodel")
    if not datamodule or not imodel:
        return
    told = {}
    # Whole numbers are classes to a classifier, and amounts to a regressor.
    if datamodule.value("target") == "auto" and imodel.hooks.target:
        told["target"] = imodel.hooks.target
    for parameter, (name, theirs) in datamodule.hooks.borrows.items():
        lenders = [c for c in imodel.walk() if (c.kind, c.name) == ("model", name)]
        if lenders and datamodule.arguments.get(parameter) is None:
            told[parameter] = lenders[0].value(theirs)
    defaults = {key: value for key, value in datamodule.defaults.items() if key not in told}
    resolved.parts["datamodule"] = dataclasses.replace(
        datamodule, arguments=datamodule.arguments | told, defaults=defaults
    )


def _refuse_strays(
    resolver: BlockResolver, path: Steps, block: Mapping[str, Any], allowed: Sequence[str]
) -> None:
    resolver.refuse_tagged_configs(path, block)
    for key in block:
        if key != "_name" and kind_of(key) != "config" and key not in allowed:
            home = "root.task" if key in PARTS else "the component that takes it"
            hint = did_you_mean(key, allowed) or f"Move it into {home}."
            message = f'nothing uses a "{key}" block in {".".join(("root", *path))}.'
            resolver.faults.append(Diagnostic.at((*path, key), message, hint))
