"""A config block, checked against its class and ready to build."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pydantic

from dlk.config import kind_of
from dlk.errors import ConfigError, did_you_mean
from dlk.registry import catalog
from dlk.registry.hooks import Hooks, hooks_of
from dlk.registry.schema import REQUIRED, Parameter, Schema, schema_of

Steps = tuple[str, ...]
Supplies = Mapping[str, Callable[[], Any]]
"""What a run offers its components, each computed only when a constructor asks for it."""

FACTORY_KINDS = ("optimizer", "scheduler")
"""These are built later, by their owner, which passes the first argument."""

_SUPPLIED_BY_NAME = {
    "datamodule": ("data",),
    "scheduler": ("total_steps", "steps_per_iteration"),
    "callback": ("dirpath",),
    "logger": ("name", "run_name"),
}


class Problem(NamedTuple):
    """A fault, at a path under `root`; the plan knows that path's file and line."""

    path: Steps
    message: str
    hint: str = ""


@dataclass(eq=False)
class Component:
    kind: str
    name: str
    path: Steps
    target: catalog.Target
    arguments: dict[str, Any] = field(default_factory=dict)
    """The block's own values, with their parameters' types."""
    written: Mapping[str, Any] = field(default_factory=dict)
    """The same as the config spells them."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """The defaults that apply."""
    supplied: dict[str, str] = field(default_factory=dict)
    """Parameters that the run fills, each with its key in `Supplies`."""
    children: dict[str, Component | list[Component]] = field(default_factory=dict)

    @property
    def hooks(self) -> Hooks:
        return hooks_of(self.target)

    def value(self, parameter: str) -> Any:
        return self.arguments.get(parameter, self.defaults.get(parameter))

    def walk(self) -> Iterator[Component]:
        yield self
        for child in self.children.values():
            for each in child if isinstance(child, list) else [child]:
                yield from each.walk()

    def build(self, supplies: Supplies, *first: Any, **keywords: Any) -> Any:
        arguments = copy.deepcopy(self.arguments) | keywords
        for parameter, key in self.supplied.items():
            if parameter not in arguments and key in supplies:
                arguments[parameter] = supplies[key]()
        for parameter, child in self.children.items():
            if isinstance(child, list):
                arguments[parameter] = [each.build_or_defer(supplies) for each in child]
            else:
                arguments[parameter] = child.build_or_defer(supplies)
        return self.target(*first, **arguments)

    def build_or_defer(self, supplies: Supplies) -> Any:
        return Factory(self, supplies) if self.kind in FACTORY_KINDS else self.build(supplies)


class Factory:
    """Call it with the parameters to get the optimizer, or with that to get the scheduler."""

    def __init__(self, component: Component, supplies: Supplies) -> None:
        self.component = component
        self.supplies = supplies

    def __call__(self, *first: Any, **keywords: Any) -> Any:
        return self.component.build(self.supplies, *first, **keywords)

    def __deepcopy__(self, memo: Any) -> Factory:
        return self

    def __repr__(self) -> str:
        return f"{self.component.name}({self.component.arguments})"


def block_kind(parameter: str) -> str | None:
    """The kind of block that a parameter is named after, as `callbacks` is after `callback`."""
    kinds = (kind for kind in catalog.kinds() if kind not in ("launcher", "pruner", "sampler"))
    return next((kind for kind in kinds if parameter in (kind, f"{kind}s")), None)


def open_parameters(kind: str, schema: Schema) -> dict[str, Parameter]:
    """The parameters that a config can set."""
    listed = list(schema.parameters.values())[kind in FACTORY_KINDS :]
    return {p.name: p for p in listed if not _supplied_by_type(kind, p)}


def supply_for(kind: str, parameter: Parameter) -> str | None:
    """The key in `Supplies` that fills this parameter when the config does not."""
    if kind == "logger" and parameter.name == "save_dir" and parameter.default is REQUIRED:
        return "dirpath"
    if parameter.name == "data" and parameter.default not in (REQUIRED, None):
        return None
    by_name = parameter.name in _SUPPLIED_BY_NAME.get(kind, ())
    return _supplied_by_type(kind, parameter) or (parameter.name if by_name else None)


def _supplied_by_type(kind: str, parameter: Parameter) -> str | None:
    if parameter.names_class("Facts"):
        return "fitted" if kind == "datamodule" else "facts"
    return "context" if parameter.names_class("RunContext") else None


class Resolver:
    """Turns blocks into components, and gathers their problems instead of stopping at one."""

    def __init__(self, variables: Collection[str], goal: Mapping[str, Any] | None = None) -> None:
        self.variables = variables
        self.goal = goal or {}
        """The study's `monitor` and `mode`, which callbacks and schedulers follow by default."""
        self.problems: list[Problem] = []

    def resolve(self, path: Steps, block: Mapping[str, Any]) -> Component | None:
        kind, name = kind_of(path[-1]), block.get("_name")
        children = {
            key: self.resolve((*path, key), child)
            for key, child in block.items()
            if key != "_name" and kind_of(key) != "config"
        }
        if not isinstance(name, str):
            known = ", ".join(catalog.names(kind))
            hint = f"There are: {known}." if known else ""
            self.problems.append(Problem(path, f'the block "{path[-1]}" needs a _name.', hint))
            return None
        try:
            component = Component(kind, name, path, catalog.lookup(kind, name))
        except ConfigError as error:
            self.problems += [Problem((*path, "_name"), f.message, f.hint) for f in error.faults]
            return None
        self.refuse_tagged_configs(path, block)
        self.fill(component, block.get("config", {}), children)
        return component

    def refuse_tagged_configs(self, path: Steps, block: Mapping[str, Any]) -> None:
        """A `config@tag` block reaches no constructor, so it can only hold variables."""
        for key, values in block.items():
            if key.startswith("config@"):
                self.refuse_unless_variables((*path, key), values)

    def refuse_unless_variables(self, path: Steps, values: Mapping[str, Any]) -> None:
        for key in values:
            if not self.is_variable((*path, key)):
                message = f'nothing reads "{".".join((*path, key))}".'
                self.problems.append(Problem((*path, key), message, "Link it, or remove it."))

    def is_variable(self, path: Steps) -> bool:
        dotted = ".".join(path)
        return any(f"{v}.".startswith(f"{dotted}.") for v in self.variables)

    def fill(
        self,
        component: Component,
        values: Mapping[str, Any],
        children: Mapping[str, Component | None],
    ) -> None:
        """Give each parameter a value, a child, a supply or its default."""
        schema = schema_of(component.target)
        parameters = open_parameters(component.kind, schema)
        filled = {self._adopt(component, schema, key, child) for key, child in children.items()}
        follows = component.kind in ("callback", "scheduler") and "monitor" in parameters
        if follows and values.get("monitor") in (None, self.goal.get("monitor")):
            values = {k: v for k, v in self.goal.items() if k in parameters} | {
                k: v for k, v in values.items() if k != "monitor"
            }
        component.written = values
        for key, value in values.items():
            path = (*component.path, "config", key)
            if key in filled:
                self._add(path, component, f'gets "{key}" both as a value and as a block.')
            elif key in parameters or (schema.takes_any and key not in schema.parameters):
                self._convert(component, parameters.get(key) or Parameter(key), value)
            elif not self.is_variable(path):
                self._unknown(path, component, parameters)
        for parameter in list(schema.parameters.values())[component.kind in FACTORY_KINDS :]:
            if parameter.name in filled or (
                parameter.name in values and parameter.name in parameters
            ):
                continue
            if supply := supply_for(component.kind, parameter):
                component.supplied[parameter.name] = supply
            elif parameter.default is not REQUIRED:
                if not block_kind(parameter.name) or parameter.default:
                    component.defaults[parameter.name] = parameter.default
            elif schema.takes_any or not did_you_mean(parameter.name, values.keys() - parameters):
                what = "block" if block_kind(parameter.name) else "parameter"
                self._add(component.path, component, f'needs the {what} "{parameter.name}".')

    def _adopt(self, owner: Component, schema: Schema, key: str, child: Component | None) -> str:
        """Hand a child block to the parameter that is named after it, and return that name."""
        kind, _, tag = key.partition("@")
        options = [f"{kind}_{tag}", f"{tag}_{kind}", tag] if tag else [kind]
        options += [f"{kind}s", f"{kind}es", kind]
        named = [schema.parameters[o] for o in options if o in schema.parameters]
        name = min(named, key=lambda parameter: parameter.forwarded).name if named else ""
        if not name and schema.takes_any and not tag:
            name = kind
        is_list = name in (f"{kind}s", f"{kind}es")
        if not name or (name in owner.children and not is_list):
            slots = [slot for p in schema.parameters if (slot := block_kind(p))]
            hint = f"Its blocks are: {', '.join(slots)}." if slots else "It takes no blocks."
            self._add((*owner.path, key), owner, f'has no place for the block "{key}".', hint)
            return ""
        if child is not None:
            earlier = owner.children.get(name, [])
            owner.children[name] = (
                [*earlier, child] if isinstance(earlier, list) and is_list else child
            )
        return name

    def _convert(self, component: Component, parameter: Parameter, value: Any) -> None:
        try:
            component.arguments[parameter.name] = parameter.convert(value)
        except pydantic.ValidationError as error:
            details = error.errors()
            inside = [step for step in details[0]["loc"] if len(details) == 1]
            reason = " or ".join(dict.fromkeys(d["msg"] for d in details))
            reason = reason.replace(" or Input should be", " or").replace(
                "Input should", "it should"
            )
            where = "".join(f".{step}" for step in inside)
            shown = json.dumps(value, ensure_ascii=False)[:200]
            message = f'cannot take {shown} for "{parameter.name}".'
            path = (*component.path, "config", parameter.name)
            self._add(path, component, message, f"{parameter.name}{where}: {reason}.")

    def _unknown(self, path: Steps, component: Component, parameters: Mapping[str, Any]) -> None:
        own = [name for name, p in parameters.items() if not p.forwarded]
        hint = f"{did_you_mean(path[-1], parameters)}It takes: {', '.join(own) or 'nothing'}."
        if catalog.is_builtin(component.kind, component.name):
            hint += f" See `dlk list {component.kind} {component.name}`."
        self._add(path, component, f'has no parameter "{path[-1]}".', hint)

    def _add(self, path: Steps, component: Component, message: str, hint: str = "") -> None:
        subject = f'{component.kind} "{component.name}"' if component.kind else component.name
        self.problems.append(Problem(path, f"{subject} {message}", hint))
