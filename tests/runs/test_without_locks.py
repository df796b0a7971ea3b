"""A file system whose `flock` gives ENOSYS, as some mounts of Lustre do; here a mock."""

import errno
import fcntl
import inspect
import os
import socket
from pathlib import Path

import filelock
import pytest

pytestmark = pytest.mark.filterwarnings("ignore:flock not supported")
HAS_MARKERS = "fallback_to_soft" in inspect.signature(filelock.FileLock.__init__).parameters


@pytest.fixture
def study(sweep_on, lab, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    sweep_on("inline").count([0])
    monkeypatch.setattr(fcntl, "flock", refuse)
    return lab.write()


@pytest.mark.skipif(not HAS_MARKERS, reason="this filelock leaves no markers")
def test_the_marker_of_a_run_killed_on_another_machine_is_named(lab, study, monkeypatch):
    Path("runs/x0").mkdir(parents=True)
    if (child := os.fork()) == 0:
        monkeypatch.setattr(socket, "gethostname", lambda: "node7")
        lock = filelock.FileLock("runs/x0/.lock")
        os._exit(not lock.acquire())
    assert os.waitpid(child, 0)[1] == 0

    assert "may have been killed. If so, delete runs/x0/.lock." in lab.dlk("train", study).err
    Path("runs/x0/.lock").unlink()
    assert "x0: done" in lab.dlk("train", study).err


@pytest.mark.skipif(HAS_MARKERS, reason="this filelock leaves markers")
def test_without_markers_the_run_fails_with_the_cause(lab, study):
    result = lab.dlk("train", study)
    assert result.code == 1
    assert "this file system has no locks" in result.err


def test_a_real_lock_is_no_marker(tmp_path):
    from dlk.runs.folder import RunFolder

    with RunFolder(tmp_path).locked():
        assert RunFolder(tmp_path).lock_marker() is None
