"""The `container` manager on a real Podman, with a private socket and storage, and no network."""

import io
import json
import os
import shutil
import signal
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path

import pytest

from dlk import SweepFailed

pytestmark = pytest.mark.slow
docker = pytest.importorskip("docker")

RUN = Path("runs/tiny")
REPORT = """echo '{"val_loss": 1}' >/output/metrics.json"""
SLEEPER = f"""
if [ -e /output/began ]; then {REPORT}; exit; fi
touch /output/began
trap 'echo saving; exit' TERM
echo asleep
sleep 600 & wait
"""
SETTINGS = {
    "CONTAINERS_CONF": """
        [containers]
        netns = "none"
        default_ulimits = []
        [engine]
        runtime = "runc"
        cgroup_manager = "cgroupfs"
        events_logger = "file"
        tmp_dir = "HOME/tmp"
    """,
    "CONTAINERS_STORAGE_CONF": """
        [storage]
        driver = "vfs"
        runroot = "HOME/run"
        graphroot = "HOME/store"
    """,
}


class Podman:
    def __init__(self, home):
        self.address, self.environment = f"unix://{home}/sock", dict(os.environ)
        for variable, text in SETTINGS.items():
            (home / variable).write_text(text.replace("HOME", str(home)))
            self.environment[variable] = str(home / variable)

    def run(self, *words, **options):
        command = ["podman", *words]
        return subprocess.run(command, env=self.environment, capture_output=True, **options)

    def image(self, name, source, user="0"):
        """An image of BusyBox, whose /train is this shell script."""
        busybox = Path(shutil.which("busybox")).read_bytes()
        files = {"bin/sh": busybox, "train": f"#!/bin/sh\n{source}\n".encode()}
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
            for path, content in files.items():
                entry = tarfile.TarInfo(path)
                entry.size, entry.mode = len(content), 0o755
                tar.addfile(entry, io.BytesIO(content))
            for program in ("cat", "id", "sleep", "touch"):
                entry = tarfile.TarInfo(f"bin/{program}")
                entry.type, entry.linkname = tarfile.SYMTYPE, "sh"
                tar.addfile(entry)
        words = ["import", f"--change=USER={user}", "-", f"localhost/{name}"]
        return self.run(*words, input=archive.getvalue(), timeout=60)

    @property
    def containers(self):
        return self.run("ps", "--all", "--quiet", "--no-trunc", text=True).stdout.split()


@pytest.fixture(scope="module")
def podman():
    if missing := [name for name in ("podman", "runc", "busybox") if not shutil.which(name)]:
        pytest.skip(f"{missing[0]} is not installed")
    # pytest's paths are too long for a socket.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        engine = Podman(Path(scratch))
        try:
            done = engine.image("trial", "true")
            trial = ["run", "--rm", "--pull=never", "localhost/trial", "/train"]
            done = done if done.returncode else engine.run(*trial, timeout=60)
        except subprocess.TimeoutExpired as error:
            pytest.skip(f"Podman cannot start a container here: {error}")
        if done.returncode:
            pytest.skip(f"Podman cannot start a container here: {done.stderr.decode().strip()}")
        command = ["podman", "system", "service", "--time=900", engine.address]
        with subprocess.Popen(command, env=engine.environment, stderr=subprocess.PIPE) as service:
            try:
                deadline = time.monotonic() + 60
                while not Path(scratch, "sock").exists():
                    if service.poll() is not None or time.monotonic() > deadline:
                        service.kill()
                        pytest.skip(f"Podman's service does not start: {service.stderr.read()}")
                    time.sleep(0.05)
                yield engine
            finally:
                engine.run("rm", "--all", "--force", "--time=0")
                service.terminate()


@pytest.fixture
def study(lab, podman, monkeypatch):
    """Makes the lab's study run a shell script in an image. Returns the manager's config."""
    for name in ("DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("DOCKER_HOST", podman.address)
    monkeypatch.setenv("DOCKER_CONFIG", str(lab.path))
    del lab.config["root"]["config"]["data_path"]

    def make(source, user="0", **config):
        assert not podman.image("trainer", source, user).returncode
        config["image"] = "localhost/trainer"
        lab.config["root"]["task"] = {"manager": {"_name": "container", "config": config}}
        return config

    return make


def test_a_sweep_gets_its_opts_as_typed_and_its_inputs_read_only(lab, podman, study):
    Path("a, folder").mkdir()
    Path("a, folder/inner.txt").write_text("documents")
    Path("top:ics.txt").write_text("topics")
    opts = {"q": 'it\'s "a=b" $(touch x); `y` \\ 中\n', "k": [1, 2.0, None], "a=b": {"c": True}}
    source = f"""
    printf %s "$2" >/output/args.json
    for file in /input/*/*; do cat $file >>/output/read; touch $file && exit 1; done
    {REPORT}
    """
    study(source, opts=opts, inputs={"topics": "top:ics.txt", "documents": "a, folder"})
    paths = {"topics": "/input/topics/top:ics.txt", "documents": "/input/documents"}
    for seed, run in enumerate(lab.train(search=["seed=[0,1]"])):
        given = json.loads((run.path / "output/args.json").read_text())
        assert given == {"inputs": paths, "opts": opts, "output": "/output", "seed": seed}
        assert (run.path / "output/read").read_text() == "documentstopics"
        assert run.metrics == {"val_loss": 1}
    assert not any(run.trained for run in lab.train(search=["seed=[0,1]"]))
    assert not podman.containers


def test_a_user_other_than_root_writes_its_output_under_another_command(lab, study):
    study(f'echo "$(id -u) $1" >/output/who; {REPORT}', user="1234", command="sh /train 'a b'")
    lab.train()
    assert (RUN / "output/who").read_text() == "1234 a b\n"


def test_a_non_zero_exit_fails_the_run_and_its_metrics_never_count(lab, podman, study):
    fails = rf"{REPORT}; printf '\033[31m[bold] \377\nno qrels\n'; exit 1"
    study(f"[ -e /output/began ] && exit; touch /output/began; {fails}")
    with pytest.raises(SweepFailed, match="exited with status 1: no qrels"):
        lab.train()
    assert "[bold] \\xff\nno qrels\n" in (RUN / "log.txt").read_text()
    with pytest.raises(SweepFailed, match=r"wrote no /output/metrics\.json"):
        lab.train()
    assert not podman.containers


def test_a_container_that_cannot_start_is_removed(lab, podman, study):
    study("", command="/absent")
    with pytest.raises(SweepFailed, match=r"engine failed: .*/absent"):
        lab.train()
    assert not podman.containers


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_logs_stream_and_no_signal_leaves_a_container_behind(lab, podman, study, signum):
    study(SLEEPER)
    process = lab.spawn("train", lab.write())
    assert "tiny | asleep\n" in process.stderr and len(podman.containers) == 1
    process.send_signal(signum)
    if signum == signal.SIGINT:
        assert process.wait() == 130 and not podman.containers
        assert "saving" in (RUN / "log.txt").read_text()
    lab.wait_for(lambda: time.sleep(0.5) or not podman.containers)
    assert lab.train()[0].state == "done"


def test_a_dead_attempts_container_is_removed_and_no_other(lab, podman, study):
    study(REPORT)
    for name in ("tiny", "other"):
        label = f"--label=dlk.run={Path('runs', name).resolve()}"
        left = podman.run("create", label, "localhost/trainer", "/train", text=True).stdout.strip()
    lab.train()
    assert podman.containers == [left]
    podman.run("rm", left)
