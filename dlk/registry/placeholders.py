"""What a value may leave to its run: `{seed}`, `{output}`, a secret, a datamodule's attribute."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dlk.config import deferred_text, leaves
from dlk.credentials import secrets_in


def formulas_in(value: Any) -> list[str]:
    """The formulas in a value that wait for the datamodule's attributes."""
    return [formula for _, leaf in leaves(value, ()) if (formula := deferred_text(leaf))]


def hides_its_type(value: Any) -> bool:
    """Whether only the run can tell if a value fits its parameter."""
    return bool(formulas_in(value) or secrets_in(value))


def with_seed(value: Any, seed: int) -> Any:
    return replaced(
        value, lambda text: seed if text == "{seed}" else text.replace("{seed}", str(seed))
    )


def replaced(value: Any, replace: Callable[[str], Any]) -> Any:
    """A plain value with each of its texts replaced."""
    if isinstance(value, dict):
        return {key: replaced(item, replace) for key, item in value.items()}
    if isinstance(value, list):
        return [replaced(item, replace) for item in value]
    return replace(value) if isinstance(value, str) else value
