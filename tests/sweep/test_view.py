import io
import re
import sys

import pytest

from dlk.runs import recorder
from dlk.runs.folder import RunFolder
from dlk.runs.record import Record
from dlk.runs.spec import Job, RunSpec
from dlk.sweep import view
from dlk.sweep.queue import JobQueue


@pytest.fixture
def job(tmp_path):
    def make(name, state="running", loss=None):
        folder, record = RunFolder(tmp_path / name), Record(name=name, state=state)
        folder.path.mkdir()
        recorder.write(folder, record)
        if state == "running":
            folder.write_progress({"step": 5, "fraction": 0.5, "metric": 0.25})
        else:
            folder.write_metrics({"val_loss": loss})
        return Job(RunSpec(name, tmp_path), folder, "train" if state == "running" else "skip")

    return make


@pytest.fixture
def show(monkeypatch):
    """What the view writes, 80 columns wide, once the unfinished jobs have started."""

    def show(jobs, *, tty, under_way=None):
        screen = io.StringIO()
        screen.isatty = lambda: tty
        monkeypatch.setattr(sys, "stderr", screen)
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setenv("COLUMNS", "80")
        monkeypatch.setattr(view, "_PLAIN_STATUS_SECONDS", 0)
        source = JobQueue(jobs, [(job,) for job in jobs if not job.is_finished])
        shown = view.View(may_animate=True)
        with shown.showing(source):
            while task := source.take():
                shown.started(task)
            shown._polled -= 1
            shown.refresh(under_way)
            text = screen.getvalue()
        return re.sub(r"\x1b\[[\d;?]*\w", "", text) if tty else text

    return show


@pytest.mark.parametrize("tty", [True, False])
def test_a_run_pruned_by_an_earlier_command_is_neither_done_nor_the_best(job, show, tty):
    text = show([job("a", "pruned", 0.1), job("b", "done", 0.2), job("c")], tty=tty)
    assert "1 done, 1 running, 0 failed, 0 waiting, 1 pruned; about" in text
    assert "best so far: val_loss 0.2 (b)" in text
    assert "\x1b" not in text


def test_runs_in_a_clusters_queue_are_not_shown_as_running(job, show):
    first, second = job("first"), job("second")
    text = show([first, second], tty=False, under_way=[(second,)])
    assert "0 done, 1 running, 0 failed, 0 waiting, 1 queued; about" in text
    assert "second:" in text and "first:" not in text


@pytest.mark.parametrize("value", ["0.006788", "漢字" * 20])
def test_long_names_can_be_told_apart_at_80_columns(job, show, value):
    jobs = [job(f"lr={value}_dropout=0.0119_hidden=256_act=gelu_seed={seed}") for seed in (0, 1)]
    rows = [line for line in show(jobs, tty=True).splitlines() if "50%  val_loss 0.25" in line]
    assert [re.findall(r"seed=\d", row) for row in rows] == [["seed=0"], ["seed=1"]]
    assert all(row.startswith(f"lr={value[:8]}") and view.cell_len(row) <= 80 for row in rows)
