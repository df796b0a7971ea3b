"""Which of a sweep's runs begin alike, and how many steps that saves."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from dlk.execute.build import Builder
from dlk.registry import catalog
from dlk.registry.component import Component
from dlk.registry.hooks import package_of
from dlk.registry.resolved import ResolvedConfig
from dlk.registry.schema import schema_of
from dlk.runs.folder import RunFolder
from dlk.runs.matching import Matcher
from dlk.runs.spec import Job
from dlk.share.points import best_point, read_points, read_status
from dlk.share.schedules import Schedule, in_order, is_stopper, split, trunks

_MOST_MEMBERS = 128
"""The largest family, as each member is compared with each."""
_HARMLESS = {
    *("max_epochs", "max_steps", "checkpoint_steps", "itersize", "accelerator", "precision"),
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "deterministic"),
    *("check_val_every_n_epoch", "val_check_interval", "num_sanity_val_steps", "log_every_n_steps"),
    *("limit_train_batches", "limit_val_batches", "limit_test_batches"),
    *("enable_progress_bar", "enable_model_summary", "ignore_state"),
}


class BranchFamily:
    """Unfinished runs that differ in their schedules alone, the longest first."""

    def __init__(
        self, members: dict[Job, Schedule], key: str, source_runs: list[RunFolder]
    ) -> None:
        self.jobs = sorted(members, key=lambda job: in_order(members[job]))
        self.schedules = {job.name: members[job] for job in self.jobs}
        self.source_runs = [
            *(job.folder for job in self.jobs),
            *(d for d in source_runs if d.name not in self.schedules),
        ]
        spec = self.jobs[0].spec
        scripted = [source.digest for source in spec.code.others]
        imported = sorted({source.key for source in spec.code.certain()})
        versions = dict(spec.provenance.get("versions", {}))
        self.compatibility_key = [
            key,
            spec.threads,
            versions,
            scripted,
            imported,
            dict(spec.code.defined_in),
        ]
        stored = read_points(source_runs)
        points = (
            best_point(stored, schedule, self.compatibility_key)
            for schedule in self.schedules.values()
        )
        self.stored_steps = [point.step if point else 0 for point in points]
        """For each run, how far the points of earlier commands take it."""
        self._trunks: dict[Job, Job | None] = {}

    def trunk_of(self, job: Job) -> Job | None:
        """The run that `job` branches from: the first, until that has counted an epoch's steps."""
        if job == self.jobs[0]:
            return None
        if not self._trunks and (per_epoch := self.known_epoch()):
            found = trunks([*self.schedules.values()], self.stored_steps, per_epoch)
            places = zip(self.jobs, found, strict=True)
            self._trunks = {each: None if at is None else self.jobs[at] for each, (at, _) in places}
        return self._trunks.get(job, self.jobs[0])

    def known_epoch(self) -> int:
        return next(
            (s.per_epoch for s in map(read_status, self.source_runs) if s and s.per_epoch), 0
        )

    def steps(self, per_epoch: int) -> tuple[float, float]:
        """How many its runs have in all, and how many of those they take from others."""
        schedules = [*self.schedules.values()]
        found = zip(
            self.jobs,
            self.stored_steps,
            trunks(schedules, self.stored_steps, per_epoch),
            strict=True,
        )
        starts = [max(stored, step) for job, stored, (_, step) in found if not has_begun(job)]
        return sum(schedule.steps(per_epoch) for schedule in schedules), sum(starts)


def has_begun(job: Job) -> bool:
    return job.action == "resume" and job.folder.checkpoint("last").exists()


def families(jobs: Sequence[Job], builder: Builder, matcher: Matcher) -> list[BranchFamily]:
    """Group the jobs that may share steps, with each other or with a stored or a later run."""
    found: dict[Any, dict[Job, Schedule]] = defaultdict(dict)
    for job in jobs:
        if not job.is_finished and job.spec.values.get("task.manager._name") == "lightning":
            key, schedule = split(job.spec)
            found[job.spec.save_dir, key, job.spec.threads][job] = schedule
    stored: dict[Any, list[RunFolder]] = defaultdict(list)
    for store in {matcher.store(job.spec) for members in found.values() for job in members}:
        for name, record in store.records.items():
            folder = store.folder(name)
            is_sound = not record.changed_mid_run and not matcher.sets_aside(folder)
            if is_sound and folder.branches_dir.exists():
                stored[store.save_dir, split(record)[0]].append(folder)
    kept = []
    for (save_dir, key, _), members in found.items():
        job, schedule = next(iter(members.items()))
        source_runs = stored.get((save_dir, key), [])
        is_worth = len(set(members.values())) > 1 or source_runs or schedule.scheduler == "cooldown"
        if is_worth and _can_share(builder.resolver.resolve(job.spec.root)):
            pairs = list(members.items())
            for start in range(0, len(pairs), _MOST_MEMBERS):
                kept.append(
                    BranchFamily(dict(pairs[start : start + _MOST_MEMBERS]), key, source_runs)
                )
    return kept


