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
from dlk.errors import did_you_mean
from dlk.registry.component import Component, Problem, Steps
from dlk.registry.hooks import Hooks, defines
from dlk.registry.resolver import Resolver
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
class Blueprint:
    settings: Settings
    config: Component
    """The settings as a component, which knows what was written and what is a default."""
    parts: dict[str, Component]
    problems: list[Problem]
    replaced: Collection[str]
    foreign: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Blocks that name nothing known, for parts that a subclass of Train builds itself."""
    foreign_problems: dict[str, list[Problem]] = dataclasses.field(default_factory=dict)
    """What is wrong with those, should the subclass hand them to dlk after all."""
    lacks_data: bool = False
    """The datamodule needs a `data_path`, and one of the problems says that there is none."""

    @property
    def save_dir(self) -> Path:
        return Path(self.settings.save_dir).expanduser()

    def hooks(self, part: str) -> Hooks:
        return self.parts[part].hooks if part in self.parts else Hooks()

    def components(self) -> Iterator[Component]:
        for part in self.parts.values():
            yield from part.walk()


class Blueprints:
    """Makes blueprints. The runs of a sweep share most blocks, and each is resolved once."""

    def __init__(self, variables: Collection[str], replaced: Collection[str] = ()) -> None:
        self.variables = variables
        self.replaced = replaced
        """The parts, and "data", that a subclass of Train builds in its own way."""
        self._resolved: dict[str, tuple[Component | None, list[Problem]]] = {}

    def of(self, root: Mapping[str, Any]) -> Blueprint:
        resolver = Resolver(self.variables)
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
        blueprint = Blueprint(settings, config, {}, resolver.problems, self.replaced)

        blocks = {"manager": {"_name": "lightning"}} | {p: task[p] for p in PARTS if p in task}
        has_data = settings.data_path is not None or "data" in self.replaced
        for part, block in blocks.items():
            self._add(blueprint, part, block)
        trains = "imodel" in blocks or "imodel" in self.replaced
        imodel = blueprint.parts.get("imodel")
        has_loaders = imodel and defines(imodel.target, "train_dataloader")
        if trains and has_data and "datamodule" not in blocks and not has_loaders:
            self._add(blueprint, "datamodule", {"_name": "basic"})
        self._require_parts(blueprint, blocks, has_data)
        _inform_datamodule(blueprint)
        return blueprint

    def _add(self, blueprint: Blueprint, part: str, block: Mapping[str, Any]) -> None:
        goal = {"monitor": blueprint.settings.monitor, "mode": blueprint.settings.mode}
        key = json.dumps([part, block, goal], default=repr)
        if key not in self._resolved:
            resolver = Resolver(self.variables, goal)
            self._resolved[key] = resolver.resolve(("task", part), block), resolver.problems
        component, problems = self._resolved[key]
        if component:
            blueprint.parts[part] = component
        if component or part not in self.replaced:
            blueprint.problems.extend(problems)
        else:
            blueprint.foreign[part], blueprint.foreign_problems[part] = block, problems

    def resolved(self) -> Iterator[Component]:
        """Every component that it has met."""
        for component, _ in self._resolved.values():
            yield from component.walk() if component else ()

    def _require_parts(self, blueprint: Blueprint, blocks: Collection[str], has_data: bool) -> None:
        datamodule = blueprint.parts.get("datamodule")
        needs_imodel = blueprint.hooks("manager").needs_imodel
        if needs_imodel and "imodel" not in blocks and not {"imodel", "manager"} & {*self.replaced}:
            hint = 'Add one to root.task, such as imodel: {_name: "classifier", model: {...}}.'
            blueprint.problems.append(Problem(("task",), "this run has no imodel to train.", hint))
        needs_data = datamodule and "data" in datamodule.supplied and not has_data
        if datamodule and needs_data and "datamodule" not in self.replaced:
            is_optional = schema_of(datamodule.target).parameters["data"].default is None
            blueprint.lacks_data = not is_optional or datamodule.hooks.read_settings is not None
            # A data_path that is misspelt, or of a wrong type, is among the problems already.
            faulty = [p.path[1] for p in blueprint.problems if p.path[:-1] == ("config",)]
            is_reported = any(did_you_mean(key, ["data_path"]) for key in faulty)
            if blueprint.lacks_data and not is_reported:
                message = f'datamodule "{datamodule.name}" needs data_path in root.config.'
                blueprint.problems.append(Problem(("config",), message))


def _inform_datamodule(blueprint: Blueprint) -> None:
    """Tell it what the imodel already says, so that a user says nothing twice."""
    datamodule, imodel = blueprint.parts.get("datamodule"), blueprint.parts.get("imodel")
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
    blueprint.parts["datamodule"] = dataclasses.replace(
        datamodule, arguments=datamodule.arguments | told, defaults=defaults
    )


def _refuse_strays(
    resolver: Resolver, path: Steps, block: Mapping[str, Any], allowed: Sequence[str]
) -> None:
    resolver.refuse_tagged_configs(path, block)
    for key in block:
        if key != "_name" and kind_of(key) != "config" and key not in allowed:
            home = "root.task" if key in PARTS else "the component that takes it"
            hint = did_you_mean(key, allowed) or f"Move it into {home}."
            message = f'nothing uses a "{key}" block in {".".join(("root", *path))}.'
            resolver.problems.append(Problem((*path, key), message, hint))
