"""A study in stages: a sweep for each, planned from the winners of the one that it follows."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlk.config import PlannedRun, Stage, save_dir_of
from dlk.errors import ConfigError, Diagnostic, SweepFailed
from dlk.prepare import protocol
from dlk.prepare.origins import Origins, StandIns
from dlk.prepare.programs import ask_programs
from dlk.prepare.project import Project
from dlk.report.wording import counted
from dlk.runs.folder import REPLACED
from dlk.runs.grouping import token
from dlk.runs.matching import set_aside_if
from dlk.runs.plan import PlannedGroup, read_or_empty, write_groups, write_stages
from dlk.runs.spec import RunResult
from dlk.runs.store import RunStore
from dlk.sweep import adoption
from dlk.sweep.selection import needed, no_match, only_in, select
from dlk.sweep.sweep import Options, Sweep, check
from dlk.sweep.view import View
from dlk.sweep.winners import StageInputs, Undecided, Winner, decide, has_weights, is_displaced

MakeSweep = Callable[[Sequence[PlannedRun], Options, Origins], Sweep]


@dataclass
class StageSweep:
    """A stage, as far as the winners before it are known."""

    stage: Stage
    sweep: Sweep | None
    """None while no group can go on."""
    waiting: list[PlannedRun]
    """What stands in for the runs of the groups that cannot."""


class Stages:
    """A study's stages. Making one checks everything and writes nothing, and `run` trains."""

    def __init__(
        self,
        project: Project,
        get_data: Callable[[dict[str, Any]], Any],
        make: MakeSweep,
        options: Options,
    ) -> None:
        self.project, self.options = project, options
        self._get_data, self._make = get_data, make
        self._plan = plan = project.plan
        self.save_dir = Path(save_dir_of(plan.runs[0].root)).expanduser().absolute().parent
        self._view = View()
        self._outcomes: dict[str, list[Winner | Undecided]] = {}
        self._faults: list[str] = []
        self._warnings: dict[str, None] = {}
        first, *later = needed(plan, options.stage)
        self.steps = {first.name: self._check(first, later)}
        sweep = self.steps[first.name].sweep
        self.adopted = adoption.find(self.save_dir, sweep) if sweep else {}
        """The runs from before the study had stages, which `run` moves into the first."""
        for stage in later:
            self.steps[stage.name] = self._step(stage)
        steps = self.steps.values()
        is_empty = not any((step.sweep and step.sweep.jobs) or self.chosen(step) for step in steps)
        if is_empty and options.only is not None:
            sweeps = [step.sweep for step in steps if step.sweep]
            raise no_match(
                options.only, [job.name for each in sweeps for job in each.search.every_job]
            )

    @property
    def messages(self) -> list[str]:
        sweeps = [step.sweep for step in self.steps.values() if step.sweep]
        said = [*self._warnings, *(text for sweep in sweeps for text in sweep.messages)]
        return list(dict.fromkeys(said))

    def chosen(self, step: StageSweep) -> list[PlannedRun]:
        """The waiting runs that `--only` names."""
        return select(step.waiting, only_in(step.stage.name, self.options.only), may_miss=True)

    def run(self) -> list[RunResult]:
        """Train each stage. Raises `SweepFailed` at the end, if a run or a group failed."""
        self._view.say_once(self.messages)
        waiting = (run for step in self.steps.values() for run in self.chosen(step))
        ask_programs(self.project, [(run.root, run.place) for run in waiting])
        write_stages(self.save_dir, [stage.name for stage in self._plan.stages])
        if self.adopted:
            self._adopt()
        for step in self.steps.values():
            self._store_waiting(step)
        results: list[RunResult] = []
        changed: set[str | None] = {self._plan.stages[0].name} if self.adopted else set()
        for name, step in list(self.steps.items()):
            is_halted = self.options.fail_fast and any(r.state == "failed" for r in results)
            if step.stage.follows in changed and not is_halted:
                self._outcomes.pop(name, None)
                step = self.steps[name] = self._step_again(step.stage, results)
                changed.add(name)
            if is_halted:
                step = StageSweep(step.stage, None, self._plan.previews[name].runs)
            else:
                self._announce(step)
            if step.sweep:
                if not step.sweep.is_finished:
                    changed.add(name)
                results += self._train(step)
                self._settle(step.stage, step.sweep)
            results += [self._waiting(run) for run in self.chosen(step)]
        if self._faults or any(result.state == "failed" for result in results):
            raise SweepFailed.of(results, self._faults)
        return results

    def _adopt(self) -> None:
        first = self._plan.stages[0]
        adoption.move(self.save_dir, self.adopted)
        where = os.path.relpath(self.save_dir / first.name)
        self._view.say(f"Moved {counted(len(self.adopted), 'run')} of this sweep to {where}.")
        self.steps[first.name].sweep = self._first_sweep()

    def _first_sweep(self) -> Sweep:
        plan = self._plan
        return self._make(plan.runs, self._for(plan.stages[0]), Origins(self.project, plan))

    def _check(self, first: Stage, later: Sequence[Stage]) -> StageSweep:
        """Check every stage, and return the first."""
        faults: list[Diagnostic] = []
        try:
            sweep = self._first_sweep()
        except ConfigError as error:
            faults += error.faults
        for stage in later:
            preview = self._plan.previews[stage.name]
            origins = (Origins if faults else StandIns)(self.project, preview)
            try:
                runs = [*preview.runs, *self._plan.probes[stage.name]]
                warnings = check(origins, runs, self._get_data, self.options)
                self._warnings |= dict.fromkeys(str(each.as_warning()) for each in warnings)
            except ConfigError as error:
                if new := [fault for fault in error.faults if fault not in faults]:
                    faults += [*new, Diagnostic(f"That is in {stage}.", stage.node.place)]
            if not faults and any(has_weights(self.project, r.follows[0]) for r in preview.runs):
                faults += protocol.unstated_weights(self._plan, stage)
        if faults:
            raise ConfigError(*faults)
        return StageSweep(first, sweep, [])

    def _step(self, stage: Stage) -> StageSweep:
        assert stage.follows
        before = self.steps[stage.follows].sweep
        if before and stage.follows not in self._outcomes:
            self._outcomes[stage.follows] = self._decide(stage.follows, before)
        outcomes = self._outcomes.get(stage.follows, [])
        winners = [each for each in outcomes if isinstance(each, Winner)]
        decided = {token(winner.runs[0].group) for winner in winners}
        previews = self._plan.previews[stage.name].runs
        waiting = [run for run in previews if token(run.follows[0].group) not in decided]
        plan = before.plan.after(stage, [winner.runs for winner in winners]) if before else None
        if plan is None or not plan.runs:
            return StageSweep(stage, None, waiting)
        origins = StageInputs(self.project, plan, winners)
        return StageSweep(stage, self._make(plan.runs, self._for(stage), origins), waiting)

    def _step_again(self, stage: Stage, so_far: Sequence[RunResult]) -> StageSweep:
        try:
            return self._step(stage)
        except ConfigError as error:
            if not any(result.trained for result in so_far):
                raise
            self._view.say(str(error))
            self._faults.append(f"{stage} cannot start")
            return StageSweep(stage, None, self._plan.previews[stage.name].runs)

    def _decide(self, name: str, sweep: Sweep) -> list[Winner | Undecided]:
        outcomes = decide(name, sweep.candidates())
        for index, each in enumerate(outcomes):
            # Trying one more value from the command line must not undo the stages that followed.
            if not (isinstance(each, Winner) and each.outdone_by and each.runs[0].is_edited):
                continue
            followers = (r for store in self._after(name) for r in store.records.values())
            if any(is_displaced(record, [each]) for record in followers):
                reason = f"{each.outdone_by} is better than this command's runs, so it stays"
                outcomes[index] = Undecided(each.runs[0].group, reason)
        return outcomes

    def _settle(self, stage: Stage, sweep: Sweep) -> None:
        """Find the winners, and set aside at once all that followed from others."""
        if not any(each.follows == stage.name for each in self._plan.stages):
            return
        outcomes = self._outcomes[stage.name] = self._decide(stage.name, sweep)
        winners = [each for each in outcomes if isinstance(each, Winner)]
        for store in self._after(stage.name):
            folders = [
                store.folder(n) for n, r in store.records.items() if is_displaced(r, winners)
            ]
            if count := set_aside_if(folders, lambda record: is_displaced(record, winners)):
                where = os.path.relpath(store.save_dir / REPLACED)
                self._view.say(
                    f"{stage.name} has a new winner. What followed from the old one,"
                    f" {counted(count, 'run')}, is now in {where}."
                )

    def _after(self, name: str) -> Iterator[RunStore]:
        names = [stage.name for stage in self._plan.stages]
        for later in names[names.index(name) + 1 :]:
            store = RunStore(self.save_dir / later)
            store.read_new()
            yield store

    def _announce(self, step: StageSweep) -> None:
        stage, say = step.stage, self._view.say
        waiting = {token(run.follows[0].group) for run in self.chosen(step)}
        planned = step.sweep.plan.runs if step.sweep and stage.follows else []
        going_on = {token(run.follows[0].group) for run in planned}
        previews = self._plan.previews[stage.name].runs if stage.follows else []
        expected = {token(run.follows[0].group) for run in previews}
        unplanned = {token(run.follows[0].group) for run in step.waiting}
        if self.options.only is not None and not (waiting or step.sweep):
            return
        say(f"Stage {stage.name}")
        for each in self._outcomes.get(stage.follows or "", []):
            if isinstance(each, Winner):
                key, name = token(each.runs[0].group), f"{stage.follows}/{each.finished[0].name}"
                other = f", although {each.outdone_by} is better" if each.outdone_by else ""
                if stage.takes_weights and not each.finished[0].folder.checkpoint("best").exists():
                    other += ", with its values alone: it left no checkpoint"
                if key in going_on:
                    say(f"  goes on from {name}{other}")
                elif key in expected - unplanned:
                    say(f"  _exclude drops every run that would go on from {name}.")
            elif token(each.group) in waiting:
                which = ", ".join(f"{key}={value}" for key, value in each.group.items())
                text = f"waits for a winner of {stage.follows}{f' with {which}' if which else ''}"
                say(f"  {text}: {each.reason}.")
                if each.is_fault:
                    self._faults.append(f"{stage.name} {text}")
        if stage.follows and not expected:
            say("  has no runs for these variants.")
        elif stage.follows and stage.follows not in self._outcomes:
            say(f"  waits for {stage.follows}.")

    def _train(self, step: StageSweep) -> list[RunResult]:
        assert step.sweep
        step.sweep.view.said = self._view.said
        try:
            return step.sweep.run()
        except SweepFailed as failure:
            return failure.records
        finally:
            self._store_waiting(step)

    def _store_waiting(self, step: StageSweep) -> None:
        """Tell the reports which groups wait, so that what they hold does not pass for final."""
        if not step.waiting:
            return
        store = RunStore(self.save_dir / step.stage.name)
        store.read_new()
        waiting: dict[Hashable, PlannedGroup] = {}
        for run in step.waiting:
            waiting.setdefault(token(run.group), PlannedGroup(run.group)).runs.append(run.name)
        known = {token(each.group): each for each in read_or_empty(store.save_dir).groups.values()}
        # What is only tried out on the command line leaves the study's own results as they are.
        known = waiting | known if self._plan.runs[0].is_edited else known | waiting
        order = dict.fromkeys(token(r.group) for r in self._plan.previews[step.stage.name].runs)
        write_groups(store, [known[key] for key in order if key in known])

    def _waiting(self, run: PlannedRun) -> RunResult:
        path = self.save_dir / str(run.stage) / run.name
        return RunResult(run.name, "waiting", run.params, {}, path)

    def _for(self, stage: Stage) -> Options:
        """A stage's options. `--restart` with `--stage` spares the stages before that one."""
        options = self.options
        restart = options.restart and options.stage in (None, stage.name)
        return dataclasses.replace(options, only=only_in(stage.name, options.only), restart=restart)
