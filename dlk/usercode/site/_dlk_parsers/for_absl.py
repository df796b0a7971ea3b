"""absl's flags."""

from __future__ import annotations

import functools
from typing import Any

from . import asking
from .asking import Option, Parser
from .values import UNKNOWN


class Absl(Parser):
    def __init__(self, flags: Any, call: Any, is_strict: bool) -> None:
        self._flags, self._call, self.is_strict, self.options = flags, call, is_strict, []
        self._start = [(flags[name], flags[name].present) for name in flags]
        for name in flags:
            flag, module = flags[name], flags.find_module_defining_flag(name, "")
            takes = "repeat" if "Multi" in type(flag).__name__ else "one"
            # absl's own flags, such as log_dir, are not the script's to describe.
            default = None if module.startswith("absl.") else flag.default
            self.options.append(Option("--" + name, name, default, takes=takes))

    def find(self, key: str) -> Option | None:
        """A config of ml_collections defines the flags of its fields only as it is parsed."""
        is_field = "." in key and super().find(key.partition(".")[0])
        return super().find(key) or (Option("--" + key, key) if is_field else None)

    def parse(self, words: list[str]) -> Any:
        for flag, present in self._start:
            if flag.present and not present:
                flag.unparse()
        return self._call(words)

    def held(self, result: Any, option: Option) -> Any:
        return self._flags[option.dest].value if option.dest in self._flags else UNKNOWN


def patch(module: Any) -> None:
    original = module.FlagValues.__call__

    @functools.wraps(original)
    def __call__(self: Any, argv: Any, known_only: bool = False) -> Any:
        def call(words: list[str]) -> Any:
            return original(self, [argv[0], *words], known_only)

        if not argv or isinstance(argv, (str, bytes)):  # which absl refuses
            return original(self, argv, known_only)
        return asking.ask(Absl(self, call, not known_only), list(argv[1:]))

    module.FlagValues.__call__ = __call__
