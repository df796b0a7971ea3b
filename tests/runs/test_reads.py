"""A run is what it read: each change of that is noticed, and nothing else is taken for one."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import dlk

WIDER = "--search", "manager.args.width=[1, 2]"


class Project:
    def __init__(self, lab, manager):
        self.lab, self.args = lab, {"width": 1}
        shutil.copy(Path(__file__).with_name("reader.py"), "reader.py")
        start = {"function": "reader.train", "command": [sys.executable, "reader.py"]}
        self.config = {manager: start[manager], "args": self.args}
        task = {"manager": {"_name": manager, "config": self.config}}
        lab.config["root"] = {"config": {"save_dir": "runs", "threads": 1}, "task": task}

    def train(self, *arguments, code=0, file="study.hjson"):
        done = self.lab.dlk("train", self.lab.write(file), "--workers", 1, *arguments)
        assert done.code == code, done.err
        return done.err

    def scores(self):
        """The scores of the finished runs, a stale one's in a list."""
        items = json.loads(self.lab.dlk("results", "runs", "--json", "--per-run").out)
        done = sorted((each for each in items if each["state"] == "done"), key=lambda e: e["name"])
        return [
            [e["metrics"]["val_loss"]] if e.get("stale") else e["metrics"]["val_loss"] for e in done
        ]

    def records(self):
        return [self.lab.record(file.parent) for file in sorted(Path().glob("runs/*/run.json"))]


@pytest.fixture
def project(lab, request):
    yield Project(lab, getattr(request, "param", "function"))
    sys.modules.pop("reader", None)


each_manager = pytest.mark.parametrize("project", ["function", "command"], indirect=True)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


CHILD = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'open(\"a.txt\")'])"
FORK = "pid = os.fork(); pid or (open('a.txt'), os._exit(0)); os.waitpid(pid, 0)"
ROUTES = {
    "an opened file": ("open('a.txt')", {"a.txt": "2"}),
    "a file that was missing": ("try: open('b.txt')\nexcept OSError: pass", {"b.txt": "2"}),
    "a listed folder": ("os.listdir('parts')", {"parts/new.txt": "2"}),
    "a new subfolder": ("os.listdir('parts')", {"parts/class/x.txt": "2"}),
    "a glob": ("list(Path('parts').glob('*.txt'))", {"parts/new.txt": "2"}),
    "the project's own folder": ("os.listdir(); open('a.txt')", {"b.txt": "2"}),
    "a module loaded by its path": ("import runpy; runpy.run_path('m.py')", {"m.py": "X = 2"}),
    "a file opened to read and write": ("open('a.txt', 'r+')", {"a.txt": "2"}),
    "a glob in a folder": ("import glob; glob.glob('*', root_dir='parts')", {"parts/b": "2"}),
    "a file that a program is given": ("os.system('wc a.txt'); open('a.txt')", {"a.txt": "2"}),
    "another Python": (CHILD, {"a.txt": "2"}),
    "a fork": (FORK, {"a.txt": "2"}),
}


@each_manager
@pytest.mark.parametrize("route", ROUTES)
def test_a_change_of_what_a_run_read_stops_the_command(project, route):
    write({"a.txt": "1", "parts/old.txt": "1", "m.py": "X = 1"})
    project.args["does"], changes = ROUTES[route]
    project.train()
    assert "0 runs to train" in project.train()
    write(changes)
    before = project.records()

    assert "has changed since" in project.train(*WIDER, code=2)
    assert project.records() == before


@each_manager
def test_a_path_in_a_parameter_counts_for_what_compiled_code_opens(project):
    write({"images/a.jpg": "1"})
    project.args["does"] = "images"
    Path("reader.py").write_text(Path("reader.py").read_text().replace("exec(does, names)", ""))
    project.train()
    write({"images/a.jpg": "2"})

    assert "images/ has changed" in project.train(code=2)


@each_manager
def test_a_variable_counts_by_its_hash(project, monkeypatch):
    project.args["does"] = "score = len(os.getenv('CORPUS', ''))"
    monkeypatch.setenv("CORPUS", "the-small-one")
    project.train()
    assert "the-small-one" not in str(project.records())
    monkeypatch.delenv("CORPUS")

    assert "$CORPUS has changed" in project.train(code=2)


def test_what_a_module_reads_as_it_is_imported_counts(project):
    write({"a.txt": "3"})
    Path("reader.py").write_text(Path("reader.py").read_text() + "A = Path('a.txt').read_text()\n")
    project.args["does"] = "import reader; score = reader.A"
    project.train()
    write({"a.txt": "5"})

    assert "a.txt has changed" in project.train(code=2)
    project.train("--restart-stale")
    assert project.scores() == [5]


