"""`dlk-train --against A`: train pairs of seeds, one at a time, until there is a verdict."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from dlk.cli.compare import show
from dlk.config import Plan, save_dir_of
from dlk.errors import ConfigError, Diagnostic, SweepFailed
from dlk.process import signals
from dlk.report.comparison import Contrast, Differences, Side
from dlk.runs.folder import list_folders
from dlk.runs.grouping import SEED, pooled_values, replicate_key, token
from dlk.runs.plan import study_dir
from dlk.runs.record import Record
from dlk.runs.spec import Job, RunResult
from dlk.sweep.launchers.base import Task
from dlk.sweep.queue import JobQueue
from dlk.sweep.search.race import Race
from dlk.sweep.sweep import Sweep
from dlk.train import Train, make_sweep
from dlk.usercode.ledger import sharing_ledger

MakeTrain = Callable[[Sequence[str]], Train]
"""Makes the command's `Train`, with further overrides."""


def train_against(
    sweep: Sweep, baseline: Side, margin: float | None, *, same_validation: bool, as_json: bool
) -> None:
    """Train until there is a verdict, and print it. Raises `SweepFailed` if that was cut short."""
    pairs = PairQueue(sweep, baseline, margin, same_validation)
    try:
        sweep.run(pairs)
    except SweepFailed as failure:
        pairs.problem = failure.summary
    if contrast := pairs.contrast():
        again = shlex.join(["dlk", "compare", baseline.label, pairs.folder])
        sweep.view.say(f"To see the diff: {again}")
        show(contrast, as_json=as_json)
    if pairs.problem or not contrast:
        raise SweepFailed(pairs.problem or f"{pairs.folder} has no run with a score.")


@contextlib.contextmanager
def sweep_beside(baseline: Side, make_train: MakeTrain) -> Iterator[Sweep]:
    """The study's sweep. If A lies in the study's save_dir, each edit gets a folder beside it."""
    train = make_train([])
    plan = train._dlk.project.plan
    _refuse_several_settings(plan, baseline.first.record)
    home = Path(save_dir_of(plan.runs[0].root)).expanduser().resolve()
    theirs, pattern = baseline.first.folder.save_dir.resolve(), rf"{re.escape(home.name)}-edit\d+"
    edits = [f.path for f in list_folders(home.parent) if re.fullmatch(pattern, f.name)]

    def train_in(folder: Path) -> Train:
        return make_train([f"root.config.save_dir={json.dumps(os.path.relpath(folder))}"])

    if theirs in (home, *edits):
        number = max((int(path.name.rpartition("edit")[2]) for path in edits), default=0)
        last, home, sweep = Path(f"{home}-edit{number}"), Path(f"{home}-edit{number + 1}"), None
        with contextlib.suppress(ConfigError):  # the last folder holds another edit
            sweep = _grid(train_in(last)) if number and last != theirs else None
        if sweep and any(job.is_finished or job.seen_attempts for job in sweep.jobs):
            yield sweep
            return
        train = train_in(home)
    with sharing_ledger(study_dir(theirs), home):
        yield _grid(train)


def _grid(train: Train) -> Sweep:
    sweep = make_sweep(train)
    assert isinstance(sweep, Sweep)
    if isinstance(sweep.search, Race):  # here the verdict chooses the seeds
        sweep.search = sweep.search.entrants
    return sweep


def _refuse_several_settings(plan: Plan, baseline: Record) -> None:
    settings = {token(run.tuned | run.group) for run in plan.runs}
    if len(settings) == 1 and not plan.sampler and not plan.stage:
        return
    first = plan.runs[0]
    values = {key: baseline.params.get(key, v) for key, v in (first.group | first.tuned).items()}
    words = [f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in values.items()]
    words += ["_sampler=null"] * bool(plan.sampler) + ["_stages=null"] * bool(plan.stage)
    hint = f"To try the edit on the same setting, add: {shlex.join(words)}"
    raise ConfigError(Diagnostic("--against needs a study of one setting.", hint=hint))


