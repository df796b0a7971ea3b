"""Expressions, of axes and links: a small part of Python, walked as a tree and never run."""

from __future__ import annotations

import ast
import contextlib
import functools
import math
import operator
import warnings
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from dlk.config.faults import (
    MAX_EXPRESSION_CHARS,
    MAX_EXPRESSION_STEPS,
    error,
    past_limit,
    quote,
)
from dlk.errors import Place, did_you_mean

DISTRIBUTIONS = ("uniform", "loguniform", "randint")
FUNCTIONS = ("range", "list", "linspace", "logspace")
REDUCTIONS: dict[str, Callable[..., Any]] = {
    f.__name__: f for f in (len, min, max, sum, round, int)
}
MAX_BITS = 1024

CONSTANTS = {"true": True, "false": False, "null": None}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_HINT = "Write a list, or one of range(5), linspace(0, 1, 5), logspace(-5, -2, 4), uniform(0, 1)."


class Distribution(NamedTuple):
    """A range that a sampler draws from. `randint` includes both ends."""

    kind: str
    low: float
    high: float
    place: Place
    options: tuple[Any, ...] = ()
    """The values of a list that is drawn from like a range. That is a `randint` of its rows."""


class _TooCostly(Exception):
    pass


class Evaluator:
    """Evaluates the expressions of one config, which share one allowance of steps."""

    def __init__(self) -> None:
        self.steps_left = MAX_EXPRESSION_STEPS

    def evaluate(self, text: str, key: str, place: Place) -> list[Any] | Distribution:
        """The candidates, or the distribution, that `text` gives for the searched `key`."""
        with _refusing(text, f" for {quote(key)}", place, _HINT):
            tree = _parsed(text)
            match tree:
                case ast.Call(ast.Name(kind), args, []) if kind in DISTRIBUTIONS:
                    return _distribution(kind, [self.value(arg, {}) for arg in args], place)
            result = self.value(tree, {})
            if not isinstance(result, list):
                raise ValueError("it does not give a list")
            return self.tidy(result)

    def result(self, text: str, names: dict[str, Any], written: str, place: Place) -> Any:
        """The value of a link's expression, which was `written` with paths for the `names`."""
        with _refusing(written, "", place, 'Write paths and arithmetic, as in "4 * width".'):
            result = self.tidy(self.value(_parsed(text), names))
            if isinstance(result, float) and not math.isfinite(result):
                raise OverflowError
            return result

    def spend(self, steps: int) -> None:
        self.steps_left -= max(steps, 0)
        if self.steps_left < 0:
            raise _TooCostly

    def tidy(self, value: Any) -> Any:
        """Charge for every part of `value`, and turn 0.30000000000000004 into 0.3."""
        self.spend(1 + len(value) // 16 if isinstance(value, str) else 1)
        if isinstance(value, list):
            return [self.tidy(item) for item in value]
        if isinstance(value, dict):
            return {key: self.tidy(item) for key, item in value.items()}
        if isinstance(value, float) and math.isclose(_rounded(value), value, rel_tol=1e-15):
            return _rounded(value)
        return value

    def value(self, tree: ast.expr, names: dict[str, Any]) -> Any:
        self.spend(1)
        match tree:
            case ast.Constant(None | int() | float() | str() as constant):
                return constant
            case ast.Name(name) if name in names or name in CONSTANTS:
                return names[name] if name in names else CONSTANTS[name]
            case ast.Name(name):
                raise ValueError(f"{quote(name)} is unknown; text needs quotes")
            case ast.List(items) | ast.Tuple(items):
                return [self.value(item, names) for item in items]
            case ast.Dict(keys, items) if None not in keys:
                pairs = zip(filter(None, keys), items, strict=True)
                return {self.value(key, names): self.value(item, names) for key, item in pairs}
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self.value(operand, names))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return self.arithmetic(op, self.value(left, names), self.value(right, names))
            case ast.Compare(left, ops, rights) if all(type(op) in _OPERATORS for op in ops):
                sides = [self.tidy(self.value(side, names)) for side in (left, *rights)]
                tests = zip(ops, sides, sides[1:], strict=False)
                return all(_OPERATORS[type(op)](a, b) for op, a, b in tests)
            case ast.BoolOp(op, operands):
                for operand in operands:
                    result = self.value(operand, names)
                    if bool(result) == isinstance(op, ast.Or):
                        break
                return result
            case ast.IfExp(test, body, otherwise):
                return self.value(body if self.value(test, names) else otherwise, names)
            case ast.ListComp(item, loops) | ast.GeneratorExp(item, loops):
                return [self.value(item, scope) for scope in self.scopes(loops, names)]
            case ast.Call(ast.Name(name), args, []):
                return self.call(name, [self.value(arg, names) for arg in args])
        raise ValueError(f"{quote(ast.unparse(tree))} is not allowed")

    def scopes(
        self, loops: list[ast.comprehension], names: dict[str, Any]
    ) -> Iterator[dict[str, Any]]:
        if not loops:
            yield names
            return
        for item in self.value(loops[0].iter, names):
            scope = names | _bind(loops[0].target, item)
            self.spend(len(scope))
            if all(self.value(test, scope) for test in loops[0].ifs):
                yield from self.scopes(loops[1:], scope)

    def arithmetic(self, op: ast.operator, left: Any, right: Any) -> Any:
        sequences = [side for side in (left, right) if isinstance(side, str | list)]
        if sequences:
            times = [side for side in (left, right) if isinstance(side, int)]
            if not isinstance(op, ast.Add | ast.Mult):
                raise ValueError("lists and text only take + and *")
            self.spend(sum(map(len, sequences)) * math.prod(times))
        elif isinstance(op, ast.Pow) and abs(left) > 1 and right * math.log2(abs(left)) > MAX_BITS:
            raise OverflowError
        result = _OPERATORS[type(op)](left, right)
        if isinstance(result, complex):
            raise ValueError("it gives a complex number")
        if isinstance(result, int) and result.bit_length() > MAX_BITS:
            raise OverflowError
        return result

    def call(self, name: str, args: list[Any]) -> Any:
        if name in REDUCTIONS:
            self.spend(sum(len(arg) for arg in args if isinstance(arg, list) and name != "len"))
            if name in ("round", "sum") and len(args) != 1:  # a second one could ask for any work
                raise ValueError(f"{name} takes one value")
            return REDUCTIONS[name](*args)
        if name in ("range", "list"):
            if name == "list" and len(args) != 1:
                raise ValueError("list takes one value")
            items = range(*args) if name == "range" else args[0]
            self.spend(len(items))
            return list(items)
        if name in DISTRIBUTIONS:
            raise ValueError(f"{name}(...) must be the whole expression")
        if name not in FUNCTIONS:
            nearest = did_you_mean(name, [*FUNCTIONS, *REDUCTIONS, *DISTRIBUTIONS]).rstrip("? ")
            raise ValueError(f"there is no function {quote(name)}. {nearest}".rstrip(". "))
        if len(args) != 3 or not all(map(_is_number, args)) or not isinstance(args[2], int):
            raise ValueError(f"{name} takes a start, an end and a whole number of values")
        count = args[2]
        self.spend(9 * count)  # fractions are slow
        # Exact fractions of the typed decimals, so that a point that should be 0 is 0.
        start, end = Fraction(repr(args[0])), Fraction(repr(args[1]))
        points = [float(start + (end - start) * i / max(count - 1, 1)) for i in range(count)]
        return [_rounded(10.0**point if name == "logspace" else point) for point in points]


