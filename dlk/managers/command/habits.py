"""How a script reads its flags, as far as its text shows."""

from __future__ import annotations

import ast
import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence

_TRUE_BY_DEFAULT = r"(bool|\w+\[bool\b.*\]) *= *([\w.]+\(\s*(default *= *)?)?True\b"

Declaration = tuple[list[str], dict[str, ast.expr]]


class Habits:
    def __init__(self, texts: Sequence[bytes]) -> None:
        self._texts = texts

    @property
    def is_hydras(self) -> bool:
        """A program with none of the user's code may well be."""
        return not self._texts or self._has(r"\b(import|from)\s+hydra\b")

    @property
    def uses_argparse(self) -> bool:
        return self._has(r"\b(import|from)\b.*\bargparse\b")

    @property
    def splits_at_each_equals(self) -> bool:
        """As nanoGPT does, so that no value may hold an equals sign."""
        return self._has(r"""\.split\(\s*(['"])=\1\s*\)""")

    @property
    def may_read_the_seed(self) -> bool:
        return not self._texts or self._has("DLK_SEED")

    def insists_on_float(self, name: str) -> bool:
        """nanoGPT holds each value against the type of the global that it replaces."""
        is_float = self._has(rf"(?m)^{re.escape(name)} *= *-?(\d*\.\d|\d+\.|\d+e)")
        return is_float and self._has(r"type\(\w+\) *(==|is) *type\(")

    def switch(self, flag: str, is_on: bool) -> list[str]:
        """The words for true or false. Without a declaration, they are the flag or none."""
        for names, keywords in self._declarations(flag):
            pairs = (name.replace(" ", "").partition("/") for name in names)
            off = next((off for on, _, off in pairs if on == flag), None)
            if off is None:
                continue
            written = {key: ast.unparse(value) for key, value in keywords.items()}
            if written.get("action", "").endswith("BooleanOptionalAction"):
                off = f"--no-{flag[2:]}"
            if off:
                return [flag if is_on else off]
            if written.get("type") == "bool" and self.uses_argparse:  # bool("False") is true
                return [flag, "True" * is_on]
            if "type" in written and not written.keys() & {"action", "is_flag"}:
                return [flag, str(is_on)]
            return [flag] * is_on
        # A parser that is made from a signature or a dataclass has its own word for false.
        name = re.escape(flag.lstrip("-").rpartition(".")[2].replace("-", "_"))
        if is_on or not self._has(rf"\b{name} *: *{_TRUE_BY_DEFAULT}"):
            return [flag] * is_on
        if self._has(r"\b(import|from)\s+(typer|tyro)\b"):
            owner, dot, last = flag[2:].rpartition(".")
            return [f"--{owner}{dot}no-{last}"]
        return [flag, "False"]

    def _declarations(self, flag: str) -> list[Declaration]:
        found: list[Declaration] = []
        with warnings.catch_warnings(action="ignore"):
            for text in (text for text in self._texts if flag.encode() in text):
                with contextlib.suppress(SyntaxError, ValueError):
                    found += declarations(ast.parse(text))
        return found

    def _has(self, pattern: str) -> bool:
        return any(re.search(pattern.encode(), text) for text in self._texts)


def declarations(tree: ast.AST) -> Iterator[Declaration]:
    """The flags and the keywords of each call that declares an option, in argparse or Click."""
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        words = (each.value for each in call.args if isinstance(each, ast.Constant))
        if names := [word for word in words if isinstance(word, str) and word.startswith("-")]:
            yield names, {str(keyword.arg): keyword.value for keyword in call.keywords}
