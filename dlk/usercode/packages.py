"""Which installed packages provide a module, and in which versions.

`importlib.metadata` parses every package's description for this, which would cost each run 0.5 s.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator

from dlk.usercode.site._dlk_observer import is_installed

_METADATA = re.compile(r"(.+?)-(\d[^-]*)(-py.*)?\.(dist|egg)-info")
_ELSEWHERE = " in "
"""Between a package's name and its folder, if that is of a script's own environment."""


def providers(module: str) -> dict[str, str]:
    """The versions by package, for the path of a top-level module less its suffix."""
    site, name = os.path.split(module)
    suffix = "" if site in _own_sites() else _ELSEWHERE + site
    return {package + suffix: version for package, version in _modules(site).get(name, {}).items()}


def locations(names: Iterable[str]) -> Iterator[str]:
    """The paths that `providers` takes, for those of these modules that have been imported."""
    for name in {name.partition(".")[0] for name in names}:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if isinstance(file, str) and is_installed(file):
            yield "".join(file.rpartition(f"-packages{os.sep}")[:2]) + name


def installed(site: str = "") -> dict[str, str]:
    """The versions by package in this folder, or else of all that this Python can import."""
    found: dict[str, str] = {}
    for each in [site] if site else reversed(_own_sites()):
        for packages in _modules(each).values():
            found |= packages
    return found


def version_now(key: str, own: dict[str, str]) -> str | None:
    """The version of a package that `providers` named. `own` is the result of `installed()`."""
    package, _, site = key.partition(_ELSEWHERE)
    return (installed(site) if site else own).get(package)


def _own_sites() -> list[str]:
    return [os.path.abspath(folder) for folder in sys.path if is_installed(folder)]


def _modules(site: str) -> dict[str, dict[str, str]]:
    with contextlib.suppress(OSError):
        return _read_site(site, os.stat(site).st_mtime_ns)
    return {}


@functools.lru_cache(maxsize=16)
def _read_site(site: str, changed_at: int) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = {}
    entries = set(os.listdir(site))
    for match in filter(None, map(_METADATA.fullmatch, entries)):
        package = match[1].lower()
        names = {package}
        for file in ("top_level.txt", "RECORD") if package not in entries else ():
            with contextlib.suppress(OSError), open(os.path.join(site, match[0], file), "rb") as f:
                names |= {name.decode() for name in re.findall(rb"(?m)^\w+", f.read())}
                break
        for name in names if package != "dlk" else ():
            found.setdefault(name, {})[package] = match[2]
    return found