class PairQueue(JobQueue):
    """The study's runs, one at a time, each after its partner in A, until the verdict is in."""

    def __init__(
        self, sweep: Sweep, baseline: Side, margin: float | None, same_validation: bool
    ) -> None:
        super().__init__(sweep.jobs, ())
        self._sweep, self._a = sweep, baseline
        self._margin, self._same_validation = margin, same_validation
        self.folder = os.path.relpath(sweep.jobs[0].spec.save_dir)
        self.problem = ""
        """Why it stopped short, if it did."""
        self._is_busy, self._done = False, [job for job in sweep.jobs if job.is_finished]
        # The order follows from what exists, never from a score, which would bias the test.
        self._left = sorted(sweep.jobs, key=lambda j: (not self._has_partner(j), not j.is_finished))
        first = self._left[0]
        inputs = {name: each for name, each in first.spec.inputs.items() if os.path.exists(name)}
        partner = baseline.runs.get(replicate_key(first.spec), baseline.first)
        Differences(partner.record, first.new_record(reads={"inputs": inputs})).refuse_other_scores(
            f"{baseline.label} and {self.folder}", same_validation=same_validation
        )
        self._look()

    @property
    def waiting(self) -> int:
        return sum(not job.is_finished for job in self._left)

    def contrast(self) -> Contrast | None:
        """The comparison as the folders stand, once the study has a run with a score."""
        if not self._done or not (b := Side.around(self._done[0].folder, self.folder)).runs:
            return None
        return Contrast(self._a, b, self._margin, same_validation=self._same_validation)

    def take(self) -> Task | None:
        while self._left and not self._is_busy:
            job = self._left.pop(0)
            if not self._has_partner(job) and not self._train_partner(job):
                self._left = []
            elif job.is_finished:
                self._look()
            else:
                self._is_busy = True
                return (job,)
        return None

    def tell(self, job: Job, result: RunResult) -> None:
        self._is_busy = False
        if result.state == "done":
            self._done.append(job)
            self._look()
        else:
            self._left = []

    def _look(self) -> None:
        try:
            is_over = (contrast := self.contrast()) and contrast.is_settled
        except ConfigError:  # the sides read other data, which the command's last look reports
            is_over = True
        if is_over:
            self._left = []

    def _has_partner(self, job: Job) -> bool:
        return replicate_key(job.spec) in self._a.runs

    def _train_partner(self, job: Job) -> bool:
        """Train A's run of this replicate, in a new Python, which today's code has not touched."""
        spec, example = job.spec, self._a.first.folder
        values = {SEED: spec.seed, **pooled_values(spec), "config.save_dir": str(example.save_dir)}
        words = [f"root.{path}={json.dumps(value)}" for path, value in values.items()]
        if launcher := self._sweep.plan.launcher:
            block = {"_name": launcher.name, "config": launcher.config}
            words.append(f"_launcher={json.dumps(block)}")
        self._sweep.view.say(f"{self._a.label} lacks {job.name}: training it from its stored code")
        code, said = _run_command(["train", str(example.config_file), "--stored-code", *words])
        if code in (128 + signal.SIGINT, 128 + signal.SIGTERM):
            signals.request(code - 128)
        self._a = Side.around(example, self._a.label)
        if not self._has_partner(job):
            causes = [line for line in said.splitlines() if code == 2 or "failed" in line]
            self.problem = " ".join([f"{self._a.label} could not train {job.name}.", *causes[:1]])
        return not self.problem


def _run_command(words: Sequence[str]) -> tuple[int, str]:
    """Run `dlk`, and pass on a signal. Returns its exit code, and what it said on stderr."""
    command = [sys.executable, "-P", "-m", "dlk", *words]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, errors="replace"
    ) as process:
        is_told = False
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                said = process.communicate(timeout=0.2)[1]
                return process.returncode, said
            if signals.received() and not is_told:
                is_told = True
                process.terminate()