@each_manager
def test_an_upgraded_package_stops_only_a_command_that_trains(project, monkeypatch, tmp_path):
    site = tmp_path / "env/site-packages"
    write({site / "kit.py": "", site / "the_kit-1.0.dist-info/RECORD": "kit.py,,\n"})
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    project.args["does"] = "import kit"
    project.train()
    (site / "the_kit-1.0.dist-info").rename(site / "the_kit-2.0.dist-info")
    os.utime(site, (0, 0))

    project.train()
    assert "the_kit (1.0 to 2.0) has changed" in project.train(*WIDER, code=2)
    project.train(*WIDER, "--accept-stale")
    assert project.scores() == [1, 0.5]


HARMLESS = """
import glob, tempfile
dict(os.environ), os.environ.copy(), list(os.environ.items()), os.listdir()
[os.getenv(name) for name in ("SLURM_JOB_ID", "HF_TOKEN", "TERM", "CUDA_VISIBLE_DEVICES")]
open("a.yaml"), open(Path.cwd() / "a.yaml"), open(".env"), open("token.txt")
glob.glob("parts/*.txt")
import sqlite3, zipfile
with sqlite3.connect("log.db") as log:
    log.execute(f"create table t{width} (x)")
os.path.exists("unpacked") or zipfile.ZipFile("a.zip").extractall("unpacked")
open("unpacked/a.txt")
open("log.txt", "a").write(str(width))
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "scratch").write_text(str(width)), Path(folder, "scratch").read_text()
def download():
    Path("parts/fetched.txt").write_text(str(os.getpid()))
Path("parts/fetched.txt").exists() or download()
open("parts/fetched.txt")
os.makedirs(os.environ["HF_HOME"] + "/hub", exist_ok=True)
open(os.environ["HF_HOME"] + "/hub/model", "a+").write("more")
"""


@each_manager
def test_there_are_no_false_alarms(project, monkeypatch, tmp_path_factory):
    write({"a.yaml": "1", "parts/a.txt": "1", ".env": "SIZE=1\nAPI_KEY=a", "token.txt": "a"})
    monkeypatch.setenv("HF_HOME", "hub")
    shutil.make_archive("a", "zip", "parts")
    project.args["does"] = HARMLESS
    project.train(*WIDER)
    for name in ("SLURM_JOB_ID", "HF_TOKEN", "TERM", "OTHER", "LESS"):
        monkeypatch.setenv(name, "7")
    write(
        {"a.yaml": "1", "notes.md": "", "parts/README": "", "hub/hub/model": "", "token.txt": "b"}
    )
    write({".env": "SIZE=1\nAPI_KEY=b"})
    moved = shutil.copytree(".", tmp_path_factory.mktemp("elsewhere") / "project")
    monkeypatch.chdir(moved)
    project.lab.path = moved
    project.train(*WIDER)
    os.remove("parts/fetched.txt")
    project.train("--search", "manager.args.width=[1, 2, 4]")

    assert project.scores() == [1, 0.5, 0.25]
    write({".env": "SIZE=2"})
    assert ".env has changed" in project.train(code=2)


def test_the_record_does_not_grow_with_the_files_and_misses_none(project):
    write({f"images/{folder}/{n}.jpg": "" for folder in range(20) for n in range(10)})
    project.args["does"] = "[open(f'images/{f}/{n}.jpg') for n in range(10) for f in range(20)]"
    project.train()
    [record] = project.records()
    assert list(record["reads"]["listings"]) == ["images/*/*.jpg"] and not record["reads"]["files"]
    write({"images/19/9.jpg": "other"})

    assert "images/*/*.jpg has changed" in project.train(code=2)


SAVE, RESUME = "Path('last.txt').write_text('1')", "Path('last.txt').exists() and open('last.txt')"
LEAKS = {
    "resuming": f"{RESUME}; {SAVE}",
    "renaming": f"{RESUME}; open('t', 'w'); os.replace('t', 'last.txt')",
    "in place": f"open('last.txt', 'r+').write('2') if width > 1 else {SAVE}",
    "from a run's folder": "[open(f) for f in Path('runs').glob('*/metrics.json')]",
}


@each_manager
@pytest.mark.parametrize("leak", LEAKS)
def test_a_file_of_another_run_fails_its_reader_at_each_attempt(project, leak):
    project.args["does"] = LEAKS[leak]
    assert "which the run width=1 wrote" in project.train(*WIDER, code=1)
    assert "failed: it read" in project.train(*WIDER, code=1)
    assert project.scores() == [1]


CACHING = """
def prepare_data():
    Path("cached").write_text(Path("a.txt").read_text())
os.path.exists("cached") or prepare_data()
score = Path("cached").read_text()
"""


