"""Which of the runs in a save_dir belong to another study than the command's."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from dlk.errors import ConfigError, Diagnostic
from dlk.runs.record import Record
from dlk.runs.spec import RunSpec


def own_runs(
    records: Mapping[str, Record], matched: Collection[str], spec: RunSpec, trains: bool
) -> dict[str, Record]:
    """The records of the spec's study. Raises if training would spoil another study's save_dir."""
    others = _foreign(records, matched, spec)
    if others and trains and not spec.names_save_dir:
        raise ConfigError(_clash(records[others[0]], spec))
    ours = {name: records[name] for name in sorted(records.keys() - others)}
    for record in {each.study: each for each in ours.values()}.values() if trains else ():
        if (file := original(record, spec)) and spec.save_dir.is_relative_to(file.parent):
            raise ConfigError(copied(file, spec))
    return ours


def _foreign(records: Mapping[str, Record], claimed: Collection[str], spec: RunSpec) -> list[str]:
    """The names of another study's runs. `claimed` are those that the command has matched.

    Two files are one study if they share a run, or if the older file is gone. In a save_dir that
    the study names, it is enough that they share their data or some of their code.
    """
    ours = {spec.study, *(records[name].study for name in claimed)} - {""}
    keys = spec.code.sources().keys()

    def is_foreign(stored: Record) -> bool:
        if stored.study in ours or (stored.study and not _file(stored, spec).exists()):
            return False
        if stored.study and spec.study and not spec.names_save_dir:
            return True
        shares_data = "data" in spec.hashes and stored.hashes.get("data") == spec.hashes["data"]
        return bool(keys and stored.code and keys.isdisjoint(stored.code) and not shares_data)

    return [name for name, stored in records.items() if name not in claimed and is_foreign(stored)]


def _clash(stored: Record, spec: RunSpec) -> Diagnostic:
    """The refusal to train among another study's runs in a save_dir that neither has chosen."""
    whose = f", {os.path.relpath(_file(stored, spec))}" if stored.study else ""
    message = f"{os.path.relpath(spec.save_dir)} holds the runs of another study{whose}."
    return Diagnostic(message, spec.place("config"), "Give this one a save_dir, in root.config.")


def original(stored: Record, spec: RunSpec) -> Path | None:
    """The study file of the project that trained a run, if the command's is a copy of it."""
    if not stored.study or spec.study in ("", stored.study):
        return None
    file, ours = _file(stored, spec), Path(os.path.normpath(spec.save_dir / spec.study))
    is_namesake = file.name == ours.name and file.exists() and ours.exists()
    return file if is_namesake and not file.samefile(ours) else None


def spare_original(stored: Record | None, spec: RunSpec) -> None:
    """Refuse to set aside a run of the project that the command's is a copy of."""
    if stored and (file := original(stored, spec)):
        raise ConfigError(copied(file, spec))


def copied(file: Path, spec: RunSpec) -> Diagnostic:
    message = f"save_dir is {spec.save_dir}, whose runs belong to the project of {file}."
    hint = "Give this copy a save_dir of its own. A relative one moves with its project."
    return Diagnostic(message, spec.place("config", "save_dir"), hint)


def _file(stored: Record, spec: RunSpec) -> Path:
    return Path(os.path.normpath(spec.save_dir / stored.study))
