"""Which values get a column: all that vary, less those that another column implies."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from dlk.errors import ConfigError
from dlk.runs.grouping import MISSING, SEED, Grouping, token
from dlk.runs.store import StoredRun, is_number


class ValueColumn(NamedTuple):
    """A column of the leaderboard that shows one config value."""

    label: str
    path: str
    """As `Record.values` spells it; empty for the data and the starting weights."""
    searched: bool = False


def fill_columns(runs: list[StoredRun], grouping: Grouping) -> list[ValueColumn]:
    """Choose the columns, searched ones first and the seed last, and fill each run's cells."""
    varying, seeds = grouping.varying, grouping.pooled
    labels: dict[str, str] = {}
    written: dict[str, list[Any]] = {}
    for index, run in enumerate(runs):
        for key, value in run.record.params.items():
            path = str(run.record.paths.get(key, SEED if key == "seed" else key))
            if path not in labels:
                labels[path] = path if key in labels.values() else key
                written[path] = [MISSING] * len(runs)
            written[path][index] = value
    table = {path: _completed(path, cells, runs, varying) for path, cells in written.items()}
    tokens = {path: [token(cell) for cell in cells] for path, cells in table.items()}

    # What can imply other values comes before them: variables, then names, outermost first.
    def precedence(path: str) -> tuple[bool, bool, int]:
        return not path.startswith("config."), not path.endswith("._name"), path.count(".")

    for path in sorted((p for p in varying if p not in table), key=precedence):
        cells = [run.record.values.get(path, MISSING) for run in runs]
        marks = [token(cell) for cell in cells]
        if path == SEED or not (
            path in seeds
            or _is_in_block(path, marks, tokens)
            or _is_linked(path, marks, tokens, runs)
        ):
            table[path], tokens[path] = cells, marks

    columns = [ValueColumn(label, path, True) for path, label in labels.items()]
    for path in list(table)[len(labels) :]:
        short = short_path(path)
        taken = any(short_path(p) == short for p in table if p != path) or short in labels.values()
        columns.append(ValueColumn(path if taken else short, path))
    for column in columns:
        for run, cell in zip(runs, table[column.path], strict=True):
            if cell is not MISSING:
                run.cells[column.label] = cell
    columns += _hash_columns(runs, columns)
    return sorted(columns, key=lambda column: column.path == SEED)


def _completed(path: str, cells: list[Any], runs: list[StoredRun], varying: list[str]) -> list[Any]:
    """Give the runs that did not search `path` the value that they had there."""
    if not any(cell is MISSING for cell in cells):
        return cells
    block = _block(path) or path
    inside = [p for p in varying if p.startswith(f"{block}.")]
    is_block = any(p.startswith(f"{block}.") for run in runs[:1] for p in run.record.values)

    def content(run: StoredRun) -> Hashable:
        return tuple(token(run.record.values.get(p, MISSING)) for p in inside)

    pairs = list(zip(runs, cells, strict=True))
    spelling = {content(run): cell for run, cell in pairs if cell is not MISSING}

    def find(run: StoredRun) -> Any:
        values = run.record.values
        value = _look_up(values, path)
        if value is MISSING and (inside or is_block):
            return spelling.get(content(run), values.get(f"{block}._name", MISSING))
        return value

    return [find(run) if cell is MISSING else cell for run, cell in pairs]


def _look_up(values: Mapping[str, Any], path: str) -> Any:
    """The value at `path`, which may lead into a list or an object."""
    if path in values or "." not in path:
        return values.get(path, MISSING)
    outer, _, step = path.rpartition(".")
    holder = _look_up(values, outer)
    try:
        return holder[int(step) if isinstance(holder, list) else step]
    except (LookupError, TypeError, ValueError):
        return MISSING


def _block(path: str) -> str:
    """The block that a `_name` or `_base` at `path` chooses, or ""."""
    outer, _, last = path.rpartition(".")
    return outer if last in ("_name", "_base") else ""


