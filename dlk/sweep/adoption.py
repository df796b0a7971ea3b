"""When `_stages` is added to a sweep, the runs that it has trained move into the first stage."""

from __future__ import annotations

import contextlib
from pathlib import Path

from dlk.errors import ConfigError, some
from dlk.files import file_lock
from dlk.runs import identity
from dlk.runs.folder import RunFolder
from dlk.runs.spec import RunSpec
from dlk.runs.store import RunStore
from dlk.sweep.search.race import Race
from dlk.sweep.search.sampled import SampledSearch
from dlk.sweep.sweep import Sweep


def find(save_dir: Path, first: Sweep) -> dict[Path, RunSpec]:
    """The folders directly in `save_dir` that hold a run which the first stage lacks."""
    store = RunStore(save_dir)
    if first.options.restart or not store.read_new():
        return {}
    if first.plan.stage and (name := first.plan.stage.name) in store.records:
        raise ConfigError(f'{save_dir / name} is a run. Give the stage "{name}" another name.')
    specs = [job.spec for job in first.search.every_job if job.action == "train"]
    search = first.search.entrants if isinstance(first.search, Race) else first.search
    for space in search.spaces if isinstance(search, SampledSearch) else ():
        for point in filter(None, {space.point_of(record) for record in store.records.values()}):
            with contextlib.suppress(ConfigError):  # this config cannot make that point
                specs += first.checker.specs(space.runs(point))
    found = {
        save_dir / name: spec
        for spec in specs
        for name in store.twins(spec)
        if identity.compare(store.records[name], spec) is not identity.Relation.DIFFERENT
        and not (spec.save_dir / name).exists()
    }
    if live := [path.name for path in found if RunFolder(path).is_live()]:
        raise ConfigError(f"another command is training {some(live)} in {save_dir}. Stop it first.")
    return found


def move(save_dir: Path, found: dict[Path, RunSpec]) -> None:
    """Move the folders to their stage. The next command finishes a move that was killed."""
    try:
        with file_lock(save_dir / ".plan.lock"):  # commands may start together
            for path, spec in found.items():
                if config := RunFolder(path).read_config():
                    settings = config["root"].setdefault("config", {})
                    settings["save_dir"] = spec.root["config"]["save_dir"]
                    config["_run"]["folder"] = str(spec.save_dir / path.name)
                    RunFolder(path).write_config(config)
                    spec.save_dir.mkdir(exist_ok=True)
                    path.rename(spec.save_dir / path.name)
    except OSError as error:
        raise ConfigError(f"{error.filename}: cannot be moved: {error.strerror}.") from None
