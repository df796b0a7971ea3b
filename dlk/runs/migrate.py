"""All that dlk knows of the formats that earlier releases stored.

Format 1 was written by two releases. Those of its records that lack `rules` or `code` are of the
first. The `read` functions give today's form and write nothing. `upgrade` does the rest, which
needs the study at hand, and a command stores its outcome with one rename of `run.json`.
"""

from __future__ import annotations

import contextlib
import functools
import json
import operator
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from dlk.config import INCIDENTAL_KEYS
from dlk.credentials import hide, redact, remember
from dlk.hashing import hash_file, hash_text
from dlk.runs.record import FORMAT, REPEATS, Record
from dlk.usercode import digests
from dlk.usercode.compare import RunCode, agree
from dlk.usercode.inputs import Inputs
from dlk.usercode.store import Copy

_VALUES, _CODE, _SIZES = "values of 726307f", "code of 726307f", "large inputs by size"
_SPLITTERS = ("basic", "text", "tokens", "parallel_text")
"""The datamodules that could part a row from its copies, as they had no `repeats`."""
_MOST_BYTES_READ = 2**30
"""A larger folder was hashed by its files' names and sizes."""


def read_record(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The content of a `run.json` of any known format, in today's."""
    if stored["format"] == FORMAT:
        return stored
    pending = [_SIZES if stored.get("rules", 1) > 1 else _VALUES]
    new: dict[str, Any] = {"pending_migrations": pending}
    cause = ["the code or the data"]
    new["changed"] = cause if stored.get("stale") else []
    new["changed_mid_run"] = cause if stored.get("mixed") else []
    with contextlib.suppress(AttributeError, LookupError, TypeError):  # the store names the damage
        new["hashes"] = {key: each for key, each in stored["hashes"].items() if key != "plugins"}
        seeds = [key for key, path in stored["paths"].items() if path == "config.seed"]
        new["roles"] = dict.fromkeys(seeds, "pooled") | stored.get("roles", {})
        for key in ("values", "params"):  # a credential was stored like any other value
            remember(stored[key])
            new[key] = hide(stored[key], references=key == "values")
        if new["values"].get("task.datamodule._name") in _SPLITTERS:
            new["values"] = {REPEATS: "allow"} | new["values"]
        new["error"] = redact(stored.get("error"))
    if stored.get("code") is None:  # only the files that the config names, by their last names
        new["code"] = {file.name: hash_file(file) for file in folder.glob("plugins/*.py")}
        pending.append(_CODE)
    return stored | new


def read_config(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The content of a `config.json`. The first release did not note where its folder lay."""
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        if "folder" not in (saved := config["_run"]):
            home = saved["source_dir"]  # most commands are run beside their study
            save_dir = config["root"].get("config", {}).get("save_dir", "runs")
            was = os.path.join(home, save_dir, folder.name)
            if os.path.isdir(was) or not os.path.isdir(home):
                return config | {"_run": saved | {"folder": was}}
    return config


def read_plan(save_dir: Path) -> dict[str, Any]:
    """The content of `.plan.json`, for a save_dir that has none."""
    files = {"stages": save_dir / ".stages.json", "groups": save_dir / ".outline.json"}
    return {key: json.loads(f.read_bytes()) if f.exists() else [] for key, f in files.items()}


def has_all_code(record: Record) -> bool:
    return _CODE not in record.pending_migrations


def created_files(study_dir: Path) -> list[str]:
    """The files in the study's data that `.inputs.json` has as its runs' own, still unchanged."""
    found = []
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        for written, note in json.loads((study_dir / ".inputs.json").read_bytes()).items():
            top = os.path.expanduser(written)
            for path, status in digests.walk(top):
                name = path[len(top) :].strip(os.sep)
                mark = note.get("made", {}).get(name)
                # A sweep that was killed has noted only what was there before it.
                is_new = name not in note.get("before", [name])
                if is_new or (mark is not None and mark in (status.st_size, digests.digest(path))):
                    found.append(path)
    return found


def drop_notes(study_dir: Path) -> None:
    """Call once the ledger has the `created_files`."""
    with contextlib.suppress(OSError):
        (study_dir / ".inputs.json").unlink()


class ValuesUpgrade:
    """Restates old records' values and hashes as today's rules would give them for one study."""

    def __init__(
        self, values: Iterable[Mapping[str, Any]], declared: Mapping[str, str], inputs: Inputs
    ) -> None:
        """`values` are those of the study's runs, and `declared` their data's digests by path."""
        self._values, self._inputs, self._counted = values, declared, inputs.counted

    def __call__(self, record: Record, config: Callable[[], Any]) -> None:
        """Change the record in memory. `config` reads the run's `config.json`."""
        is_first = _VALUES in record.pending_migrations
        new = self._first_digests if is_first else self._large_digests
        record.values = {key: self._restated(key, each, new) for key, each in record.values.items()}
        if data := record.hashes.get("data"):
            record.hashes["data"] = new.get(data, data)
        if not is_first:
            return
        # A parameter was left out if it had a name such as `num_workers`, or equalled save_dir.
        searched = {path: record.params[key] for key, path in record.paths.items()}
        for key in self._seen.keys() - record.values.keys():
            written, seen = _at(config, key), self._seen[key]
            is_incidental = not INCIDENTAL_KEYS.isdisjoint(key.split(".")[3:])
            if key in searched or repr(written) in seen:
                record.values[key] = searched.get(key, written)
            elif is_incidental and len(seen) == 1 and _has_component(record, key):
                [record.values[key]] = seen.values()

    @functools.cached_property
    def _seen(self) -> dict[str, dict[str, Any]]:
        """The values that the study gives each path, by their `repr`."""
        seen: dict[str, dict[str, Any]] = {}
        for values in self._values:
            for key, value in values.items():
                seen.setdefault(key, {})[repr(value)] = value
        return seen

    @functools.cached_property
    def _first_digests(self) -> dict[str, str]:
        """Today's digests by the first release's, in which a datamodule's folder was its path."""
        hashed = {_first_digest(path): digest for path, digest in self._inputs.items()}
        return {**self._inputs, **hashed}

    @functools.cached_property
    def _large_digests(self) -> dict[str, str]:
        found = {}
        for written, digest in self._inputs.items():
            top = Path(written).expanduser()
            files = [top / name for name in self._counted(written) if name]
            if sum(map(os.path.getsize, files)) > _MOST_BYTES_READ:
                found[_digest(top, files)] = digest
        return found

    def _restated(self, key: str, value: Any, new: Mapping[str, str]) -> Any:
        if isinstance(value, list):
            return [self._restated(key, item, new) for item in value]
        digest = isinstance(value, str) and new.get(value.removeprefix("sha256:"))
        is_used = digest and any(f"sha256:{digest}" in each for each in self._seen.get(key, ()))
        return f"sha256:{digest}" if is_used else value


def upgrade(record: Record, home: Path, today: RunCode) -> None:
    """Finish the record of a run that a command has recognised as one of its own.

    Code of which no copy was kept is taken to be today's, so that later edits are noticed.
    """
    if _CODE in record.pending_migrations:
        sources = today.sources()
        for name, digest in record.code.items():
            namesakes = [each for key, each in sources.items() if key.rpartition("/")[2] == name]
            if namesakes and not any(agree(Copy(home / name, digest), s) for s in namesakes):
                record.accepted_code = {namesakes[0].key: digest}
        kept = {key: source.digest for key, source in sources.items()}
        record.accepted_code = kept | (record.accepted_code or {})
        record.defined_in = dict(today.defined_in)
    record.pending_migrations = []


def _at(config: Callable[[], Any], path: str) -> Any:
    with contextlib.suppress(LookupError, TypeError):
        return functools.reduce(operator.getitem, ["root", *path.split(".")], config())
    return ...


def _has_component(record: Record, key: str) -> bool:
    return f"{key.rpartition('.config.')[0]}._name" in record.values


def _first_digest(written: str) -> str:
    """An input's digest in the first release, which took every file and followed no link."""
    if os.path.isfile(top := Path(written).expanduser()):
        return hash_file(top)
    found = (Path(home, name) for home, _, names in os.walk(top) for name in names)
    return _digest(top, sorted(file for file in found if file.is_file()))


def _digest(top: Path, files: Collection[Path]) -> str:
    is_small = sum(map(os.path.getsize, files)) <= _MOST_BYTES_READ
    marks = map(hash_file if is_small else os.path.getsize, files)
    names = (file.relative_to(top).as_posix() for file in files)
    return hash_text(f"{name} {mark}" for name, mark in zip(names, marks, strict=True))
