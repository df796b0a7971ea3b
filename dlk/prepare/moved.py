"""A run's config.json holds absolute paths, and its project may have been moved or copied."""

from __future__ import annotations

import os
from pathlib import Path

from dlk.runs.folder import RunFolder


class PathRebaser:
    """The run folder that a config comes from, if any. Paths keep their place relative to it."""

    def __init__(self, folder: RunFolder | None) -> None:
        config = folder.read_config() if folder and folder.is_run() else None
        self._folder = RunFolder(Path(os.path.abspath(folder.path))) if folder and config else None
        self._was = ""
        self.import_dirs = [folder.path] if folder and not config else []
        """What is found nowhere else is found there."""
        self.start_files: list[Path] = []
        if self._folder and config and isinstance(saved := config.get("_run"), dict):
            self.import_dirs = [self._folder.sources_dir]
            self.start_files = [self._folder.start_file]
            self._was = str(saved.get("folder", ""))
            if self._folder.path.parent != self._folder.save_dir:
                self._was = self._was and str(RunFolder(Path(self._was)).finished.path)

    def file_at(self, path: str) -> str:
        """Where this file is now; or else where it was."""
        moved = self.folder_at(path)
        return moved if os.path.exists(moved) else path

    def plugin_at(self, target: str) -> str:
        """This project's file, or else the run's copy: never that of the project it came from."""
        if not self._folder or not target.endswith(".py"):
            return target
        file = Path(target)  # the second of two namesakes is kept under its folder's name too
        copies = (
            self._folder.sources_dir / n for n in (f"{file.parent.name}-{file.name}", file.name)
        )
        return next(filter(os.path.isfile, (self.folder_at(target), *map(str, copies))), target)

    def folder_at(self, path: str) -> str:
        """Where this path lies if the whole project has moved with the run."""
        if not (self._folder and self._was and os.path.isabs(path)):
            return path
        if os.path.realpath(self._was) == os.path.realpath(self._folder.path):
            return path
        return os.path.normpath(self._folder.path / os.path.relpath(path, self._was))
