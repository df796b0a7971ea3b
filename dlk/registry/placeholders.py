"""What a value may leave to its run: `{seed}`, `{output}`, a secret, a datamodule's attribute."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from dlk.config import deferred_text
from dlk.credentials import secrets_in


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def mentions(value: Any, placeholder: str) -> bool:
    return any(placeholder in text for text in texts_in(value))


def formulas_in(value: Any) -> list[str]:
    """The formulas in a value that wait for the datamodule's attributes."""
    return [formula for text in texts_in(value) if (formula := deferred_text(text))]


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