@functools.lru_cache(maxsize=256)
def _parsed(text: str) -> ast.expr:
    if len(text) > MAX_EXPRESSION_CHARS:
        raise ValueError(f"it is longer than {MAX_EXPRESSION_CHARS:,} characters")
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text.strip(), mode="eval").body
    if isinstance(tree, ast.Tuple) and text.rstrip().endswith("),") and len(tree.elts) == 1:
        return tree.elts[0]  # unquoted in Hjson, the entry's comma is part of the text
    return tree


@contextlib.contextmanager
def _refusing(text: str, purpose: str, place: Place, hint: str) -> Iterator[None]:
    """Turn whatever evaluating an expression raises into a fault on its line."""
    try:
        yield
        return
    except _TooCostly:
        limit = f"the limit is {MAX_EXPRESSION_STEPS:,} steps or values"
        raise past_limit(f"the expression{purpose} is too costly; {limit}.", place) from None
    except (RecursionError, MemoryError):
        reason = "it is nested too deeply"
    except SyntaxError as problem:
        reason = problem.msg
    except OverflowError:
        reason = "a number is too large"
    except (ArithmeticError, TypeError, ValueError) as problem:
        reason = str(problem)
    raise error(f"invalid expression {quote(text)}{purpose}: {reason}.", place, hint)


def _bind(target: ast.expr, item: Any) -> dict[str, Any]:
    match target:
        case ast.Name(name):
            return {name: item}
        case ast.Tuple(parts) if isinstance(item, list) and len(parts) == len(item):
            pairs = zip(parts, item, strict=True)
            return {name: value for pair in pairs for name, value in _bind(*pair).items()}
    raise ValueError(f"cannot loop with {quote(ast.unparse(target))}")


def _rounded(value: float) -> float:
    return float(f"{value:.12g}")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _distribution(kind: str, args: list[Any], place: Place) -> Distribution:
    if len(args) != 2 or not all(map(_is_number, args)) or args[0] >= args[1]:
        raise ValueError(f"{kind} takes two numbers, the lower first")
    low, high = args
    if kind == "randint":
        if not (isinstance(low, int) and isinstance(high, int)):
            raise ValueError("randint takes whole numbers")
        return Distribution(kind, low, high, place)
    if kind == "loguniform" and low <= 0:
        raise ValueError("loguniform takes positive values, such as 1e-5, and not exponents")
    return Distribution(kind, float(low), float(high), place)
