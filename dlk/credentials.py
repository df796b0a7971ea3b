"""Which values are credentials, and how they are kept out of what dlk shows and stores.

A study either writes one out, or refers to an environment variable as `{secret:NAME}`.
"""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

HIDDEN = "***"
_MASKS = "DLK_CREDENTIALS"
_SHORTEST_ELSEWHERE = 8
"""A shorter credential is hidden only where it is written: elsewhere it may be any word."""

_REFERENCE = re.compile(r"\{secret:([A-Za-z_]\w*)\}")
_SURE_NAME = re.compile(
    r"(^|_)(\w*(password|passwd)|passphrase|authorization|credentials?|api_?(key|secret|token)"
    r"|(access|secret|private|account|license|wandb|openai)_key|client_secret|access_key_id"
    r"|(hf|hub|auth|access|bearer|refresh|github)_token)$"
)
_LIKELY_NAME = re.compile(r"(^|_)(token|secret)$")
_OF_A_TOKENIZER = re.compile(
    r"(^|_)(pad|padding|[bes]os|unk|unknown|sep|cls|mask|start|end|stop|special|image)_token$"
)
_OPAQUE = re.compile(r"(?=.*\d)[\w.+/=:~-]{8,}|[\w.+/=:~-]{16,}")
_IN_TEXT = re.compile(
    r"://[^\s/:@]*:([^\s/]+)@"  # the password of an address
    r"|\b((?:hf_|gh[pousr]_|github_pat_|glpat-|xox[abp]-|sk-)(?=[\w-]*[A-Z])[\w-]{24,}"
    r"|AKIA[A-Z0-9]{16})\b"  # keys that say what they are
    r"|\bBearer +(\S+)"
)
_ASSIGNMENT = re.compile(r"""(?<![\w.-])(?=(?:([\w.-]+)=|(--[\w.-]+) +)["']?([^\s&;"']{1,4096}))""")

_written: set[str] = set()
"""The credentials that the studies of this process write out."""
_supplied: set[str] = set()
"""Those that they get from the environment."""
_unfilled: dict[str, str] = {}


class MissingSecret(ValueError):
    """`{secret:NAME}` names a variable that is not set."""


def is_credential(name: str) -> bool:
    """Whether the name of a parameter, a flag or an environment variable is a credential's."""
    words = _words(name)
    is_likely = _LIKELY_NAME.search(words) and not _OF_A_TOKENIZER.search(words)
    return bool(is_likely or _SURE_NAME.search(words))


def remember(value: Any, key: str = "") -> None:
    """Learn the credentials of a plain value, so that they are hidden wherever else they show."""

    def learn(text: str, key: str) -> str:
        found = (each for each in _found_in(text, key) if not _REFERENCE.search(each))
        _written.update(each for each in found if len(each) >= _SHORTEST_ELSEWHERE)
        _supplied.update(os.environ.get(name, "") for name in _REFERENCE.findall(text))
        return text

    _mapped(learn, value, key)


def remember_environment() -> None:
    """Learn the credentials that a run may take from the environment itself, and then print."""
    for name, text in os.environ.copy().items():
        _supplied.update(each for each in _found_in(text, name) if len(each) >= _SHORTEST_ELSEWHERE)


def hide(value: Any, key: str = "", *, references: bool = False) -> Any:
    """A plain value without its credentials. `key` is the name that it stands under.

    With `references`, a `{secret:NAME}` in a credential's place is hidden as well, so that the
    two ways of giving it compare equal.
    """
    if not isinstance(value, str | dict | list | tuple):
        return value

    def hidden(text: str, key: str) -> str:
        found = {each for each in _found_in(text, key) if references or not _REFERENCE.search(each)}
        return _without(found | _written, text)

    return _mapped(hidden, value, key)


def redact(value: Any) -> Any:
    """A text, or the texts in a plain value, without any credential that this process knows."""
    known = _written | {each for each in _supplied if len(each) > 3}
    known |= {repr(each)[1:-1] for each in known}  # as an error message quotes it
    return _mapped(lambda text, _: _without(known, text), value, "") if known else value


def secrets_in(value: Any) -> list[str]:
    """The variables that a plain value refers to."""
    return _REFERENCE.findall(repr(value))


