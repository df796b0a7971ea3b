"""Which reports make a script's score, and where they come from."""

import json
from pathlib import Path

import pytest

import dlk
from dlk import ConfigError, SweepFailed
from dlk.managers.base import TrainerFailed
from dlk.managers.command.metric_files import MetricFiles

RUN = Path("runs/tiny")


def printing(*reports):
    lines = "\n".join(map(json.dumps, reports))
    return f"open('starts', 'a').write('.'); print({lines!r})"


def test_another_score_trains_nothing_and_holds_for_the_whole_sweep(lab, script):
    losses = enumerate([4, 1, 3, 2])
    config = script(printing(*({"epoch": e, "val_loss": x, "val": {"n": e}} for e, x in losses)))
    lab.train(search=["manager.env.A=[1,2]"])
    for score, loss, beside in [
        ("last", 2, 3),
        ("mean", 2.5, 1.5),
        ({"last": 3}, 2, 2),
        ("best", 1, 1),
    ]:
        config["score"] = score
        (run,) = lab.train(search=["manager.env.A=[1]"])
        assert (run.metrics["val_loss"], run.metrics["val/n"], run.trained) == (loss, beside, False)
        assert list(dlk.results("runs", per_run=True)["val_loss"]) == [loss, loss]
    assert Path("starts").read_text() == ".."


def test_folds_have_no_best_until_the_study_says_how_to_take_them(lab, script):
    config = script(printing(*({"epoch": i % 2, "val_loss": i} for i in range(4))))
    with pytest.raises(SweepFailed, match="more than once for epoch 0"):
        lab.train()
    config["score"] = "mean"
    assert lab.train()[0].metrics["val_loss"] == 1.5 and lab.record(RUN)["state"] == "done"
    config["score"] = "best"
    with pytest.raises(ConfigError, match="has no score"):
        lab.train()
    assert Path("starts").read_text() == "."


@pytest.mark.parametrize(
    "positions",
    [
        [{"epoch": 0.5}, {"epoch": 0.75}, {"epoch": 1}],
        [{"epoch": 0, "step": 5}, {"epoch": 0, "step": 9}, {"epoch": 1, "step": 5}],
    ],
)
def test_successive_validations_may_share_an_epoch_and_repeat_the_best(lab, script, positions):
    pairs = zip([*positions, positions[-1]], [3, 1, 2, 1], strict=True)
    script(printing(*(position | {"val_loss": loss} for position, loss in pairs)))
    assert lab.train()[0].metrics["val_loss"] == 1


def test_a_score_that_depends_on_whether_the_script_resumed_is_refused(lab, script):
    source = "import os, sys\nis_first = not os.path.exists('saved')\nopen('saved', 'w')\n"
    config = script(source + "print('val loss', 2 - is_first); sys.exit(is_first)", cwd="{output}")
    with pytest.raises(SweepFailed, match="status 1"):
        lab.train()
    with pytest.raises(SweepFailed, match=r"1 if it resumed .* 2 if it started over"):
        lab.train()
    config["score"] = "last"
    assert lab.train()[0].metrics == {"val_loss": 2}


def test_under_cwd_the_commands_paths_hold_and_env_is_searched(lab, script):
    Path("data.txt").write_text("10")
    source = "import os, sys\nopen('model.pt', 'w')\n"
    source += "print('val loss', int(open(sys.argv[1]).read()) + int(os.environ['EXTRA']))"
    script(source, command=["python", "train.py", "data.txt"], cwd="{output}")
    runs = lab.train(search=["manager.env.EXTRA=[1,2]"])
    assert [run.metrics["val_loss"] for run in runs] == [11, 12]
    assert all((run.path / "output/model.pt").exists() for run in runs)


@pytest.mark.parametrize("kind", ["events", "csv", "jsonl", "state"])
def test_files_are_read_as_they_grow_and_win_over_the_output(lab, script, kind):
    pytest.importorskip("tensorboard" if kind == "events" else "json")
    script(
        "writes_metrics.py",
        command=["python", "train.py", kind],
        cwd="{output}",
        metrics_from="logs",
    )
    lab.config["_pruner"] = {"_name": "median", "config": {"grace": 2, "startup": 1}}
    (good,) = lab.train(search=["manager.args.level=[0]"])
    assert good.metrics == {"step": 2, "val_loss": 0.25, "val_acc": 2}
    assert [row["val_loss"] for row in lab.history(good.path) if "val_loss" in row] == [
        0.75,
        0.25,
        0.5,
    ]
    assert lab.train(search=["manager.args.level=[0,2]"])[1].state == "pruned"


def test_rows_that_were_written_and_never_read_count_after_a_resume(lab, script):
    source = "import os, sys\nis_first = not os.path.exists('log.csv')\n"
    source += (
        "open('log.csv', 'a').write('step,val_loss\\n1,3\\n2,1\\n' if is_first else '3,2\\n')\n"
    )
    script(source + "sys.exit(is_first)", cwd="{output}", metrics_from="log.csv")
    with pytest.raises(SweepFailed):
        lab.train()
    (RUN / "history.jsonl").write_text('{"step": 1, "epoch": 0, "val_loss": 3}\n')
    assert lab.train()[0].metrics == {"step": 2, "val_loss": 1}
    assert [row["val_loss"] for row in lab.history(RUN)] == [3, 1, 2]


def test_a_place_that_the_runs_would_share_is_refused(lab, script):
    script("", metrics_from="logs", cwd="absent")
    result = lab.dlk("train", lab.write())
    assert (
        result.code == 2 and "all the runs would share" in result.err and "no folder" in result.err
    )


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.csv": "\ufeffstep; loss\r\n1;0,5\r\n\r\nstep; loss\r\n2;0,25"}, [0.5, 0.25]),
        ({"a.csv": "epoch,loss\n0,NA\n1,0.5\n"}, [0.5]),
        ({"a.json": json.dumps([{"loss": 2}, {"loss": 1}])}, [2, 1]),
        ({"a.json": json.dumps({"loss": 2}, indent=1)}, [2]),
        ({"a.csv": "step,loss\n1,0,5\n"}, "more cells than the header"),
        ({"a.csv": "step,loss\n1,tensor(0.5)\n"}, "not a number"),
        ({"a.jsonl": '{"loss": 1}\n{"loss": '}, "cannot be read"),
        ({"a.csv": "loss\n1\n", "b.jsonl": '{"loss": 2}\n'}, "is in both"),
    ],
)
def test_a_file_is_read_as_it_was_saved_or_refused(tmp_path, files, expected):
    reader = MetricFiles(tmp_path / "a.json" if "a.json" in files else tmp_path, "loss")
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    if isinstance(expected, str):
        with pytest.raises(TrainerFailed, match=expected):
            reader.read(is_whole=True)
    else:
        assert [each["loss"] for each in reader.read(is_whole=True) if "loss" in each] == expected
