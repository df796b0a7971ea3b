"""What a run goes on from: the command's `--ckpt`, or the winner of an earlier stage."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable
from typing import Any

from dlk.config import Plan, PlannedRun
from dlk.errors import ConfigError
from dlk.execute import build
from dlk.execute.build import Start
from dlk.prepare import checks
from dlk.prepare.project import Project
from dlk.registry import catalog
from dlk.registry.component import FACTORY_KINDS
from dlk.registry.resolved import ResolvedConfig
from dlk.runs.folder import RunFolder
from dlk.runs.record import Record


class Origins:
    """Those of a study without stages, or of its first stage."""

    def __init__(self, project: Project, plan: Plan) -> None:
        self.project, self.plan = project, plan

    def start(self, run: PlannedRun) -> Start | None:
        return self.project.start

    def sources(self, run: PlannedRun) -> list[dict[str, Any]]:
        """The roots of the runs that its starting weights may come from, where dlk knows them."""
        if self.plan.stage and self.plan.stage.takes_weights:
            return [parent.root for parent in run.follows]
        return self._ckpt_sources

    @functools.cached_property
    def _ckpt_sources(self) -> list[dict[str, Any]]:
        with contextlib.suppress(ConfigError, KeyError):
            if start := self.project.start:
                return [(RunFolder(start.path.parent.parent).read_config() or {})["root"]]
        return []

    def follows(self, run: PlannedRun) -> list[dict[str, Any]]:
        """Its record's `follows`. A run's config.json keeps them while it keeps its weights."""
        is_as_saved = self.project.ckpt == self.project.saved_ckpt
        return list(self.plan.saved.get("follows", ())) if is_as_saved else []

    def supersedes(self, record: Record) -> bool:
        """Whether a stored run went on from something that these runs no longer do."""
        return False


class StandIns(Origins):
    """To check a later stage before its winners exist: untrained models lend their shapes."""

    def __init__(self, project: Project, plan: Plan) -> None:
        super().__init__(project, plan)
        self._takes_weights = {stage.name: stage.takes_weights for stage in project.plan.stages}
        self._made: dict[Hashable, Start] = {}

    def start(self, run: PlannedRun) -> Start | None:
        if not (run.follows and self._takes_weights.get(run.stage or "")):
            return self.project.start
        parent, resolver = run.follows[0], self.project.builder.resolver
        before, after = resolver.resolve(parent.root), resolver.resolve(run.root)
        datamodule = before.parts.get("datamodule")
        is_builtin = not datamodule or catalog.is_builtin("datamodule", datamodule.name)
        can_build = "imodel" in before.parts and "imodel" in after.parts and not before.replaced
        if not can_build or before.faults or before.hooks("manager").hash_start:
            return None
        if _shapes(before) == _shapes(after) and not after.settings.reinit:
            return None
        if not is_builtin and any("facts" in c.supplied.values() for c in before.components()):
            return None
        earlier = self.start(parent)
        key = _shapes(before), earlier.digest if earlier else None
        if key not in self._made:
            from dlk.weights.start import UntrainedWeights

            facts = None
            if datamodule and is_builtin:
                data, fitted = (
                    self.project.builder.data(parent.root),
                    earlier.facts if earlier else None,
                )
                facts = build.facts_of(build.build_datamodule(before, data, fitted))
            make = functools.partial(_tensors, before, facts)
            self._made[key] = UntrainedWeights(before.save_dir, repr(key), make, facts)
        return self._made[key]


def _shapes(resolved: ResolvedConfig) -> Hashable:
    """Equal for runs whose weights are sure to fit each other."""
    parts = (resolved.parts[part] for part in ("datamodule", "imodel") if part in resolved.parts)
    described = [checks.describe(part, without=FACTORY_KINDS) for part in parts]
    return resolved.settings.data_path, *described


def _tensors(resolved: ResolvedConfig, facts: Any) -> dict[str, Any] | None:
    try:
        return dict(build.build_imodel(resolved, lambda: facts).state_dict())
    except Exception:  # its own runs will report that
        return None