def _can_share(resolved: ResolvedConfig) -> bool:
    """Whether the config lets a run branch. A logger, for one, would miss the beginning."""
    manager = resolved.parts["manager"]
    if any(c.templates or c.children for c in resolved.components() if c.kind == "scheduler"):
        return False  # only the run will know its rates
    parameters = schema_of(manager.target).parameters
    for name, value in manager.arguments.items():
        is_default = name in parameters and repr(value) == repr(parameters[name].default)
        if name not in _HARMLESS and not is_default:
            return False
    others = [child for child in manager.walk() if child is not manager]
    is_plain = not any(child.kind != "callback" or child.supplied for child in others)
    rest = [child for child in others if not is_stopper(child.name)]
    is_lightnings = any(package_of(child.target) == "lightning" for child in rest)
    return is_plain and not is_lightnings and len(others) - len(rest) < 2


def savings(found: Sequence[BranchFamily], builder: Builder) -> str:
    """How many steps these families share, as a sentence for `--dry-run`."""
    counted: dict[str, list[tuple[float, float]]] = defaultdict(list)
    unknown, stops, is_watched = 0, False, False
    for family in found:
        spec, schedules = family.jobs[0].spec, [*family.schedules.values()]
        resolved = builder.resolver.resolve(spec.root)
        if not schedules[0].scheduler and any(map(_is_given_the_budget, resolved.components())):
            continue
        unit, per_epoch = "steps", family.known_epoch() or _steps_per_epoch(family, builder)
        if not per_epoch and all(map(_counts_in_epochs, schedules)):
            unit, per_epoch = "epochs", max(int(1e5 / max(schedules[0].max_epochs, 1)), 100)
        steps, shared = family.steps(per_epoch) if per_epoch else (math.inf, 0)
        if steps == math.inf:
            unknown += len(family.jobs) * (len(family.jobs) > 1)
            continue
        scale = per_epoch if unit == "epochs" else 1
        counted[unit].append((steps / scale, shared / scale))
        stops |= any(schedule.patience < math.inf for schedule in schedules)
        is_watched |= bool(spec.code.sources())
    conditions = ["no run stops early"] * stops + ["your code allows it"] * is_watched
    sentences = []
    for unit, pairs in counted.items():
        total, saved = map(sum, zip(*pairs, strict=True))
        if round(saved):
            count, part = f"{saved:,.0f} of {total:,.0f} {unit}", f"{saved / total:.0%}"
            amount = f"{count} ({part})" if unit == "steps" else f"{part} of the steps ({count})"
            provided = f", if {' and '.join(conditions)}" if conditions else ""
            sentences.append(f"Shared beginnings save {amount}{provided}.")
    if unknown:
        sentences.append(f"{unknown:,} runs may share steps; how many shows once they train.")
    return " ".join(sentences)


def _is_given_the_budget(component: Component) -> bool:
    given = (key for name, key in component.supplied.items() if name not in component.arguments)
    return "total_steps" in given


def _counts_in_epochs(schedule: Schedule) -> bool:
    """Whether the length of an epoch has little say in where it parts from others."""
    arguments = json.loads(schedule.arguments)
    has_steps = schedule.max_steps < math.inf or "at" in arguments or "total_steps" in arguments
    return schedule.max_epochs < math.inf and not has_steps


def _steps_per_epoch(family: BranchFamily, builder: Builder) -> int:
    """The optimizer steps of an epoch, or 0 if only the user's code can tell."""
    if all(schedule.max_epochs == math.inf for schedule in family.schedules.values()):
        return 1  # steps are all that is counted
    spec = family.jobs[0].spec
    parts = builder.resolver.resolve(spec.root).parts
    datamodule, manager = parts.get("datamodule"), parts["manager"]
    if not datamodule or not catalog.is_builtin("datamodule", datamodule.name):
        return 0
    built = builder.datamodule(spec.root, builder.data(spec.root), builder.start_of(spec))
    batches, limit = built.count_batches(), manager.arguments.get("limit_train_batches")
    if limit is not None:
        batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    return math.ceil(batches / int(manager.value("accumulate_grad_batches")))
