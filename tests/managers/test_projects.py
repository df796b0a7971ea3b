"""Projects with the habits of public ones go from `dlk init` to a table, with no glue code."""

import csv
import json
import re
import shutil
import statistics
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def swept(lab, script):
    def sweep(project, search, **edits):
        """Each run's score by its searched values. An edit replaces the line of its key."""
        shutil.copytree(Path(__file__).parent / "projects" / project, ".", dirs_exist_ok=True)
        assert lab.dlk("init", "--script", "train.py", ".").code == 0
        text = Path("study.hjson").read_text()
        for key, value in edits.items():
            text, count = re.subn(rf"(?m)(// )?\b{key}: .*$", f"{key}: {json.dumps(value)}", text)
            assert count == 1
        assert len(edits) <= 5
        Path("study.hjson").write_text(text)
        result = lab.dlk("train", "study.hjson", *(f"--search=manager.args.{x}" for x in search))
        assert result.code == 0, result.err
        table = lab.dlk("table", "runs/study", "--csv")
        assert table.code == 0 and list(csv.DictReader(table.out.splitlines()))
        runs = json.loads(lab.dlk("results", "runs/study", "--json", "--per-run").out)
        monitor = edits.get("monitor", "val_loss")
        return {tuple(run["params"].values()): run["metrics"][monitor] for run in runs}

    return sweep


def by_hand(*flags):
    done = subprocess.run(
        ["python", "train.py", *flags], capture_output=True, text=True, check=True
    )
    return done.stdout


def scalars(folder, tag):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    events = EventAccumulator(str(folder), tensor_size_guidance={"scalars": 0})
    return [float(make_ndarray(each.tensor_proto)) for each in events.Reload().Tensors(tag)]


def test_hugging_faces_trainer(swept):
    pytest.importorskip("accelerate")
    scores = swept("trainer", ["tie=[false]"], monitor="eval_loss", metrics_from="{output}")
    by_hand("--no_tie", "--output_dir", "hand")
    state = json.loads(Path("hand/checkpoint-12/trainer_state.json").read_text())
    assert scores == {(False,): min(row.get("eval_loss", 9) for row in state["log_history"])}


def test_an_agent_that_logs_only_to_tensorboard(swept):
    pytest.importorskip("tyro")
    tag = "charts/episodic_return"
    edits = {"monitor": tag, "mode": "max", "score": {"last": 20}, "metrics_from": "{output}"}
    scores = swept("agent", ["anneal=[true,false]"], cwd="{output}", **edits)
    for is_on, flag in [(True, "--anneal"), (False, "--no-anneal")]:
        shutil.rmtree("runs")
        by_hand(flag)
        returns = scalars("runs/bandit__1", tag)
        assert scores[is_on,] == pytest.approx(statistics.fmean(returns[-20:]))


def test_a_hydra_app_with_a_config_group(swept):
    pytest.importorskip("hydra")
    scores = swept("hydra_app", ["solver._group=[plain,heavy]", "solver.lr=[0.05,0.2]"])
    assert len(scores) == 4 and not Path("outputs").exists()
    for (solver, rate), score in scores.items():
        losses = re.findall("loss=(.*)", by_hand(f"solver={solver}", f"solver.lr={rate}"))
        assert score == min(map(float, losses))


def test_a_lightning_cli_with_subcommands(swept):
    pytest.importorskip("jsonargparse")
    scores = swept("lightning_cli", ["model.bias=[false]"], metrics_from="{output}")
    by_hand("fit", "--model.bias=false")
    losses = scalars("lightning_logs/version_0", "val_loss")
    assert scores == {(False,): pytest.approx(min(losses))}
