"""A config block, checked against its class and ready to build."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pydantic

from dlk.config import deferred_text
from dlk.credentials import fill_secrets
from dlk.errors import ConfigError, Diagnostic
from dlk.registry import catalog, placeholders
from dlk.registry.factory import Factory
from dlk.registry.hooks import Hooks, hooks_of
from dlk.registry.schema import REQUIRED, Parameter, Schema, schema_of

Steps = tuple[str, ...]
Supplies = Mapping[str, Callable[[], Any]]
"""What a run offers its components, each computed only when a constructor asks for it."""

FACTORY_KINDS = ("optimizer", "scheduler")
"""These are built later, by their owner, which passes the first argument."""

LATE_SUPPLIES = ("total_steps", "steps_per_iteration")
"""The run knows these only once training starts."""

_SUPPLIED_BY_NAME = {
    "datamodule": ("data",),
    "scheduler": LATE_SUPPLIES,
    "callback": ("dirpath",),
    "logger": ("name", "run_name"),
}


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
    templates: dict[str, tuple[Parameter, Any]] = field(default_factory=dict)
    """The values that only the run can complete, as `placeholders` lists them."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """The defaults that apply."""
    supplied: dict[str, str] = field(default_factory=dict)
    """Parameters that the run fills, each with its key in `Supplies`."""
    children: dict[str, Component | list[Component]] = field(default_factory=dict)
    loggers: list[Component] = field(default_factory=list)
    """Of a manager that takes none. The run feeds them its history."""
    partial: bool = False
    """Its owner gets a factory for it."""

    @property
    def hooks(self) -> Hooks:
        return hooks_of(self.target)

    @property
    def module(self) -> str:
        """Where its class or function is defined. Some that are written in C do not say."""
        return getattr(self.target, "__module__", None) or ""

    def value(self, parameter: str) -> Any:
        return self.arguments.get(parameter, self.defaults.get(parameter))

    def walk(self) -> Iterator[Component]:
        yield self
        for child in (*self.children.values(), self.loggers):
            for each in child if isinstance(child, list) else [child]:
                yield from each.walk()

    @property
    def awaits_first(self) -> bool:
        """Whether its owner passes the first argument, as the parameters to an optimizer."""
        return self.partial and self.kind in FACTORY_KINDS

    def build(self, supplies: Supplies, *first: Any, **keywords: Any) -> Any:
        return self.factory(supplies)(*first, **keywords)

    def factory(self, supplies: Supplies) -> functools.partial[Any]:
        """The target with its arguments. The children are built now, and once."""
        arguments = copy.deepcopy(self.arguments)
        for name, (declared, value) in self.templates.items():
            arguments[name] = self._completed(declared, value, supplies)
        late = {}
        for parameter, key in self.supplied.items():
            if parameter in arguments:
                continue
            if key in LATE_SUPPLIES:
                late[parameter] = key
            elif key in supplies:
                arguments[parameter] = supplies[key]()
        for parameter, child in self.children.items():
            if isinstance(child, list):
                arguments[parameter] = [each.build_or_defer(supplies) for each in child]
            else:
                arguments[parameter] = child.build_or_defer(supplies)
        schema, positional = schema_of(self.target), []
        if schema.rest in self.children:
            signature = inspect.signature(self.target).parameters.values()
            for each in itertools.takewhile(lambda p: p.name != schema.rest, signature):
                positional.append(arguments.pop(each.name, each.default))
            positional += arguments.pop(schema.rest)
        partial = functools.partial(self.target, *positional, **arguments)
        return Factory.over(partial, late, supplies) if late else partial

    def _completed(self, parameter: Parameter, value: Any, supplies: Supplies) -> Any:
        def fill(text: str) -> Any:
            if formula := deferred_text(text):
                return supplies["linked"]()[formula]
            if "{output}" in text and not self.hooks.passes_text_on:
                text = text.replace("{output}", str(supplies["output"]()))
            return fill_secrets(text)

        filled = placeholders.replaced(value, fill)
        try:
            return parameter.convert(filled, reads_literals=False)
        except pydantic.ValidationError as error:
            reason = f"{parameter.name}: {error.errors()[0]['msg']}."
            message = f'{self.kind} "{self.name}" cannot take the value of {json.dumps(value)}.'
            path = (*self.path, "config", parameter.name)
            raise ConfigError(Diagnostic.at(path, message, reason)) from None

    def build_or_defer(self, supplies: Supplies) -> Any:
        return self.factory(supplies) if self.partial else self.build(supplies)


def block_kind(parameter: str) -> str | None:
    """The kind of block that a parameter is named after, as `callbacks` is after `callback`."""
    return next((kind for kind in catalog.block_kinds() if parameter in (kind, f"{kind}s")), None)


def open_parameters(kind: str, schema: Schema, partial: bool = True) -> dict[str, Parameter]:
    """The parameters that a config can set."""
    listed = list(schema.parameters.values())[partial and kind in FACTORY_KINDS :]
    return {p.name: p for p in listed if not _supplied_by_type(kind, p)}


def supply_for(kind: str, parameter: Parameter) -> str | None:
    """The key in `Supplies` that fills this parameter when the config does not."""
    if kind == "logger" and parameter.name == "save_dir" and parameter.default is REQUIRED:
        return "dirpath"
    if parameter.name == "data" and parameter.default not in (REQUIRED, None):
        return None
    by_name = parameter.name in _SUPPLIED_BY_NAME.get(kind, ())
    return _supplied_by_type(kind, parameter) or (parameter.name if by_name else None)


@functools.lru_cache(maxsize=4096)
def _supplied_by_type(kind: str, parameter: Parameter) -> str | None:
    if parameter.names_class("Facts"):
        return "fitted" if kind == "datamodule" else "facts"
    return "context" if parameter.names_class("RunContext") else None
