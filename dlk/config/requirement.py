"""`_require`: a condition on a setting's mean metrics, without which it cannot win."""

from __future__ import annotations

import ast
import contextlib
import keyword
import math
import re
from collections.abc import Mapping

from dlk.config.expressions import Evaluator
from dlk.config.faults import MAX_EXPRESSION_CHARS, error, quote
from dlk.config.node import Node

# As in val/acc or ndcg@10; any other name goes in backticks.
_NAME = re.compile(r"`([^`]+)`|(?<![\w.])[^\W\d]\w*(?:[/.][^\W\d]\w*|@\w+)*")
_ORDER = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_ARITHMETIC = (ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.UnaryOp, ast.USub)
_PARTS = (ast.Compare, *_ORDER, ast.Eq, ast.NotEq, *_ARITHMETIC, ast.Name, ast.Load, ast.Constant)


class Requirement:
    """An expression in the language of `_search`, over the names of metrics."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.names: list[str] = []
        self._tree = ast.parse(_NAME.sub(self._alias, text).strip(), mode="eval").body

    def holds(self, means: Mapping[str, float]) -> bool:
        """Whether these means meet it. They do not if one that it reads is missing."""
        return self.shortfall(means) is None

    def shortfall(self, means: Mapping[str, float]) -> float | None:
        """How far the means are from meeting it, by which a sampler steers; None if they do."""
        with contextlib.suppress(KeyError, ArithmeticError, TypeError, ValueError):
            return _shortfall(self._tree, {f"_{i}": means[n] for i, n in enumerate(self.names)})
        return math.inf

    def _alias(self, match: re.Match[str]) -> str:
        if keyword.iskeyword(match[0]):
            return match[0]
        if (name := match[1] or match[0]) not in self.names:
            self.names.append(name)
        return f"_{self.names.index(name)}"


def _shortfall(tree: ast.expr, names: dict[str, float]) -> float | None:
    if Evaluator().value(tree, names):
        return None
    match tree:
        case ast.BoolOp(op, parts):
            gaps = [_shortfall(part, names) or 0.0 for part in parts]
            return sum(gaps) if isinstance(op, ast.And) else min(gaps)
        case ast.Compare(left, [op], [right]) if isinstance(op, _ORDER):
            return float(abs(Evaluator().value(left, names) - Evaluator().value(right, names)))
    return 1.0


def read_requirement(document: Node) -> Requirement | None:
    node = document.child("_require")
    if node is None or node.value is None:
        return None
    requirement = None
    if isinstance(node.value, str) and len(node.value) <= MAX_EXPRESSION_CHARS:
        with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            requirement = Requirement(node.value)
    if not (requirement and requirement.names and _is_condition(requirement._tree)):
        hint = 'Write _require: "val_latency < 5 and parameters <= 1e6".'
        raise error(f"_require is no condition on metrics: {quote(node.plain)}.", node.place, hint)
    for name in requirement.names:
        if re.match(r"test(?![a-z])", name):
            message = f"_require reads {quote(name)}, but the test split must not choose a winner."
            raise error(message, node.place, "Require a validation metric.")
    return requirement


def _is_condition(tree: ast.expr) -> bool:
    """Whether it compares numbers, with no more than arithmetic, `and`, `or` and `not`."""
    if isinstance(tree, ast.BoolOp):
        return all(map(_is_condition, tree.values))
    if isinstance(tree, ast.UnaryOp) and isinstance(tree.op, ast.Not):
        return _is_condition(tree.operand)
    return isinstance(tree, ast.Compare) and all(isinstance(n, _PARTS) for n in ast.walk(tree))
