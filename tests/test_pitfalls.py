"""Mistakes that people really make, followed from the config's text to the run's folder.

Each layer's own tests keep the rest: `config/test_read.py` for bad text, `checks/` for misspelt
keys, `runs/` for running again, `weights/` for `--ckpt` and `report/` for users' text.
"""

import json
import os
from pathlib import Path

import pytest

import dlk

STUDY = """root: {
  config: {save_dir: "runs", data_path: "sklearn:iris", threads: 1}
  task: {
    manager: {_name: "lightning", config: {
      max_epochs: 1
      MANAGER
    }}
    datamodule: {_name: "basic", config: {
      DATAMODULE
    }}
    imodel: {_name: "classifier", model: {_name: "mlp", config: {hidden: [4]}}}
  }
}"""

PROBE = (Path(__file__).parent / "sources/pitfalls_probe.py").read_text()


def typed(manager="", datamodule=""):
    text = STUDY.replace("MANAGER", manager).replace("DATAMODULE", datamodule)
    Path("study.hjson").write_text(text)
    return "study.hjson"


@pytest.fixture
def probe(lab):
    lab.plugin(PROBE)
    lab.task["imodel"] = {"_name": "probe"}
    lab.task["manager"]["config"]["max_epochs"] = 1
    return lab


@pytest.mark.parametrize(("limit", "steps"), [("1.0", 4), ("1", 1)])
def test_one_point_zero_is_every_batch_and_one_is_one_also_from_config_json(lab, limit, steps):
    [run] = dlk.Train(typed(f"limit_train_batches: {limit}")).run()
    [again] = dlk.Train(run.path / "config.json", overrides=["save_dir=again"]).run()
    assert [lab.checkpoint(each.path)["global_step"] for each in (run, again)] == [steps, steps]


def test_pythons_spellings_make_the_same_run_as_hjsons(lab):
    clean = typed("max_steps: 100000\nmin_steps: 1000\ngradient_clip_val: 0.001", "shuffle: false")
    assert dlk.Train(clean).run()[0].trained
    manager = "max_steps: 1e5\nmin_steps: 1_000\ngradient_clip_val: .001\nmin_epochs: None"
    assert not dlk.Train(typed(manager, "shuffle: False")).run()[0].trained


@pytest.mark.parametrize("text", ["/* open", "a: '''", "a: 1e999", "a: " + "[" * 1000], ids=len)
def test_text_that_breaks_the_parser_gives_exit_2_and_its_line(lab, text):
    result = lab.dlk("train", typed(text))
    assert result.code == 2 and result.err.startswith("study.hjson:6: ")
    assert len(result.err.splitlines()) <= 2 and not Path("runs").exists()


def test_awkward_values_train_in_distinct_folders_and_are_found_again(probe):
    tags = ["org/a", "org_a", "../b", "CON", *(c * 300 + end for c in "x学" for end in "12")]
    probe.config["root"]["_search"] = {"imodel.tag": tags}
    assert {run.path.parent for run in probe.train()} == {probe.path / "runs"}
    stored = [probe.record(folder)["params"]["imodel.tag"] for folder in Path("runs").glob("[!.]*")]
    assert sorted(stored) == sorted(tags)
    assert not any(run.trained for run in probe.train())


def test_a_value_from_linspace_is_the_same_run_as_the_typed_one(lab):
    lab.train("model.dropout=0.3")
    runs = lab.train(search=["model.dropout=linspace(0.1, 0.5, 5)"], only="*0.3")
    assert [(run.name, run.trained) for run in runs] == [("dropout=0.3", False)]


def test_users_text_stays_text_in_the_log_and_the_commands_output(probe):
    tags = ["<script>", "[bold]", "{x}", "=1+1", "%s"]
    probe.config["root"]["_search"] = {"imodel.tag": tags}
    plan = probe.dlk("train", probe.write(), "--dry-run").out
    for tag, run in zip(tags, probe.train(), strict=True):
        log = (run.path / "log.txt").read_text()
        assert f"loguru {tag}\n" in log and f"logging {tag}\n" in log and f" {tag}\n" in plan


def test_each_of_two_failures_is_reported_before_the_next_run_and_the_third_finishes(probe):
    points = [["a", True], ["b", True], ["c", False]]
    probe.config["root"]["_search"] = {"imodel.tag, imodel.fail": points}
    result = probe.dlk("train", probe.write(), "--workers", 1)
    assert result.code == 1
    assert result.err.index("'no a'") < result.err.index("'no b'") < result.err.index(": done")
    logs = [(folder / "log.txt").read_text() for folder in sorted(Path("runs").glob("[!.]*"))]
    assert ["Traceback" in log for log in logs] == [True, True, False]


def test_a_diverged_run_never_wins_and_every_json_file_stays_valid(lab):
    result = lab.dlk("train", lab.write(), "--search", "optimizer.lr=[1e30,0.01]", "--workers", 1)
    assert result.code == 1 and "Winning run: runs/lr=0.01" in result.out
    texts = [file.read_text() for file in Path("runs").rglob("*.json")]
    texts += [row for f in Path("runs").rglob("*.jsonl") for row in f.read_text().splitlines()]
    for text in [*texts, lab.dlk("results", "runs", "--per-run", "--json").out]:
        json.loads(text, parse_constant=pytest.fail)


def test_two_devices_do_not_launch_the_sweep_again(probe):
    probe.task["manager"]["config"] |= {"devices": 2, "accelerator": "cpu"}
    probe.config["root"]["_search"] = {"imodel.tag": ["a", "b"]}
    assert probe.dlk("train", probe.write(), "--workers", 1).code == 0
    assert Path("built").read_text().split() == ["a", "b"]
    assert [probe.record(folder)["attempts"] for folder in Path("runs").glob("[!.]*")] == [1, 1]


@pytest.mark.skipif(os.geteuid() == 0, reason="root can write to any folder")
def test_an_unwritable_folder_fails_its_run_and_keeps_the_checkpoint(lab):
    [run] = lab.train()
    last = run.path / "checkpoints/last.ckpt"
    before = last.read_bytes()
    last.parent.chmod(0o555)
    try:
        with pytest.raises(dlk.SweepFailed, match="Permission denied"):
            lab.train("manager.max_epochs=3")
    finally:
        last.parent.chmod(0o755)
    assert last.read_bytes() == before


def test_predict_step_gets_the_batchs_index_whatever_it_calls_it(probe):
    Path("rows.csv").write_text("x,label\n" + "".join(f"{i / 7},{i % 2}\n" for i in range(20)))
    [run] = probe.train("data_path=rows.csv", "datamodule.predict_batch_size=2")
    rows = dlk.Predict(run.path).run([{"x": 0.5}] * 3)
    assert [row["prediction"] for row in rows] == [0, 0, 1]


@pytest.mark.parametrize("instead", [{}, {"datapath": "sklearn:iris"}])
def test_a_missing_or_misspelt_data_path_is_one_fault(lab, instead):
    lab.config["root"]["config"] = instead
    with pytest.raises(dlk.ConfigError, match="data_path") as refusal:
        lab.train()
    assert len(refusal.value.faults) == 1
