"""Which values get a column: all that vary, less those that another column implies."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from dlk.runs.grouping import MISSING, SEED, Grouping, token
from dlk.runs.store import StoredRun


class Column(NamedTuple):
    label: str
    path: str
    """As `Record.values` spells it; empty for the data and the starting weights."""
    searched: bool = False


def fill_columns(runs: list[StoredRun], grouping: Grouping) -> list[Column]:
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
        if path == SEED or not (path in seeds or _is_implied(path, marks, tokens, written)):
            table[path], tokens[path] = cells, marks

    columns = [Column(label, path, True) for path, label in labels.items()]
    for path in list(table)[len(labels) :]:
        short = short_path(path)
        taken = any(short_path(p) == short for p in table if p != path) or short in labels.values()
        columns.append(Column(path if taken else short, path))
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


def _is_implied(
    path: str, marks: list[Hashable], tokens: Mapping[str, list[Hashable]], searched: Iterable[str]
) -> bool:
    choosers = [tokens[p] for p in tokens if path.startswith(f"{_block(p) or p}.")]
    choosers += [tokens[p] for p in tokens if p.startswith(f"{path}.")]
    # A parameter that takes a block has a value of its own only in the runs that give it none.
    slot = ".".join(path.rsplit(".config.", 1))
    choosers += [tokens[p] for p in tokens if slot != path and f"{p}.".startswith(f"{slot}.")]
    if choosers:
        choices = list(zip(*choosers, strict=True))
        if len(set(zip(choices, marks, strict=True))) == len(set(choices)):
            return True
    # Folders do not record links. Equal values count as one only where a link is likely.
    leaf = path[path.rfind(".") :]
    sources = {*searched, *(p for p in tokens if p.startswith("config.") or p.endswith(leaf))}
    return len(set(marks) - {None}) > 1 and any(
        all(mark is None or mark == other for mark, other in zip(marks, tokens[p], strict=True))
        for p in sources - {SEED}
    )


def short_path(path: str) -> str:
    """`task.imodel.optimizer.config.lr` as a person types it: `optimizer.lr`."""
    steps = path.split(".")
    start = steps.index("config") if "config" in steps else len(steps) - 1
    return ".".join(step for step in steps[max(start - 1, 0) :] if step != "config") or path


def _hash_columns(runs: list[StoredRun], columns: list[Column]) -> list[Column]:
    added = []
    taken = {column.label for column in columns}

    def add(label: str, cells: Iterable[str]) -> None:
        added.append(Column(f"({label})" if label in taken else label, ""))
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