def test_a_cache_does_not_hide_the_file_that_it_was_made_from(project):
    write({"a.txt": "2"})
    project.args["does"] = CACHING
    project.train(*WIDER)
    write({"a.txt": "8"})

    assert "since width=1, width=2 trained" in project.train(*WIDER, code=2)
    assert "a cache of an earlier a.txt" in project.train(*WIDER, "--restart-stale", code=1)
    os.remove("cached")
    project.train(*WIDER)
    assert project.scores() == [8, 4]


def test_a_run_that_is_killed_before_it_reports_has_recorded_its_reads(project):
    write({"a.txt": "2"})
    save = "open(next(Path('runs').glob('*/output')) / 'state', 'w')"
    project.args["does"] = f"open('a.txt'); {save}; os.kill(os.getpid(), 9)"
    project.train(code=1)
    write({"a.txt": "8"})

    assert "a.txt has changed" in project.train(code=2)


def test_what_torch_saves_is_seen_too(project):
    project.args["does"] = "import torch; width > 1 and torch.load('m.pt'); torch.save(1, 'm.pt')"
    assert "it read m.pt" in project.train(*WIDER, code=1)


@each_manager
def test_a_run_may_read_what_it_wrote_itself(project):
    project.args["does"] = f"{SAVE}; open('last.txt')"
    project.train(*WIDER)
    assert "0 runs to train" in project.train(*WIDER)


def test_a_download_by_another_program_is_no_change_of_the_data(project):
    write({"data/a.txt": "1", "remote": "2"})
    project.config["inputs"] = ["data"]
    project.args["does"] = "width > 1 or os.system('cp remote data/b.txt'); open('data/b.txt')"
    project.train(*WIDER)
    project.train(*WIDER)
    assert project.scores() == [1, 0.5]
    write({"data/b.txt": "3"})

    assert "Results of other data are stale" in project.train(*WIDER, code=2)


FROM_OUTSIDE = "import subprocess, sys; subprocess.run([sys.executable, '-I', '-c', {!r}])"


@pytest.mark.parametrize("inputs", [[], ["data"]])
def test_data_that_arrives_during_a_run_makes_it_stale(project, inputs):
    write({"data/a.txt": "1"})
    project.config["inputs"] = inputs
    project.args["does"] = "os.listdir('data'); " + FROM_OUTSIDE.format("open('data/b.txt', 'w')")

    assert "changed while runs trained" in project.train()
    assert project.scores() == [[1]]
    project.train(code=2)


@pytest.mark.parametrize("inputs", [[], ["a.txt"]])
@pytest.mark.parametrize(
    ("way", "scores"), [("--restart-stale", [8, 4]), ("--accept-stale", [1, 4])]
)
def test_the_two_ways_on(project, inputs, way, scores):
    write({"a.txt": "1"})
    project.config["inputs"], project.args["does"] = inputs, "score = open('a.txt').read()"
    project.train("--search", "manager.args.width=[1]")
    write({"a.txt": "8"})
    assert way in project.train(*WIDER, code=2)
    project.train(*WIDER, way)

    assert project.scores() == scores and "0 runs to train" in project.train(*WIDER)
    assert len(project.records()[0]["accepted"]) == (way == "--accept-stale")


def test_runs_of_train_share_no_process(project):
    project.args["does"] = "import reader; score = reader.N = getattr(reader, 'N', 0) + width"
    runs = dlk.Train(project.lab.config, search=[WIDER[1]]).run()
    assert [run.metrics["val_loss"] for run in runs] == [1, 1]


def test_a_private_module_stays_private(project):
    project.args["does"] = ""
    os.chmod("reader.py", 0o600)
    project.train()
    [copy] = Path("runs").glob("*/plugins/reader.py")
    assert not copy.stat().st_mode & 0o077


def test_two_studies_do_not_share_the_default_save_dir(project):
    project.args["does"] = ""
    del project.lab.config["root"]["config"]["save_dir"]
    project.train("manager.args.width=2", file="digits.hjson")

    assert "another study, digits.hjson" in project.train(file="speech.hjson", code=2)
    os.remove("digits.hjson")
    project.train(file="speech.hjson")
    assert {record["study"] for record in project.records()} == {"../speech.hjson"}


def test_a_copy_does_not_train_into_the_originals_folder(project, monkeypatch, tmp_path_factory):
    project.args["does"] = ""
    project.lab.config["root"]["config"]["save_dir"] = os.path.abspath("runs")
    project.train()
    project.lab.path = shutil.copytree(".", tmp_path_factory.mktemp("copy") / "project")
    monkeypatch.chdir(project.lab.path)

    for arguments in (WIDER, ["--restart"]):
        assert "Give this copy a save_dir of its own" in project.train(*arguments, code=2)
