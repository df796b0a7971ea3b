"""Imports of optional packages, which fail in one line and only when used."""

from __future__ import annotations

import importlib
from types import ModuleType

from dlk.errors import ConfigError


def require(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Import an optional module, or say which package to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        # The hint names the package itself: `dlk` on PyPI is another project.
        raise ConfigError(f"{purpose} needs a package: pip install {package or module}") from None
