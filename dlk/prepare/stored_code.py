"""Importing the code that a run was trained with, in place of today's."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dlk.config import Plugin
from dlk.errors import ConfigError, Diagnostic, Place, some
from dlk.prepare.moved import PathRebaser
from dlk.registry import catalog
from dlk.registry.plugins import load_plugins, make_importable
from dlk.runs.folder import RunFolder
from dlk.usercode.modules import SourceFile, module_name, script_file
from dlk.usercode.snapshot import Snapshot


@contextlib.contextmanager
def stored_code(folder: RunFolder) -> Iterator[None]:
    """Look up the run's components inside this. Its modules stay imported afterwards."""
    config, record, home = folder.read_config() or {}, folder.read_record(), PathRebaser(folder)
    place, kept = Place(str(folder.config_file)), folder.code(record).copies() if record else {}
    targets = [home.plugin_at(target) for target in config.get("_plugins", [])]
    present = [(key, copy.file) for key, copy in kept.items() if copy.file.is_file()]
    snapshot = Snapshot(
        [SourceFile(k, str(f.absolute()), f.read_bytes()) for k, f in present], targets
    )
    with snapshot.serving():
        make_importable(Path())
        make_importable(Path(home.folder_at(config.get("_run", {}).get("source_dir", "."))))
        load_plugins(Plugin(target, place) for target in targets)
        yield
        plugins = {source.key for source in map(snapshot.plugin, targets) if source}
        for key in (key for key in kept if key not in plugins and not key.startswith("__main__")):
            catalog.before_users_code()
            with contextlib.suppress(Exception):  # it fails again if it is needed
                importlib.import_module(module_name(key))
        for key, copy in kept.items():
            used = snapshot.find(key)
            if used and used.digest != copy.digest:
                message = f"the run's copy of {key} is gone or edited, so this is not its own code."
                print(
                    Diagnostic(message, Place(str(folder.sources_dir))).as_warning(),
                    file=sys.stderr,
                )


def stored_snapshot(config: Path | Mapping[str, Any]) -> Snapshot:
    """For `--stored-code`: a snapshot of all the code of the run whose config.json this is."""
    folder = None if isinstance(config, Mapping) else RunFolder(config.parent)
    if not folder or not (record := folder.read_record()):
        raise ConfigError("--stored-code needs a run's folder in place of the study's file.")
    copies = folder.code(record, accepted=True).copies()
    kept = [
        SourceFile(k, str(c.file.absolute()), c.text)
        for k, c in copies.items()
        if c.text is not None
    ]
    if lost := sorted(copies.keys() - {source.key for source in kept}):
        raise ConfigError(f"{folder.path}: its copy of {some(lost)} is gone or edited.")
    for source in (each for each in kept if not each.key.endswith(".py")):
        if (
            not (file := Path(script_file(source.key))).is_file()
            or file.read_bytes() != source.text
        ):
            raise ConfigError(f"{source.key} has changed, and only Python runs from stored code.")
    plugins = (folder.read_config() or {}).get("_plugins", [])
    return Snapshot(kept, [*map(PathRebaser(folder).plugin_at, plugins)])


def snapshot_for_edits(config: Path | Mapping[str, Any], edits: Sequence[str]) -> Snapshot:
    """Its own code for a run that is varied within its save_dir, as it is ranked with that run.

    Otherwise, or where that code is not whole, it is today's, and the run may be found stale.
    """
    paths = {edit.partition("=")[0].strip() for edit in edits if not edit.startswith("_launcher")}
    if paths and not any(path.endswith("save_dir") for path in paths):
        with contextlib.suppress(ConfigError):
            return stored_snapshot(config)
    return Snapshot()
