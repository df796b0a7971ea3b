"""Where dlk keeps what it can compute again. Deleting that folder loses only time."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """The folder that DLK_CACHE names, or else the system's usual one. It may not exist yet."""
    usual = platformdirs.user_cache_dir("dlk", appauthor=False)
    return Path(os.environ.get("DLK_CACHE") or usual).expanduser().absolute()
