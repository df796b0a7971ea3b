"""`dlk list`: the components and presets, from their constructors and files."""

import inspect
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dlk.errors import ConfigError, Diagnostic, Place, did_you_mean


def list_components(
    kind: Annotated[str | None, Argument(metavar="[KIND]", help="Such as optimizer.")] = None,
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="A component, an import path or a preset.")
    ] = None,
    plugin: Annotated[
        list[str] | None, Option("--plugin", metavar="FILE", help="Include its components.")
    ] = None,
) -> None:
    """Show the components and presets, with their parameters, types and defaults."""
    from dlk.config import Plugin, list_presets
    from dlk.registry import catalog
    from dlk.registry.plugins import load_plugins, make_importable

    make_importable(Path())
    targets = [str(Path(p).absolute()) if p.endswith(".py") else p for p in plugin or []]
    load_plugins(Plugin(target, Place("command line")) for target in targets)
    presets = list_presets([Path("presets")] if Path("presets").is_dir() else [])
    kinds = list(dict.fromkeys([*catalog.kinds(), *presets]))
    if kind is None:
        for each in kinds:
            found = f"  (presets: {', '.join(sorted(presets[each]))})" if presets.get(each) else ""
            print(f"{each:<11} {', '.join(catalog.names(each))}{found}")
        print("\nFor parameters: dlk list KIND [NAME]")
        return
    if kind not in kinds:
        hint = f"{did_you_mean(kind, kinds)}There are: {', '.join(kinds)}."
        raise ConfigError(Diagnostic(f'there is no kind "{kind}".', hint=hint))
    files = {k: file for k, file in presets.get(kind, {}).items() if name in (None, k)}
    names = [name] if name and not files else [n for n in catalog.names(kind) if name in (None, n)]
    parts = [_describe(kind, each, in_full=name is not None) for each in names]
    for each, file in sorted(files.items()):
        parts.append(f'preset "{each}"\n{_indent(file.read_text(encoding="utf-8-sig"))}')
    print("\n\n".join(parts))


def _describe(kind: str, name: str, *, in_full: bool) -> str:
    from dlk.registry import catalog
    from dlk.registry.component import block_kind, open_parameters, supply_for
    from dlk.registry.schema import REQUIRED, schema_of
    from dlk.report.alignment import as_lines

    target = catalog.lookup(kind, name)
    about = inspect.cleandoc(target.__doc__ or "")
    rows = []
    for p in open_parameters(kind, schema_of(target)).values():
        if (p.forwarded and not in_full) or p.name == "data":
            continue
        block = block_kind(p.name)
        if supply_for(kind, p) and p.default is REQUIRED:
            default = "set by dlk"
        else:
            default = "required" if p.default is REQUIRED else _as_written(p.default)
        rows.append((block or p.name, default, "a block" if block else p.type_name))
    lines = as_lines([*dict.fromkeys(rows)])
    summary = about if in_full and target.__module__.startswith("dlk.") else about.split("\n")[0]
    return f'{kind} "{name}"\n' + _indent("\n".join([summary, *lines]))


def _as_written(default: Any) -> str:
    return json.dumps(default, default=str)


def _indent(text: str) -> str:
    return "\n".join(f"  {line}".rstrip() for line in text.strip().split("\n"))