def _is_in_block(path: str, marks: list[Hashable], tokens: Mapping[str, list[Hashable]]) -> bool:
    """Whether `path` belongs to a block that has a column, and changes only with that block."""
    choosers = [tokens[p] for p in tokens if path.startswith(f"{_block(p) or p}.")]
    choosers += [tokens[p] for p in tokens if p.startswith(f"{path}.")]
    # A parameter that takes a block has a value of its own only in the runs that give it none.
    slot = ".".join(path.rsplit(".config.", 1))
    choosers += [tokens[p] for p in tokens if slot != path and f"{p}.".startswith(f"{slot}.")]
    return _follows(marks, choosers)


def _is_linked(
    path: str, marks: list[Hashable], tokens: Mapping[str, list[Hashable]], runs: list[StoredRun]
) -> bool:
    """Whether a link fills `path`, and the columns so far tell its value in every run."""
    run = next(run for run in runs if path in run.record.values)
    try:
        links = (run.folder.read_config() or {}).get("_run", {}).get("links", {})
    except ConfigError:
        return False
    targets = (target for each in links.values() for target in each)
    is_target = any(f"{path}.".startswith(f"{target}.") for target in targets)
    return is_target and _follows(marks, [tokens[p] for p in tokens if p != SEED])


def _follows(marks: list[Hashable], columns: list[list[Hashable]]) -> bool:
    """Whether runs that agree in all these columns also agree in `marks`."""
    rows = list(zip(*columns, strict=True))
    return bool(columns) and len(set(zip(rows, marks, strict=True))) == len(set(rows))


def short_names(labels: Iterable[str]) -> dict[str, str]:
    """For each dotted label, its shortest ending that no other has: `lr` for `optimizer.lr`."""
    labels = list(labels)

    def shortest(label: str) -> str:
        steps = label.split(".")
        for start in reversed(range(1, len(steps))):
            ending = ".".join(steps[start:])
            is_shared = sum(f".{other}".endswith(f".{ending}") for other in labels) > 1
            if steps[start][:1].isalpha() and steps[start] != "config" and not is_shared:
                return ending
        return label

    return {label: shortest(label) for label in labels}


def matching(typed: str, paths: Mapping[str, str]) -> str | None:
    """The one label that `typed` names, in full or by an ending. `paths` spells each in full."""
    found = [
        label
        for label, path in paths.items()
        if any(
            f".{each}".endswith(f".{typed}") for each in (label, f"root.{path}", short_path(path))
        )
    ]
    return typed if typed in paths else found[0] if len(found) == 1 else None


def magnitude(value: Any) -> float | None:
    """A value's number, or the one number of a list such as `hidden: [64]`."""
    number = value[0] if isinstance(value, list) and len(value) == 1 else value
    return number if is_number(number) else None


def spans_decades(numbers: Collection[float]) -> bool:
    """Whether these numbers call for a log scale."""
    return min(numbers) > 0 and max(numbers) > 20 * min(numbers)


def short_path(path: str) -> str:
    """`task.imodel.optimizer.config.lr` as a person types it: `optimizer.lr`."""
    steps = path.split(".")
    start = steps.index("config") if "config" in steps else len(steps) - 1
    return ".".join(step for step in steps[max(start - 1, 0) :] if step != "config") or path


def _hash_columns(runs: list[StoredRun], columns: list[ValueColumn]) -> list[ValueColumn]:
    """Columns for the data and the starting weights, where those vary and no value shows it."""
    added = []
    taken = {column.label for column in columns}

    def add(label: str, cells: Iterable[str]) -> None:
        added.append(ValueColumn(f"({label})" if label in taken else label, ""))
        for run, cell in zip(runs, cells, strict=True):
            run.cells[added[-1].label] = cell

    data = [str(run.record.hashes.get("data", "none")) for run in runs]
    by_path = next((c.label for c in columns if c.path == "config.data_path"), "")
    paths = [token(run.cells.get(by_path)) for run in runs]
    if len(set(zip(paths, data, strict=True))) > len(set(paths)):
        add("data", (digest[:8] for digest in data))
    # In a later stage each replicate has its own weights, and the group says whose they were.
    weights = [
        "" if run.record.follows else str(run.record.hashes.get("weights", "")) for run in runs
    ]
    if len(set(weights)) > 1:
        pairs = list(zip((run.origin for run in runs), weights, strict=True))
        alike = len(set(pairs)) > len({name for name, _ in pairs})
        add("started_from", (f"{name} {sha[:8]}".strip() if alike else name for name, sha in pairs))
    return added
