"""Each group's winner in one stage, and what the runs of a later stage take from it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlk.config import Plan, PlannedRun, is_lineage
from dlk.errors import ConfigError, Diagnostic
from dlk.execute.build import Start
from dlk.prepare import protocol
from dlk.prepare.origins import Origins
from dlk.prepare.project import Project
from dlk.process import devices
from dlk.report import leaderboard, verdict
from dlk.report.ranking import Setting
from dlk.runs import identity
from dlk.runs.grouping import SEED, disagree, group, seed_of, setting_digest, token
from dlk.runs.record import Record
from dlk.runs.store import StoredRun
from dlk.sweep.search.base import Candidates
from dlk.weights.locate import refuse_if_cleaned

_ENDED = ("done", "pruned", "failed", "diverged")


@dataclass(frozen=True)
class Winner:
    runs: list[PlannedRun]
    """Its replicates, as this command planned them."""
    finished: list[StoredRun]
    """All its replicates that are done. The first stands for the setting."""
    lineage: list[dict[str, Any]]
    """The `follows` of the runs that go on from it."""
    outdone_by: str | None = None
    """A better run of its group that the stage's folder holds, and this command does not."""

    def source(self, run: PlannedRun | Record) -> StoredRun:
        """The replicate to start from. With another seed, it is still one of the same fold."""
        wanted = _pooled(run)

        def likeness(replicate: StoredRun) -> tuple[int, bool]:
            theirs = _pooled(replicate.record)
            same = {path for path in wanted if wanted[path] == theirs.get(path)}
            return len(same - {SEED}), SEED in same

        return max(self.finished, key=likeness)


@dataclass(frozen=True)
class Undecided:
    group: dict[str, Any]
    reason: str
    is_fault: bool = False
    """Whether training the rest of its runs would not help."""


def decide(stage: str, groups: Sequence[Candidates]) -> list[Winner | Undecided]:
    """Each group's winner by the leaderboard, among the settings that this command plans."""
    jobs = [job for candidates in groups for job in candidates.planned]
    if not jobs:
        return [Undecided(candidates.group, "it has no runs yet") for candidates in groups]
    save_dir = jobs[0].spec.save_dir
    board = leaderboard.load(save_dir)
    places = {run.name: (run, setting) for setting in board.settings for run in setting.runs}
    best = {token(each.group): each.best for each in board.groups}
    return [_decide(stage, each, places, best.get(token(each.group))) for each in groups]


def _decide(
    stage: str,
    candidates: Candidates,
    places: Mapping[str, tuple[StoredRun, Setting]],
    overall: Setting | None,
) -> Winner | Undecided:
    jobs = {job.name: job for job in candidates.planned}
    ours = [
        places[name]
        for name, job in jobs.items()
        if name in places
        and job not in candidates.pending
        and identity.compare(places[name][0].record, job.spec) is identity.Relation.SAME
    ]
    if unfinished := len(jobs) - sum(run.state in _ENDED for run, _ in ours):
        return Undecided(
            candidates.group, f"{unfinished} of its {len(jobs)} runs have yet to finish"
        )
    if not candidates.is_complete or not ours:
        return Undecided(candidates.group, "its search has more runs to go")
    runs = [run for setting in dict.fromkeys(s for _, s in ours) for run in setting.runs]
    board = leaderboard.rank(runs[0].folder.save_dir, sorted(runs, key=lambda r: r.name), [])
    if not any(setting.state == "done" for setting in board.settings):
        return Undecided(candidates.group, "none of its runs is done", True)
    if board.best is None:
        return Undecided(candidates.group, verdict.why_no_winner(board)[0], True)
    own = [run for run in board.best.runs if run.name in jobs]
    if lost := [r.name for r in own if r.state != "done" or (board.best.score and r.score is None)]:
        reason = f"its best setting has no result from {lost[0]}, so its lead may be luck"
        return Undecided(candidates.group, reason, True)
    spec = jobs[own[0].name].spec
    is_budget_tuned = len({token(identity.budget(job.spec)) for job in jobs.values()}) > 1
    digest = setting_digest(spec, with_budget=is_budget_tuned)
    is_outdone = overall is not None and not any(run.name in jobs for run in overall.runs)
    winning = {run.name for run in own}
    planned = [run for job, run in candidates.planned.items() if job.name in winning]
    return Winner(
        [run for run in candidates.every_run if token(run.tuned) == token(planned[0].tuned)]
        or planned,
        list(board.best.counted.values()),
        [*spec.follows, {"stage": stage, "group": group(spec), "setting": digest}],
        overall.first.name if overall and is_outdone else None,
    )


