"""Which of a sweep's runs begin alike, and how many steps that saves."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from dlk.execute.build import Builder
from dlk.registry import catalog
from dlk.registry.blueprint import Blueprint
from dlk.registry.schema import schema_of
from dlk.runs.folder import RunFolder
from dlk.runs.matching import Matcher
from dlk.runs.spec import Job
from dlk.share.points import best_point, read_status
from dlk.share.timelines import Timeline, in_order, split, trunks

_MOST_MEMBERS = 128
"""Each is compared with each."""
_HARMLESS = {
    *("max_epochs", "max_steps", "checkpoint_steps", "itersize", "accelerator", "precision"),
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "deterministic"),
    *("check_val_every_n_epoch", "val_check_interval", "num_sanity_val_steps", "log_every_n_steps"),
    *("limit_train_batches", "limit_val_batches", "limit_test_batches"),
    *("enable_progress_bar", "enable_model_summary"),
}


class Family:
    """Unfinished runs that differ in their timelines alone, the longest first."""

    def __init__(self, members: dict[Job, Timeline], key: str, donors: list[RunFolder]) -> None:
        self.jobs = sorted(members, key=lambda job: in_order(members[job]))
        self.timelines = {job.name: members[job] for job in self.jobs}
        self._stored = donors
        self.donors = [
            *(job.folder for job in self.jobs),
            *(d for d in donors if d.name not in self.timelines),
        ]
        spec = self.jobs[0].spec
        scripted = [source.digest for source in spec.code.others]
        self.kin = [key, spec.threads, dict(spec.provenance.get("versions", {})), scripted]
        self._trunks: dict[Job, Job | None] = {}

    def trunk_of(self, job: Job) -> Job | None:
        """Until the first run has counted an epoch's steps, that is everyone's."""
        if job == self.jobs[0]:
            return None
        if not self._trunks and (per_epoch := self.known_epoch()):
            found = trunks([*self.timelines.values()], per_epoch)
            places = zip(self.jobs, found, strict=True)
            self._trunks = {each: None if at is None else self.jobs[at] for each, (at, _) in places}
        return self._trunks.get(job, self.jobs[0])

    def known_epoch(self) -> int:
        return next((s.per_epoch for s in map(read_status, self.donors) if s and s.per_epoch), 0)

    def steps(self, per_epoch: int) -> tuple[float, float]:
        """How many its runs have in all, and how many of those they take from others."""
        timelines = [*self.timelines.values()]
        starts: list[float] = []
        for job, timeline, (trunk, step) in zip(
            self.jobs, timelines, trunks(timelines, per_epoch), strict=True
        ):
            stored = best_point(self._stored, timeline, self.kin)
            is_ahead = trunk is not None and starts[trunk] < step
            start = max(stored.step if stored else 0, step if is_ahead else 0)
            starts.append(0 if has_begun(job) else start)
        return sum(timeline.steps(per_epoch) for timeline in timelines), sum(starts)


def has_begun(job: Job) -> bool:
    return job.action == "resume" and job.folder.checkpoint("last").exists()


def families(jobs: Sequence[Job], builder: Builder, matcher: Matcher) -> list[Family]:
    """Of the runs that may share something, with each other or with a stored or a later run."""
    found: dict[Any, dict[Job, Timeline]] = defaultdict(dict)
    for job in jobs:
        if not job.is_finished and job.spec.values.get("task.manager._name") == "lightning":
            key, timeline = split(job.spec)
            found[job.spec.save_dir, key, job.spec.threads][job] = timeline
    stored: dict[Any, list[RunFolder]] = defaultdict(list)
    for store in {matcher.store(job.spec) for members in found.values() for job in members}:
        for name, record in store.records.items():
            if store.folder(name).branches_dir.exists() and not matcher.sets_aside(
                store.folder(name)
            ):
                stored[store.save_dir, split(record)[0]].append(store.folder(name))
    kept = []
    for (save_dir, key, _), members in found.items():
        job, timeline = next(iter(members.items()))
        donors = stored.get((save_dir, key), [])
        is_worth = len(set(members.values())) > 1 or donors or timeline.scheduler == "cooldown"
        if is_worth and _can_share(builder.blueprints.of(job.spec.root)):
            pairs = list(members.items())
            for start in range(0, len(pairs), _MOST_MEMBERS):
                kept.append(Family(dict(pairs[start : start + _MOST_MEMBERS]), key, donors))
    return kept


def _can_share(blueprint: Blueprint) -> bool:
    """A logger, or a callback with files of its own, would miss the beginning."""
    manager = blueprint.parts["manager"]
    parameters = schema_of(manager.target).parameters
    for name, value in manager.arguments.items():
        is_default = name in parameters and repr(value) == repr(parameters[name].default)
        if name not in _HARMLESS and not is_default:
            return False
    others = [child for child in manager.walk() if child is not manager]
    is_plain = not any(child.kind != "callback" or child.supplied for child in others)
    is_lightnings = any(child.module.startswith("pytorch_lightning.") for child in others)
    return is_plain and not is_lightnings and sum(c.name == "early_stopping" for c in others) < 2


def savings(kin: Sequence[Family], builder: Builder) -> str:
    """A sentence for `--dry-run`."""
    total = saved = unknown = 0.0
    for family in kin:
        per_epoch = family.known_epoch() or _steps_per_epoch(family.jobs[0], builder)
        steps, shared = family.steps(per_epoch) if per_epoch else (math.inf, 0)
        if steps == math.inf:
            unknown += len(family.jobs) * (len(family.jobs) > 1)
        else:
            total, saved = total + steps, saved + shared
    sentences = []
    if saved:
        stops = any(t.patience < math.inf for family in kin for t in family.timelines.values())
        sentences.append(
            f"Shared beginnings save {saved:,.0f} of {total:,.0f} steps ({saved / total:.0%})"
            f"{', if no run stops early' * stops}."
        )
    if unknown:
        sentences.append(f"{unknown:,.0f} runs may share steps; how many shows once they train.")
    return " ".join(sentences)


def _steps_per_epoch(job: Job, builder: Builder) -> int:
    """0 if only the user's code can tell."""
    spec = job.spec
    parts = builder.blueprints.of(spec.root).parts
    if spec.values.get("task.manager.config.max_epochs") in (None, -1):
        return 1  # steps are all that is counted
    datamodule, manager = parts.get("datamodule"), parts["manager"]
    if not datamodule or not catalog.is_builtin("datamodule", datamodule.name):
        return 0
    if "limit_train_batches" in manager.arguments:
        return 0
    built = builder.datamodule(spec.root, builder.data(spec.root), builder.start_of(spec))
    return math.ceil(len(built.train_dataloader()) / int(manager.value("accumulate_grad_batches")))
