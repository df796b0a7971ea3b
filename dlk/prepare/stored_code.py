"""Importing the code that a run was trained with, in place of today's."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path

from dlk.config import Plugin
from dlk.errors import Diagnostic, Place
from dlk.prepare.moved import PathRebaser
from dlk.registry import catalog
from dlk.registry.plugins import load_plugins, make_importable
from dlk.runs.folder import RunFolder
from dlk.usercode.modules import SourceFile, module_name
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