def is_displaced(record: Record, winners: Sequence[Winner]) -> bool:
    """Whether a stored run followed from a setting whose group now has another winner.

    One from before the study had these groups is left for the group that adopts it.
    """
    now = [winner.lineage[-1] for winner in winners]
    for then in record.follows if is_lineage(record.follows) else ():
        rivals = [
            each["setting"]
            for each in now
            if each["stage"] == then["stage"]
            and each["group"].keys() <= then["group"].keys()
            and not disagree(each["group"], then["group"])
        ]
        if rivals and then["setting"] not in rivals:
            return True
    return False


class StageInputs(Origins):
    """What a later stage's runs take from the winners before them: lineage and weights."""

    def __init__(self, project: Project, plan: Plan, winners: Sequence[Winner]) -> None:
        super().__init__(project, plan)
        assert plan.stage
        self.stage, self.winners = plan.stage, winners
        self._by_runs = {id(winner.runs): winner for winner in winners}
        self._digests: dict[Path, str] = {}
        self._unstated = protocol.unstated_weights(project.plan, self.stage)

    def follows(self, run: PlannedRun) -> list[dict[str, Any]]:
        return self._by_runs[id(run.follows)].lineage

    def start(self, run: PlannedRun) -> Start | None:
        winner = self._by_runs[id(run.follows)]
        file = self._weights(winner, run)
        return self.project.builder.start(file, run.root) if file else self.project.start

    def supersedes(self, record: Record) -> bool:
        """Whether a stored run came from another winner, or from other weights of this one."""
        if not record.follows or not is_lineage(record.follows):
            return False
        last = record.follows[-1]
        if last["stage"] != self.stage.follows or is_displaced(record, self.winners):
            return True
        winner = next((each for each in self.winners if each.lineage[-1] == last), None)
        if winner is None:
            return False
        if not (file := self._weights(winner, record)):
            return record.hashes.get("weights") != getattr(self.project.start, "digest", None)
        if file not in self._digests:
            with devices.one_thread():
                self._digests[file] = self.project.builder.start(file, winner.runs[0].root).digest
        return record.hashes.get("weights") != self._digests[file]

    def _weights(self, winner: Winner, run: PlannedRun | Record) -> Path | None:
        if not self.stage.takes_weights:
            return None
        file = winner.source(run).folder.checkpoint("best")
        is_needed = self.stage.states_weights or has_weights(self.project, winner.runs[0])
        if not file.exists() and is_needed:
            refuse_if_cleaned(file)
            message = f"{self.stage} starts from {file}, which is not there."
            hint = "Train that run anew with --only and --restart, or add _weights: false."
            raise ConfigError(Diagnostic(message, self.stage.node.place, hint))
        if file.exists() and self._unstated:  # a script's checkpoint, which no check could foresee
            raise ConfigError(*self._unstated)
        return file if file.exists() else None


def has_weights(project: Project, run: PlannedRun) -> bool:
    """Whether dlk knows the run to leave a checkpoint. A script or a function need not."""
    resolved = project.builder.resolver.resolve(run.root)
    hooks = resolved.hooks("manager")
    return bool(hooks.needs_imodel or hooks.hash_start)


def _pooled(run: PlannedRun | Record) -> dict[str, Hashable]:
    seed = seed_of(run) if isinstance(run, Record) else run.root["config"].get("seed", 0)
    keys = (key for key, role in run.roles.items() if role == "pooled")
    return {run.paths[key]: token(run.params[key]) for key in keys} | {SEED: token(seed)}
