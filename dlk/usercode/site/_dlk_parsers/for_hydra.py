"""Hydra, whose options are the keys and the groups of a config."""

from __future__ import annotations

import functools
import re
from typing import Any

from . import QUESTION, asking
from .asking import Option, Parser
from .for_argparse import held_back
from .values import UNKNOWN, as_json

_BARE = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z][\w/.-]*", re.ASCII | re.IGNORECASE)


class Hydra(Parser):
    style = "key=value"

    def __init__(self, compose: Any, words: list[str]) -> None:
        self.parse, self._words = compose, words  # type: ignore[method-assign]

    @functools.cached_property
    def options(self) -> list[Option]:  # type: ignore[override]
        """Composing is slow, so they are listed only for a hint or for `dlk init`."""
        from omegaconf import OmegaConf

        words = self._words
        for ours in QUESTION["words"].values():
            words = asking.without(words, ours)
        try:
            config: Any = OmegaConf.to_container(self.parse(words))
        except Exception:  # as when a group has to be chosen
            return []
        choices = config.pop("hydra")["runtime"].get("choices", {})
        groups = [Option(key, key) for key in choices if not key.startswith("hydra/")]
        return groups + _leaves(config, "")

    def find(self, key: str) -> Option | None:
        return Option(key, key.lstrip("+"))

    def spellings(self, option: Option, value: Any) -> list[list[str]]:
        texts = [_spelt(value)]
        if type(value) in (int, float):  # a group's choice has to be text
            texts.append(_spelt(str(value)))
        return [[f"{option.flag}={text}"] for text in texts]

    def held(self, result: Any, option: Option) -> Any:
        from omegaconf import OmegaConf

        if option.dest in result.hydra.runtime.get("choices", {}):
            return UNKNOWN
        head, *steps = option.dest.split(".")
        found = OmegaConf.to_container(OmegaConf.masked_copy(result, head))
        for step in (head, *steps):
            found = found.get(step, UNKNOWN) if isinstance(found, dict) else UNKNOWN
        return found


def _leaves(config: dict[str, Any], prefix: str) -> list[Option]:
    found = []
    for key, value in config.items():
        name = f"{prefix}{key}"
        is_inner = isinstance(value, dict)
        found += (
            _leaves(value, name + ".")
            if is_inner
            else [Option(name, name, value, required=value == "???")]
        )
    return found


def _spelt(value: Any) -> str:
    """A value in Hydra's grammar, where a comma makes a sweep and a bare 1.10 is a number."""
    if isinstance(value, list):
        return "[" + ",".join(map(_spelt, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spelt(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return as_json(value)
    if _BARE.fullmatch(value):
        return value
    return "'" + re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + (m[2] and "\\'"), value) + "'"


def _quoted_output(word: str) -> str:
    """A word of the command, with quotes round the run's folder, whose name may hold anything."""
    key, _, value = word.partition("=")
    return f"{key}={_spelt(value)}" if value.startswith(QUESTION["output"]) else word


def patch(module: Any) -> None:
    original = module.ConfigLoaderImpl.load_configuration

    @functools.wraps(original)
    def load(
        self: Any, config_name: Any, overrides: Any, run_mode: Any, *more: Any, **kw: Any
    ) -> Any:
        def compose(words: list[str]) -> Any:
            return original(self, config_name, [*map(_quoted_output, words)], run_mode, *more, **kw)

        if run_mode.name != "RUN":
            return compose(overrides)
        words, held_back[:] = [*overrides, *held_back], []
        return asking.ask(Hydra(compose, words), words)

    module.ConfigLoaderImpl.load_configuration = load
