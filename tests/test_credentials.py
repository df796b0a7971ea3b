"""A credential reaches the code that needs it, and nothing that people pass around."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import dlk
from dlk import credentials
from dlk.config import load_plan
from dlk.errors import ConfigError

KEY = "made-up-key-0123456789"
MODULES = str(Path(__file__).parent / "registry" / "linked_modules.py")
SCRIPT = "import sys; print(sys.argv); print('{\"val_loss\": %d}' % len(sys.argv[2]))"


@pytest.fixture(autouse=True)
def forgotten(monkeypatch):
    monkeypatch.setattr(credentials, "_written", set())
    monkeypatch.setattr(credentials, "_supplied", set())
    monkeypatch.setattr(credentials, "_unfilled", {})


def holders(secret, folder="runs"):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {p.name for p in files if secret in str(p) or secret.encode() in p.read_bytes()}


@pytest.mark.parametrize(
    ("value", "hidden"),
    [
        ({"api-key": "abc", "HF_TOKEN": KEY}, {"api-key": "***", "HF_TOKEN": "***"}),
        ("postgresql://lab:p@ss@db/x", "postgresql://lab:***@db/x"),
        (f"https://db/x?a=1&token={KEY}&b=2", "https://db/x?a=1&token=***&b=2"),
        (["run", "--password", "abc", "x"], ["run", "--password", "***", "x"]),
        ([f"--wandb_key={KEY}"], ["--wandb_key=***"]),
        ({"model": "hf_" + "Ab1" * 11}, {"model": "***"}),
    ],
)
def test_a_credential_is_known_by_its_name_or_its_form(value, hidden):
    assert credentials.hide(value) == hidden


def test_other_values_stay_as_they_are():
    value = {
        "pad_token": "<|endoftext|>",
        "token": "cls",
        "max_tokens": "a1b2c3d4e5",
        "sort_key": "length_2024_descending",
        "api_key_file": "keys/2024.txt",
        "use_auth_token": True,
        "address": "http://db:8080/user@home",
        "password": "{secret:PASSWORD}",
        "_link": {"api_key": "imodel.key"},
    }
    assert credentials.hide(value) == value


@pytest.mark.parametrize("written", [KEY, "{secret:LAB_KEY}"])
def test_a_script_gets_its_key_and_a_new_key_is_the_same_run(lab, monkeypatch, written):
    monkeypatch.setenv("LAB_KEY", KEY)
    manager = {"command": [sys.executable, "-c", SCRIPT], "args": {"api_key": written}}
    lab.config["root"] = {
        "config": {"save_dir": "runs"},
        "task": {"manager": {"_name": "command", "config": manager}},
    }
    [run] = lab.train()
    assert run.metrics["val_loss"] == len(KEY)
    assert holders(KEY) == ({"config.json"} if written == KEY else set())
    assert written != KEY or not (run.path / "config.json").stat().st_mode & 0o077

    monkeypatch.delenv("LAB_KEY")
    assert not lab.train()[0].trained
    [again] = lab.train("manager.args.api_key=another-key-0123")
    assert (again.name, again.trained) == (run.name, False)


@pytest.mark.slow
@pytest.mark.parametrize("written", [KEY, "{secret:LAB_KEY}"])
def test_a_module_that_saves_and_prints_its_key_leaves_no_copy(lab, monkeypatch, written):
    monkeypatch.setenv("LAB_KEY", KEY)
    lab.config["_plugins"] = [MODULES]
    lab.config["root"] |= {"config": {"save_dir": "runs", "api_key": written}}
    lab.config["root"] |= {"_link": {"api_key": "imodel.note"}}
    lab.task["datamodule"] = {"_name": "linked_modules.Words"}
    lab.task["imodel"] = {"_name": "linked_modules.Bag", "config": {"size": 5}}
    lab.task["manager"]["logger"] = {"_name": "pytorch_lightning.loggers.CSVLogger"}
    done = lab.dlk("train", lab.write())
    assert done.code == 0 and KEY not in done.out + done.err
    assert "note: ***" in Path("runs/tiny/log.txt").read_text()
    assert list(Path("runs").rglob("hparams.yaml"))
    assert holders(KEY) == ({"config.json"} if written == KEY else set())
    assert dlk.load("runs").hparams.note == KEY


def test_a_key_that_is_quoted_or_given_to_a_program_leaves_no_copy(lab, monkeypatch):
    monkeypatch.setenv("LAB_KEY", f"{KEY}/like/a\\path")
    Path("sender.py").write_text(
        "import subprocess\n"
        "def send(key):\n"
        "    subprocess.run(['true', key])\n"
        "    raise ConnectionError(repr(key))\n"
    )
    manager = {"function": "sender.send", "args": {"key": "{secret:LAB_KEY}"}}
    lab.config["root"]["task"] = {"manager": {"_name": "function", "config": manager}}
    lab.config["root"]["config"] = {"save_dir": "runs"}
    done = lab.dlk("train", lab.write())
    assert "ConnectionError" in done.err and KEY not in done.err and not holders(KEY)


def test_an_unset_secret_is_refused_at_its_line(lab):
    lab.task["manager"] = {"_name": "command", "config": {"command": ["echo", "{secret:NO_KEY}"]}}
    del lab.task["imodel"], lab.task["datamodule"]
    done = lab.dlk("train", lab.write())
    assert done.code == 2 and "study.hjson:" in done.err and "NO_KEY" in done.err
    assert not Path("runs").exists()


def test_names_and_faults_show_no_credential():
    def plan(search, **more):
        return load_plan({"root": {"config": {"_search": search}}, **more})

    addresses = {"db": [f"pg://lab:{KEY}@one", f"pg://lab:{KEY}@two"]}
    for runs in (plan(addresses).runs, plan(addresses, _focus={"db": ""}).runs):
        assert KEY not in json.dumps([(run.name, run.params) for run in runs])
    with pytest.raises(ConfigError, match="differs only in a credential") as raised:
        plan({"api_key": [KEY, f"{KEY}2"]})
    assert KEY not in str(raised.value)


def test_a_pickle_for_a_cluster_leaves_its_credentials_to_the_environment(monkeypatch):
    monkeypatch.setenv("DLK_CREDENTIALS", "{}")
    credentials.remember(root := {"password": KEY})
    stored = credentials.masked(pickle.dumps(root))
    assert KEY.encode() not in stored
    assert pickle.loads(credentials.unmasked(stored)) == root
    monkeypatch.delenv("DLK_CREDENTIALS")
    with pytest.raises(credentials.MissingSecret):
        credentials.unmasked(stored)


@pytest.mark.parametrize("written", [KEY, "{secret:LAB_KEY}"])
def test_a_line_of_a_jobs_script_leaves_its_key_to_the_environment(monkeypatch, written):
    monkeypatch.setattr(os, "environ", {"LAB_KEY": KEY})
    line = credentials.masked_line(f"export WANDB_API_KEY={written}")
    command = ["/bin/sh", "-c", f"{line}; echo $WANDB_API_KEY"]
    assert (
        KEY not in line and subprocess.check_output(command, env=os.environ) == f"{KEY}\n".encode()
    )
    assert credentials.masked_line("module load cuda") == "module load cuda"


def test_a_subclass_reads_a_secret_that_no_file_gets(lab, monkeypatch):
    monkeypatch.setenv("LAB_KEY", KEY)
    seen = []

    class Remote(dlk.Train):
        def get_datamodule(self, config, data):
            seen.append(config["task"].pop("datamodule")["config"]["address"])
            return super().get_datamodule(config, data)

    lab.task["datamodule"] = {"_name": "remote", "config": {"address": "s3://{secret:LAB_KEY}/x"}}
    Remote(lab.config, workers=0).run()
    assert seen == [f"s3://{KEY}/x"]
    assert holders(KEY) <= {"test_credentials.py"}  # the copy of the subclass's file


@pytest.mark.parametrize("written", ["made/up/key.0123456789", "{secret:LAB_KEY}"])
def test_a_key_that_a_script_hands_to_a_program_is_not_taken_for_a_path(lab, monkeypatch, written):
    monkeypatch.setenv("LAB_KEY", "made/up/key.9876543210")
    script = SCRIPT + "; import subprocess; subprocess.run(['true', sys.argv[2]])"
    manager = {"command": [sys.executable, "-c", script], "args": {"api_key": written}}
    lab.config["root"] = {
        "config": {"save_dir": "runs"},
        "task": {"manager": {"_name": "command", "config": manager}},
    }
    lab.train()
    assert holders("made/up/key") <= {"config.json"}
