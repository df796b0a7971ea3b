"""From planned runs to specs, by way of every check."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from dlk.config import PlannedRun, leaves, save_dir_of, value_at, with_value
from dlk.credentials import fill_secrets
from dlk.errors import ConfigError, Diagnostic, some
from dlk.execute.attributes import names_only_known
from dlk.execute.build import Start, build_datamodule
from dlk.execute.data import data_key
from dlk.hashing import hash_object
from dlk.prepare import checks, protocol
from dlk.prepare.findings import Findings, placed
from dlk.prepare.origins import Origins
from dlk.prepare.project import Project
from dlk.prepare.specs import SpecBuilder
from dlk.prepare.values import Values, flatten, values_of
from dlk.process import devices
from dlk.process.seeds import reseed
from dlk.registry import catalog
from dlk.registry.component import FACTORY_KINDS, Component, Steps
from dlk.registry.resolved import ResolvedConfig
from dlk.registry.schema import python_literals
from dlk.runs.folder import RunFolder
from dlk.runs.record import REPEATS, Record
from dlk.runs.spec import RunSpec
from dlk.usercode.inputs import Inputs

_ARGS = ("task", "manager", "config", "args")


class Checker:
    """Each distinct block, data set and model is checked once, however many runs share it.

    A user's model and `get_data` are called only through `isolate`.
    """

    def __init__(
        self,
        project: Project,
        get_data: Callable[[dict[str, Any]], Any],
        isolate: Callable[[Callable[[], Any]], Any] = lambda function: function(),
        *,
        restart: bool = False,
        origins: Origins | None = None,
    ) -> None:
        self.project, self.get_data, self.isolate = project, get_data, isolate
        self.origins = origins or Origins(project, project.plan)
        self.plan, self.resolver = self.origins.plan, project.builder.resolver
        self.restart = restart
        self._examples = functools.cache(self._stored_examples)
        self._objectives = functools.cache(checks.stored_objectives)
        self.warnings: dict[Diagnostic, None] = {}
        self.notes: dict[str, None] = {}
        """What the datamodules say that they did."""
        self._found, self._spec_builder = Findings(), SpecBuilder(project, self.origins)
        self._edited = functools.cache(
            lambda code: project.snapshot.edited_since_import(code.sources().values())
        )

    def specs(
        self, runs: Sequence[PlannedRun], other_faults: Iterable[Diagnostic] = ()
    ) -> list[RunSpec]:
        """Check the runs, and raise one ConfigError with all their faults."""
        self._found.faults, self._has_bad_start = list(other_faults), False
        runs = [self._on_stored_split(self._as_typed(run)) for run in runs]
        with self.project.snapshot.serving():
            configs = [self.resolver.resolve(run.root) for run in runs]
        self.warnings |= dict.fromkeys(self.plan.warnings)
        specs: list[RunSpec | None] = []
        faulty: list[PlannedRun] = []
        with devices.one_thread(), self.project.snapshot.serving():
            self._digests = self._hash_own_data(runs, configs)
            for run, resolved in zip(runs, configs, strict=True):
                count = len(self._found.faults)
                specs.append(self._spec(run, resolved))
                faulty += [run] if len(self._found.faults) > count else []
        if self._found.faults:
            faults = [*self._found.in_order(), *protocol.variants_at_fault(runs, faulty)]
            raise ConfigError(*faults, *map(Diagnostic.as_warning, self.warnings))
        sound = [spec for spec in specs if spec]
        if faults := list(protocol.different_losses(sound)):
            raise ConfigError(*faults)
        if not self.plan.stage or not self.plan.stage.follows:
            self.warnings |= dict.fromkeys(protocol.idle_variants(runs, sound))
        return sound

    def _as_typed(self, run: PlannedRun) -> PlannedRun:
        """The run, with what a script is given read as Python where it was typed without quotes."""
        changes = {
            path: meant
            for path, text in leaves(value_at(run.root, _ARGS), _ARGS)
            if isinstance(text, str)
            and (meant := python_literals(text)) != text
            and run.is_unquoted(path)
        }
        for path, value in changes.items():
            run = dataclasses.replace(run, root=with_value(run.root, [path], value))
        return run

    def _on_stored_split(self, run: PlannedRun) -> PlannedRun:
        """The run, with the split of the runs beside it, or of those that gave its weights."""
        save_dir = Path(save_dir_of(run.root)).expanduser()
        study = save_dir.parent if run.stage else save_dir
        root = protocol.with_stored_split(run.root, lambda: self._examples(study))
        return run if root is run.root else dataclasses.replace(run, root=root)

    def _stored_examples(self, study: Path) -> list[Record]:
        """The records in a study's folder, or else of the `--ckpt`, if all split row by row."""
        homes = [study, *(study / stage.name for stage in self.plan.stages)]
        folders = [file.parent for home in homes for file in home.glob("[!.]*/run.json")]
        with contextlib.suppress(ConfigError):  # `_start` reports it
            start = None if folders else self.project.start
            folders += [start.path.parent.parent] if start else []
        found: dict[object, Record] = {}
        for folder in folders:
            with contextlib.suppress(ConfigError):
                if record := RunFolder(folder).read_record():
                    if record.values.get(REPEATS) == "together":
                        return []
                    found[record.values.get("task.datamodule._name")] = record
        return list(found.values())

    def _data(self, run: PlannedRun, resolved: ResolvedConfig) -> Any:
        reseed(resolved.settings.seed)
        root = json.loads(json.dumps(run.root))
        return self.get_data(fill_secrets(root) if "data" in resolved.replaced else root)

    def _hash_own_data(
        self, runs: Sequence[PlannedRun], configs: Sequence[ResolvedConfig]
    ) -> dict[str, str]:
        """An overridden `get_data` may read any value, so each run asks it, all in one fork."""

        def hashes() -> dict[str, str]:
            found = {}
            for run, resolved in zip(runs, configs, strict=True):
                with contextlib.suppress(Exception):  # that run asks again, and reports it
                    found[repr(run.root)] = hash_object(self._data(run, resolved))
            return found

        with contextlib.suppress(RuntimeError):  # likewise, if the fork is lost
            return self.isolate(hashes) if "data" in self.resolver.replaced else {}
        return {}

    def _start(self, run: PlannedRun) -> Start | None:
        try:
            return self.origins.start(run)
        except ConfigError as error:
            self._found.faults += error.faults
            self._has_bad_start = True  # and it is slow to find that out for each run
            return None

    def _spec(self, run: PlannedRun, resolved: ResolvedConfig) -> RunSpec | None:
        start = None if self._has_bad_start else self._start(run)
        found, started_from = self._found, start.path if start else None
        run, resolved = self._inheriting(run, resolved, started_from)
        is_local = self.plan.launcher is None or self.plan.launcher.name == "local"
        faults = [
            *resolved.faults,
            *checks.class_faults(resolved),
            *([*checks.monitor_faults(resolved)] or checks.mode_faults(resolved, self._objectives)),
            *(checks.device_faults(resolved) if is_local else ()),
        ]
        found.faults += placed(run, faults)
        if not faults:
            self.warnings |= dict.fromkeys(placed(run, checks.mode_warnings(resolved)))
            self.warnings |= dict.fromkeys(placed(run, checks.block_warnings(resolved)))
        broken = {problem.path[:2] for problem in faults}
        if resolved.lacks_data:
            broken.add(("task", "datamodule"))
        save_dir = resolved.settings.save_dir
        found.once(run, ("config", "save_dir"), save_dir, _check_folder, save_dir)
        values = self._all_values(run, resolved, broken)
        hashes = {}
        if ("task", "datamodule") not in broken or "datamodule" in resolved.parts:
            hashes["data"] = self._check_data(run, resolved, broken, start)
        if not found.faults:
            found.faults += protocol.leaks(run, self.origins.sources(run))
        if found.faults:
            return None
        hashes["weights"] = start.digest if start else ""
        spec = self._spec_builder.spec(run, resolved, values, hashes, started_from)
        if edited := self._edited(spec.code):
            message = f"{some(edited)} changed after this process had imported it."
            hint = "The runs train with what was imported. For the edit, start Python anew."
            self.warnings[Diagnostic(message, hint=hint)] = None
        return spec

    def _inheriting(
        self, run: PlannedRun, resolved: ResolvedConfig, started_from: Path | None
    ) -> tuple[PlannedRun, ResolvedConfig]:
        """The run with the values that its manager takes from a checkpoint."""
        inherit = resolved.hooks("manager").inherit
        if not inherit or resolved.faults:
            return run, resolved
        manager, path = resolved.parts["manager"], resolved.save_dir / run.name
        asked = manager.arguments, None if self.restart else RunFolder(path), started_from
        taken = self._found.once(run, manager.path, (manager, path, started_from), inherit, *asked)
        if not taken:
            return run, resolved
        root = json.loads(json.dumps(run.root))
        root["task"]["manager"].setdefault("config", {}).update(taken)
        return dataclasses.replace(run, root=root), self.resolver.resolve(root)

    def _all_values(self, run: PlannedRun, resolved: ResolvedConfig, broken: set[Steps]) -> Values:
        inputs = self.project.builder.inputs(resolved.save_dir)
        values = values_of(resolved.config, inputs, {})
        for component in (c for c in resolved.components() if c.path[:2] not in broken):
            key = (component, inputs)
            if own := self._found.once(run, component.path, key, self._check_component, *key):
                values.add(own)
        for part, block in resolved.foreign.items():
            values.values |= dict(flatten(f"task.{part}", block))
        return values

    def _check_component(self, component: Component, inputs: Inputs) -> Values | None:
        checks.try_alone(component)
        if component.kind == "logger":
            return None
        may_check = component.kind in ("manager", "datamodule")
        checked = component.hooks.check_arguments(component.arguments) if may_check else None
        return values_of(component, inputs, checked or {})

    def _check_data(
        self, run: PlannedRun, resolved: ResolvedConfig, broken: set[Steps], start: Start | None
    ) -> str:
        """Load the data, try the parts that depend on it, and return its hash."""
        found, where = self._found, ("config", "data_path")
        data = functools.cache(lambda: self._data(run, resolved))
        if "data" in resolved.replaced:
            digest = self._digests.get(repr(run.root)) or found.attempt(
                run, where, self.isolate, lambda: hash_object(data())
            )
        else:
            digest = found.once(run, where, data_key(resolved), lambda: data().digest)
        can_build = ("task", "datamodule") not in broken and "datamodule" not in resolved.replaced
        if digest is not None and can_build:
            self._try_parts(run, resolved, data, digest, broken, start)
        return str(digest or "")

    def _try_parts(
        self,
        run: PlannedRun,
        resolved: ResolvedConfig,
        data: Callable[[], Any],
        digest: str,
        broken: set[Steps],
        start: Start | None,
    ) -> None:
        datamodule, imodel = resolved.parts.get("datamodule"), resolved.parts.get("imodel")

        def build() -> Any:
            return build_datamodule(resolved, data(), start.facts if start else None)

        def once(part: Component, key: Any, is_ours: bool, check: Callable[[], Any]) -> Any:
            # What is wholly built in stays in this process, so that the runs' forks find it loaded.
            is_safe = is_ours and "data" not in resolved.replaced
            observed = self.project.builder.inputs(resolved.save_dir).checking()(check)
            call = (check,) if is_safe else (self.isolate, observed)
            return self._found.once(run, part.path, key, *call)

        key = (digest, start and start.digest, datamodule and checks.describe(datamodule))
        is_builtin = not datamodule or catalog.is_builtin("datamodule", datamodule.name)
        if datamodule and is_builtin:
            if (notes := once(datamodule, key, True, lambda: build().notes)) is None:
                return
            self.notes |= dict.fromkeys(notes)
        if not imodel or ("task", "imodel") in broken or "imodel" in resolved.replaced:
            return
        # The setup of a user's datamodule may be slow, so it is asked only about a doubtful name.
        formulas = tuple(resolved.formulas())
        if datamodule and formulas and (is_builtin or not names_only_known(resolved)):
            once(imodel, (key, formulas), False, lambda: checks.try_links(resolved, build))
        settings, is_ours = resolved.settings, checks.is_all_builtin(imodel)
        patterns = [checks.group_patterns(imodel), settings.freeze, settings.reinit]
        if is_ours or start or any(patterns):
            model = checks.describe(imodel, without=FACTORY_KINDS), json.dumps(patterns)
            check = functools.partial(checks.try_imodel, resolved, build, start)
            once(imodel, (key, model), is_ours and is_builtin, check)


def _check_folder(written: str) -> None:
    if re.match(r"[A-Za-z][\w+.-]+://", written):
        raise ValueError(
            f'"{written}" is an address, and runs need a folder with locks and renames. '
            "Train into a local or mounted folder, and copy that."
        )
    save_dir = Path(written).expanduser()
    nearest = next(path for path in (save_dir, *save_dir.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise ValueError(f"{nearest} is a file, not a folder.")
