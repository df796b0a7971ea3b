"""The manual's examples work, and its links lead somewhere."""

import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import hjson
import pytest

import dlk

REPOSITORY = Path(__file__).parent.parent
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:])


def test_the_readmes_study(lab):
    Path("study.hjson").write_text(examples("README.md", "hjson")[0])
    train = dlk.Train("study.hjson", only="lr=0.01_hidden=64_seed=0")
    assert len(train.configs) == 12 and train.run()[0].metrics["test_accuracy"] > 0.95


@pytest.mark.slow
def test_the_readmes_day(lab):
    for line in examples("README.md", "sh")[1].replace(" && ", "\n").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "cd":
            os.chdir(*arguments)
            continue
        result = lab.dlk(*["train"] * (program == "dlk-train"), *arguments)
        assert result.code == 0, (line, result.err)
    assert len(dlk.results("runs/study", per_run=True)) == 8 + 4 + 2
    assert Path("runs/study/report.html").exists()


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(lab, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    checker = runpy.run_path(str(REPOSITORY / "scripts/follow_tutorial.py"))

    def run(command):
        program, *arguments = shlex.split(command)
        if not program.startswith("dlk"):
            return checker["in_shell"](command)
        result = lab.dlk(*["train"] * (program == "dlk-train"), *arguments)
        return result.code, result.err + result.out

    assert checker["follow"](run) == 19
    agrees = checker["agrees"]
    assert agrees("...\nloss 0.1332\n", "a\nb\nloss 0.1333\n")
    assert not any(agrees("loss 0.1332\n", each) for each in ("loss 0.1336\n", "lost 0.1332\n"))


def test_the_component_examples_train_together(lab):
    lab.plugin(examples("docs/components.md", "python")[0], "my_models.py")
    optimizer = hjson.loads(examples("docs/components.md", "hjson")[0])
    manager = hjson.loads(examples("docs/lightning.md", "hjson")[1])
    lab.task |= manager
    lab.task["manager"]["logger"] = {"_name": "pytorch_lightning.loggers.CSVLogger"}
    lab.task["imodel"] |= optimizer | {"model": {"_name": "my_net"}}
    [run] = lab.train()
    assert len(lab.checkpoint(run.path)["optimizer_states"][0]["param_groups"]) == 4
    assert list((run.path / "output").rglob("metrics.csv"))


def test_the_subclass_example_trains_on_half_the_data(lab):
    lab.write()
    exec(examples("docs/public.md", "python")[0], {})
    assert lab.checkpoint("runs/tiny")["global_step"] == 4


def test_the_public_page_lists_every_name_and_flag(lab):
    page = (REPOSITORY / "docs/public.md").read_text()
    assert all(f"`dlk.{name}" in page and getattr(dlk, name) for name in dlk.__all__)
    commands = "train status stop clean results table plot compare report predict eval list init"
    for command in commands.split():
        flags = re.findall(r"^  (-[-\w]+)", lab.dlk(command, "--help").out, re.MULTILINE)
        assert [flag for flag in flags if flag not in page and flag != "-h"] == []
