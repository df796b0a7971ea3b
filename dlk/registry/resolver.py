"""From blocks to components: each key and value, checked against its constructor."""

from __future__ import annotations

import json
import pkgutil
from collections.abc import Collection, Mapping
from typing import Any

import pydantic

from dlk.config import MODULE_KINDS, kind_at, kind_of
from dlk.credentials import hide
from dlk.errors import ConfigError, Diagnostic, did_you_mean
from dlk.registry import catalog, placeholders
from dlk.registry.component import (
    FACTORY_KINDS,
    LATE_SUPPLIES,
    Component,
    Steps,
    block_kind,
    open_parameters,
    supply_for,
)
from dlk.registry.schema import REQUIRED, Parameter, Schema, schema_of

Child = Component | list[Component] | None
"""What a key beside `config` holds; None is a null block."""

_LOGGERS = ("logger", "loggers")
_BROKEN = Component("", "", (), object)
"""Stands for a block whose faults are already noted, so that its owner does not miss it too."""

_AS_A_BLOCK = {
    "is_instance_of": '{_name: "a.class_or_function", config: {...}}',
    "is_subclass_of": '{_name: "a.Class", _partial: true}',
    "callable_type": '{_name: "a.function", _partial: true}',
}
"""By pydantic's name for what a plain value failed to be."""


