"""Digests of the user's files. Each is hashed once, and then known by inode, size and times."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterator, Mapping

from dlk.cache import cache_folder
from dlk.files import replacing
from dlk.hashing import hash_file, hash_text
from dlk.usercode.site._dlk_observer import signature

_WORTH_KEEPING, _COST_OF_OPENING = 2**22, 2**14
"""In bytes. Less than the first is hashed sooner than its digests are read from the cache."""
_SETTLED_NS = 2 * 10**9
"""A younger file could change again within the resolution of its times."""
_known: dict[str, str] = {}


def digests(files: Mapping[str, os.stat_result], group: str) -> dict[str, str]:
    """The digest of each path. `group` names the files that are usually asked for together."""
    keys = {path: f"{signature(status)} {path}" for path, status in files.items()}
    unknown = (files[path].st_size + _COST_OF_OPENING for path in keys if keys[path] not in _known)
    is_worth_keeping = sum(unknown) > _WORTH_KEEPING
    cache = cache_folder() / "digests" / hash_text([group])
    with contextlib.suppress(OSError, ValueError, TypeError):
        _known.update(json.loads(cache.read_bytes()) if is_worth_keeping else {})
    found, count, settled = {}, len(_known), time.time_ns() - _SETTLED_NS
    for path, key in keys.items():
        with contextlib.suppress(FileNotFoundError, PermissionError):  # no run can read it either
            found[path] = _known.get(key) or hash_file(path)
            if files[path].st_ctime_ns < settled:
                _known[key] = found[path]
    if is_worth_keeping and len(_known) > count:
        with contextlib.suppress(OSError):
            cache.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(cache, sync=False) as file:
                kept = {key: _known[key] for key in keys.values() if key in _known}
                file.write(json.dumps(kept).encode())
    return found


def digest(path: str) -> str:
    """The digest of one file, or "" if there is none."""
    return digests({path: os.stat(path)}, path).get(path, "") if os.path.isfile(path) else ""


def walk(path: str, above: frozenset[str] = frozenset()) -> Iterator[tuple[str, os.stat_result]]:
    """The file at this path, or the files below it, through symlinks."""
    if os.path.isfile(path):
        yield path, os.stat(path)
    elif os.path.isdir(path) and (real := os.path.realpath(path)) not in above:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            for entry in list(os.scandir(path)):
                with contextlib.suppress(FileNotFoundError):  # another run's temporary file
                    if entry.is_file():
                        yield entry.path, entry.stat()
                    elif entry.is_dir():
                        yield from walk(entry.path, above | {real})
