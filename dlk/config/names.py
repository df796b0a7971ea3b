"""Run names: readable, and always one safe folder on Linux, macOS and Windows."""

from __future__ import annotations

import functools
import hashlib
import re
import unicodedata
from typing import Any

MAX_NAME_BYTES = 120

_UNSAFE = frozenset('<>:"/\\|?*')
_UNUSUAL = re.compile(r"[^A-Za-z0-9_=.-]")
_DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|$)", re.IGNORECASE)
_LOOKS_ENCODED = re.compile(r"%(?=[0-9A-Fa-f]{2})")
_NEEDS_SHELL_QUOTES = re.compile(r"[ !#$&'();`\[\]{}]")


def safe_name(text: str) -> str:
    """`text` as one folder name. A name that is already safe comes back unchanged."""
    name = _UNUSUAL.sub(lambda m: m[0] if _is_allowed(m[0]) else _encode(m[0]), text)
    if name.startswith((".", " ")) or _DEVICE.match(name):
        name = _encode(name[0]) + name[1:]
    if name.endswith((".", " ")):
        name = name[:-1] + _encode(name[-1])
    return _capped(name or "_", MAX_NAME_BYTES)


def with_suffix(name: str, suffix: str) -> str:
    """A safe name that ends in `suffix`; `name` is shortened if both do not fit."""
    room = MAX_NAME_BYTES - len(safe_name(f"_{suffix}").encode()) + 1
    return safe_name(_capped(safe_name(name), max(room, 20)) + suffix)


def folder_key(name: str) -> str:
    """Names with one key are one folder on macOS or Windows."""
    return unicodedata.normalize("NFC", name).casefold()


def digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:10]


def literal(text: str) -> str:
    """Keep a typed "a%2Fb" apart from the encoding of "a/b"."""
    return _LOOKS_ENCODED.sub("%25", text) if "%" in text else text


def compact(value: Any) -> str:
    """A value in few characters: [64, 32] is 64-32."""
    if isinstance(value, list):
        separator = "+" if any(isinstance(item, list | dict) for item in value) else "-"
        return separator.join(map(compact, value)) or "empty"
    if isinstance(value, dict):
        parts = [
            compact(item) if key in ("_name", "_base", "config") else f"{key}-{compact(item)}"
            for key, item in value.items()
            if key not in ("_search", "_exclude", "_link") and item != {}
        ]
        return ",".join(parts) or "empty"
    return str(value)


def name_part(label: str, value: Any) -> str:
    """One `label=value` of an automatic name, which a shell takes without quotes."""
    return _for_a_shell(f"{label}={compact(value)}")


@functools.lru_cache(maxsize=4096)
def _for_a_shell(text: str) -> str:
    return _NEEDS_SHELL_QUOTES.sub(lambda match: _encode(match[0]), literal(text))


def _is_allowed(char: str) -> bool:
    return char.isprintable() and char not in _UNSAFE


def _encode(char: str) -> str:
    return "".join(f"%{byte:02X}" for byte in char.encode("utf-8", "surrogatepass"))


def _capped(name: str, limit: int) -> str:
    if len(name.encode()) <= limit:
        return name
    tail = f"-{digest(name)}"
    return name.encode()[: limit - len(tail)].decode(errors="ignore") + tail