class BlockResolver:
    """Turns blocks into components, and gathers their faults instead of stopping at one."""

    def __init__(
        self,
        variables: Collection[str],
        goal: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> None:
        """Without a `seed`, as for root.config, placeholders stay as they are."""
        self.variables, self.seed = variables, seed
        self.goal = goal or {}
        """The study's `monitor` and `mode`, which callbacks and schedulers follow by default."""
        self.faults: list[Diagnostic] = []

    def resolve(self, path: Steps, block: Mapping[str, Any]) -> Component | None:
        kind, name = kind_at(path), block.get("_name")
        children = {
            key: self._child((*path, key), child)
            for key, child in block.items()
            if key not in ("_name", "_partial") and kind_of(key) != "config"
        }
        if not isinstance(name, str):
            known = ", ".join(catalog.names(kind))
            hint = f"There are: {known}." if known else "Plain data goes inside config: {...}."
            if children and kind not in catalog.kinds() and "config" not in block:
                hint = f'For a dict of these blocks, add _name: "builtins.dict". {hint}'
            self.faults.append(
                Diagnostic.at(path, f'the block "{_key(path)}" needs a _name.', hint)
            )
            return None
        try:
            kind, target = catalog.lookup_any(kind, name)
        except ConfigError as error:
            self.faults += [
                Diagnostic.at((*path, "_name"), f.message, f.hint) for f in error.faults
            ]
            return None
        component = Component(kind, name, path, target)
        self._set_partial(component, block.get("_partial", kind in FACTORY_KINDS))
        self.refuse_tagged_configs(path, block)
        self.fill(component, block.get("config", {}), children, bool(block.get("_partial")))
        return component

    def _child(self, path: Steps, written: Any) -> Child:
        if written is None:
            return None
        if isinstance(written, Mapping):
            return self.resolve(path, written) or _BROKEN
        items = written if isinstance(written, list) else [written]
        if not all(item is None or isinstance(item, Mapping) for item in items):  # set by a link
            message = f'"{path[-1]}" must be a block or a list of blocks, not {_shown(written)}.'
            self.faults.append(Diagnostic.at(path, message))
            return _BROKEN
        numbered = [((*path, str(i)), item) for i, item in enumerate(items) if item is not None]
        return [each for pair in numbered if (each := self.resolve(*pair))]

    def _set_partial(self, component: Component, partial: Any) -> None:
        path = (*component.path, "_partial")
        if not isinstance(partial, bool):
            self._add(path, component, f"has _partial {_shown(partial)}, not true or false.")
        elif partial and component.path[:-1] == ("task",):
            self._add(path, component, "is built by dlk, so it cannot be _partial.")
        component.partial = bool(partial)

    def refuse_tagged_configs(self, path: Steps, block: Mapping[str, Any]) -> None:
        """A `config@tag` block reaches no constructor, so it can only hold variables."""
        for key, values in block.items():
            if key.startswith("config@"):
                self.refuse_unless_variables((*path, key), values)

    def refuse_unless_variables(self, path: Steps, values: Mapping[str, Any]) -> None:
        for key in values:
            if not self.is_variable((*path, key)):
                message = f'nothing reads "{".".join((*path, key))}".'
                self.faults.append(Diagnostic.at((*path, key), message, "Link it, or remove it."))

    def is_variable(self, path: Steps) -> bool:
        dotted = ".".join(path)
        return any(f"{v}.".startswith(f"{dotted}.") for v in self.variables)

    def fill(
        self,
        component: Component,
        values: Mapping[str, Any],
        children: Mapping[str, Child],
        leaves_gaps: bool = False,
    ) -> None:
        """Give each parameter a value, a child, a supply or its default.

        A block that says `_partial` leaves gaps, for whoever calls the factory to fill.
        """
        schema = schema_of(component.target)
        parameters = open_parameters(component.kind, schema, component.partial)
        filled, nulls = set(), set()
        for key, child in children.items():
            if component.kind == "manager" and kind_of(key) in _LOGGERS and not _slot(schema, key):
                component.loggers += [each for each in _listed(child) if each is not _BROKEN]
            elif child is not None:
                filled.add(self._adopt(component, schema, key, child))
            elif name := _slot(schema, key):
                nulls.add(name)
            elif kind_of(key) not in MODULE_KINDS:  # so it may be a slip for a real parameter
                self._no_place(component, schema, key)
        follows = component.kind in ("callback", "scheduler") and "monitor" in parameters
        if follows and values.get("monitor") in (None, self.goal.get("monitor")):
            values = {k: v for k, v in self.goal.items() if k in parameters} | {
                k: v for k, v in values.items() if k != "monitor"
            }
        component.written = values
        for key, value in values.items():
            path = (*component.path, "config", key)
            if key in filled:
                if value is not None:
                    self._add(path, component, f'gets "{key}" both as a value and as a block.')
            elif key in parameters or (schema.takes_any and key not in schema.parameters):
                self._convert(component, parameters.get(key) or Parameter(key), value)
            elif not self.is_variable(path):
                self._unknown(path, component, parameters)
        for parameter in list(schema.parameters.values())[component.awaits_first :]:
            name = parameter.name
            if name in filled or (name in values and name in parameters):
                continue
            supply = supply_for(component.kind, parameter)
            if supply and (component.partial or supply not in LATE_SUPPLIES):
                component.supplied[name] = supply
            elif parameter.default is not REQUIRED:
                if not block_kind(name) or parameter.default:
                    component.defaults[name] = parameter.default
            elif name in nulls and not catalog.is_builtin(component.kind, component.name):
                component.arguments[name] = None
            elif leaves_gaps:
                continue
            elif schema.takes_any or not did_you_mean(name, {*values, *children} - {*parameters}):
                self._missing(component, parameter)

    def _adopt(
        self, owner: Component, schema: Schema, key: str, child: Component | list[Component]
    ) -> str:
        """Hand a child block to the parameter that is named after it, and return that name."""
        name, kind = _slot(schema, key), kind_of(key)
        if isinstance(child, Component) and name in (f"{kind}s", f"{kind}es", schema.rest):
            child = [child] if child is not _BROKEN else []
        earlier = owner.children.get(name, [])
        if not name or (earlier and not (isinstance(earlier, list) and isinstance(child, list))):
            self._no_place(owner, schema, key)
            return ""
        if child is _BROKEN:
            return name
        for each in _listed(child):
            if twin := each.hooks.for_lightning:
                each.target = pkgutil.resolve_name(twin)
        self._check_fit(owner, schema.parameters.get(name) or Parameter(name), key, child)
        if isinstance(child, list) and isinstance(earlier, list):
            child = earlier + child
        if child:
            owner.children[name] = child
            owner.arguments.pop(name, None)
        elif name != schema.rest:
            owner.arguments[name] = []
        return name

    def _check_fit(
        self, owner: Component, parameter: Parameter, key: str, child: Component | list[Component]
    ) -> None:
        """Refuse a block that plainly does not fit its parameter. Annotations are often loose."""
        path, wanted = (*owner.path, key), f'takes {parameter.type_name} for "{parameter.name}"'
        is_list = isinstance(child, list)
        if parameter.name in (owner.hooks.read_settings or ()):
            self._add(path, owner, f'reads the data by "{key}", so that cannot be a block.')
        elif not parameter.takes_an_object and not _may_give_a_value(child):
            self._add(path, owner, f"{wanted}, not a block.", "A value goes inside config: {...}.")
        elif is_list and not parameter.takes_a_list and parameter.name == kind_of(key):
            self._add(path, owner, f"{wanted}, not a list of blocks.")
        for each in _listed(child):
            if not isinstance(each.target, type):
                continue
            if not is_list and parameter.takes_only_a_list and not hasattr(each.target, "__iter__"):
                self._add(path, owner, f"{wanted}, not one block.", f"Write {key}: [{{...}}].")
            if each.awaits_first and owner.module == "torch.optim.lr_scheduler":
                message = f'takes "{key}" already built on the optimizer, which a block cannot be.'
                self._add(path, owner, message, "Build them in a function, and name that instead.")
            elif each.partial != each.awaits_first and catalog.is_builtin(owner.kind, owner.name):
                message = f'takes "{key}" as an object, so it cannot be _partial.'
                self._add((*each.path, "_partial"), owner, message)

    def _no_place(self, owner: Component, schema: Schema, key: str) -> None:
        slots = [slot for p in schema.parameters if (slot := block_kind(p))]
        hint = f"Its blocks are: {', '.join(slots)}." if slots else "It takes no blocks."
        if not catalog.is_builtin(owner.kind, owner.name):
            slots = [*schema.parameters, *filter(None, [schema.rest])]
            hint = f"It takes: {', '.join(slots) or 'nothing'}."
        hint = did_you_mean(key, set(slots) - {key}) + hint
        self._add((*owner.path, key), owner, f'has no place for the block "{key}".', hint)

    def _missing(self, component: Component, parameter: Parameter) -> None:
        name, hint = parameter.name, ""
        if name == "scheduler":
            hint = "To give it None, write scheduler: null."
        elif len(component.path) > 2:
            is_ours = catalog.is_builtin(component.kind, component.name)
            hint = "" if is_ours else "If its owner passes that, add _partial: true to the block."
        what = "block" if block_kind(name) else "parameter"
        self._add(component.path, component, f'needs the {what} "{name}".', hint)

    def _convert(self, component: Component, parameter: Parameter, value: Any) -> None:
        passes_on = component.hooks.passes_text_on
        if self.seed is not None:
            value = value if passes_on else placeholders.with_seed(value, self.seed)
            has_output = "{output}" in repr(value) and not passes_on
            if has_output or placeholders.hides_its_type(value):
                component.templates[parameter.name] = parameter, value
            if placeholders.formulas_in(value) and component.path[:2] != ("task", "imodel"):
                message = "cannot wait for an attribute of the datamodule: only the imodel can."
                self._add((*component.path, "config", parameter.name), component, message)
        try:
            is_verbatim = passes_on and isinstance(value, dict | list)
            converted = parameter.convert(value, reads_literals=not is_verbatim)
            component.arguments[parameter.name] = converted
        except pydantic.ValidationError as error:
            if parameter.name in component.templates and placeholders.hides_its_type(value):
                component.arguments[parameter.name] = value
                return
            details = error.errors()
            inside = [step for step in details[0]["loc"] if len(details) == 1]
            reason = " or ".join(dict.fromkeys(d["msg"] for d in details))
            reason = reason.replace(" or Input should be", " or").replace(
                "Input should", "it should"
            )
            where = "".join(f".{step}" for step in inside)
            message = f'cannot take {_shown(value)} for "{parameter.name}".'
            hint = f"{parameter.name}{where}: {reason}."
            items = value if isinstance(value, list) else [value]
            if any(isinstance(item, dict) and "_name" in item for item in items):
                hint = "A block goes beside config, not inside it."
            elif how := _AS_A_BLOCK.get(details[0]["type"]):
                hint += f" Give it as a block beside config: {parameter.name}: {how}."
            self._add((*component.path, "config", parameter.name), component, message, hint)

    def _unknown(self, path: Steps, component: Component, parameters: Mapping[str, Any]) -> None:
        own = [name for name, p in parameters.items() if not p.forwarded]
        hint = f"{did_you_mean(path[-1], parameters)}It takes: {', '.join(own) or 'nothing'}."
        if catalog.is_builtin(component.kind, component.name):
            hint += f" See `dlk list {component.kind} {component.name}`."
        self._add(path, component, f'has no parameter "{path[-1]}".', hint)

    def _add(self, path: Steps, component: Component, message: str, hint: str = "") -> None:
        subject = f'{component.kind} "{component.name}"' if component.kind else component.name
        self.faults.append(Diagnostic.at(path, f"{subject} {message}", hint))


def _may_give_a_value(child: Component | list[Component]) -> bool:
    """Whether a block may be built into a number or a text: a function may return anything."""
    if isinstance(child, list) or child.partial:
        return False
    return not isinstance(child.target, type) or issubclass(child.target, int | float | str)


def _listed(child: Child) -> list[Component]:
    return child if isinstance(child, list) else [child] if child else []


def _slot(schema: Schema, key: str) -> str:
    """The parameter that a block's key is named after, if any."""
    kind, _, tag = key.partition("@")
    options = [f"{kind}_{tag}", f"{tag}_{kind}", tag] if tag else [kind]
    options += [f"{kind}s", f"{kind}es", kind]
    if named := [schema.parameters[o] for o in options if o in schema.parameters]:
        return min(named, key=lambda parameter: parameter.forwarded).name
    return kind if kind == schema.rest or (schema.takes_any and not tag) else ""


def _key(path: Steps) -> str:
    return ".".join(path[-2:]) if path[-1].isdecimal() else path[-1]


def _shown(value: Any) -> str:
    return json.dumps(hide(value), ensure_ascii=False)[:200]