def fill_secrets(value: Any) -> Any:
    """A plain value with each `{secret:NAME}` filled in from the environment."""

    def secret(reference: re.Match[str]) -> str:
        if not (text := os.environ.get(reference[1])):
            raise MissingSecret(f"{reference[0]} needs the environment variable {reference[1]}.")
        _supplied.add(text)
        return text

    def filled(text: str, key: str) -> str:
        if (result := _REFERENCE.sub(secret, text)) != text:
            _unfilled[result] = text
        return result

    return _mapped(filled, value, "")


def with_references(value: Any) -> Any:
    """The reverse of `fill_secrets`, for a config that a subclass of Train hands back."""
    return _mapped(lambda text, _: _unfilled.get(text, text), value, "") if _unfilled else value


def masked_line(line: str) -> str:
    """A line for a job's shell script, which leaves its credentials to the job's environment."""
    line = _REFERENCE.sub(r"${\1}", line)
    if hide(line) == line:
        return line
    os.environ[name := f"DLK_LINE_{os.urandom(4).hex()}_SECRET"] = line
    return f'eval "${name}"'


def masked(data: bytes) -> bytes:
    """A pickle without the written credentials, which go into this process's environment instead.

    Each gives way to random letters of its length, so that the pickle stays whole. A process that
    inherits the environment, as a Slurm job does, gets them back from `unmasked`.
    """
    masks = json.loads(os.environ.get(_MASKS, "{}"))
    found = [each for each in sorted(_written, key=len, reverse=True) if each.encode() in data]
    for each in found:
        mask = masks.setdefault(each, os.urandom(size := len(each.encode())).hex()[:size])
        data = data.replace(each.encode(), mask.encode())
        os.environ[_MASKS] = json.dumps(masks)
    return bytes([bool(found)]) + data


def unmasked(data: bytes) -> bytes:
    if data[0] and _MASKS not in os.environ:
        raise MissingSecret("the job lacks the command's environment, which holds its credentials.")
    for each, mask in json.loads(os.environ.get(_MASKS, "{}")).items():
        data = data.replace(mask.encode(), each.encode())
    return data[1:]


@functools.lru_cache(maxsize=4096)
def _words(name: str) -> str:
    """`--api-key`, `apiKey` and `args.API_KEY` all end in api_key."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).lower()


def _is_value_of(name: str, text: str) -> bool:
    """Whether `text` is a credential by its name. A `token` may as well be a piece of a word."""
    if not is_credential(name) or text in ("", "*@*", "None", "True", "False"):
        return False
    return bool(_SURE_NAME.search(_words(name)) or _OPAQUE.fullmatch(text) or secrets_in(text))


def _found_in(text: str, key: str) -> Iterator[str]:
    if _is_value_of(key, text):
        yield text
    yield from (next(filter(None, groups)) for groups in _IN_TEXT.findall(text))
    for name, flag, given in _ASSIGNMENT.findall(text):
        if _is_value_of(name or flag, given):
            yield given


def _without(credentials: set[str], text: str) -> str:
    for each in sorted(credentials, key=len, reverse=True):
        if each in text:
            # A short one is hidden only as a whole word: "postgres" leaves "postgresql" alone.
            edges = (r"(?<![^\W_])", r"(?![^\W_])") if len(each) < 16 else ("", "")
            text = re.sub(re.escape(each).join(edges), HIDDEN, text)
    return text


def _mapped(change: Callable[[str, str], str], value: Any, key: str) -> Any:
    """Apply `change` to each text and the name that it stands under: a key, or a flag before it."""
    if isinstance(value, str):
        return change(value, key)
    if type(value) is dict:
        paths = ("_link", "_focus", "_run")  # their texts name values, and are none
        return {k: v if k in paths else _mapped(change, v, str(k)) for k, v in value.items()}
    if type(value) in (list, tuple):
        flags = [each if isinstance(each, str) and each[:1] == "-" else "" for each in ("", *value)]
        names = [flag if flag and "=" not in flag else key for flag in flags]
        return type(value)(_mapped(change, *pair) for pair in zip(value, names, strict=False))
    return value
