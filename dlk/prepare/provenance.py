"""What a run records of the code that made it."""

from __future__ import annotations

import importlib.metadata
import platform
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import dlk


def versions() -> dict[str, str]:
    found = {"dlk": dlk.__version__, "python": platform.python_version()}
    for package in ("torch", "pytorch_lightning", "transformers"):
        if package in sys.modules:
            found[package] = importlib.metadata.version(package)
    return found


def git_commit(folder: Path) -> str | None:
    try:
        result = subprocess.run(
            ["git", "rev-parse", "HEAD"], cwd=folder, capture_output=True, text=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return result.stdout.strip()


def source_files(modules: Iterable[str]) -> list[str]:
    """The files of those modules that are the user's own: neither dlk's nor installed."""
    names = {name for name in modules if name.partition(".")[0] not in ("dlk", "__main__")}
    files = {getattr(sys.modules.get(name), "__file__", None) or "" for name in names}
    installed = {"site-packages", "dist-packages"}
    return sorted(f for f in files if Path(f).is_file() and not installed & {*Path(f).parts})
