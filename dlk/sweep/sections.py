"""`_launcher`, `_sampler` and `_pruner` are components too, checked by their constructors."""

from __future__ import annotations

from typing import Any

from dlk.config import Section
from dlk.errors import ConfigError, Fault
from dlk.registry.component import Resolver


def build_section(
    kind: str, section: Section | None, default: str | None, faults: list[Fault]
) -> Any:
    """The section's object, or None with `faults` extended."""
    if section is None and default is None:
        return None
    block = {"_name": section.name, "config": section.config} if section else {"_name": default}
    resolver = Resolver(variables=())
    component = resolver.resolve((kind,), block)
    for path, message, hint in resolver.problems:
        faults.append(Fault(message, section.place(path[-1]) if section else None, hint))
    if component is None or resolver.problems:
        return None
    try:
        return component.build({})
    except ValueError as error:
        found = error.faults if isinstance(error, ConfigError) else [Fault(f"_{kind}: {error}")]
        faults += [
            f._replace(place=f.place or (section.place() if section else None)) for f in found
        ]
        return None
