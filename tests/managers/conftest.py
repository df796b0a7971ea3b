"""A study of a script, and a stand-in container engine on a private socket."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def script(lab, monkeypatch):
    """Writes train.py, and makes the lab's study run it. Returns the manager's config."""
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    del lab.config["root"]["config"]["data_path"]

    def write(source, **config):
        """`source` is its text, or the name of a file in scripts/."""
        is_name = source.endswith(".py")
        text = (Path(__file__).parent / "scripts" / source).read_text() if is_name else source
        Path("train.py").write_text(text)
        config = {
            "command": ["python", "train.py"],
            "metrics": {"val_loss": "val loss ([0-9.]+)"},
        } | config
        lab.task.clear()
        lab.task["manager"] = {"_name": "command", "config": config}
        return config

    return write


class Engine:
    def __init__(self, home):
        self.home = home

    def image(self, name, source):
        """An image whose /train is this Python source."""
        train = self.home / "images" / name / "train"
        train.parent.mkdir(exist_ok=True)
        train.write_text(source if source.startswith("#!") else f"#!/usr/bin/env python3\n{source}")
        train.chmod(0o755)
        return train.parent

    @property
    def containers(self):
        """The process id of each container that exists."""
        return [file.read_text() for file in (self.home / "containers").iterdir()]

    @property
    def created(self):
        return list(map(json.loads, (self.home / "created.jsonl").read_text().splitlines()))


@pytest.fixture
def engine(monkeypatch):
    pytest.importorskip("docker")
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("the stand-in engine needs Linux's user and mount namespaces")
    with tempfile.TemporaryDirectory() as scratch:  # pytest's paths are too long for a socket
        home = Path(scratch)
        for name in ("images", "containers", "roots"):
            (home / name).mkdir()
        (home / "created.jsonl").touch()
        (home / "version").write_text("Engine 24.0.7")
        for name in ("DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("DOCKER_HOST", f"unix://{home}/sock")
        monkeypatch.setenv("DOCKER_CONFIG", scratch)
        command = [sys.executable, Path(__file__).with_name("stand_in_engine.py"), home]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout.readline() == b"ready\n"
                yield Engine(home)
            finally:
                server.terminate()
