import re
import shlex
from pathlib import Path

from dlk.report import commands, curves, leaderboard


def with_history(folder, losses):
    rows = [{"step": 10 * (i + 1), "epoch": i, "val_loss": x} for i, x in enumerate(losses)]
    folder.write_history(rows)
    return folder


def test_the_report_lands_in_the_save_dir_and_refers_to_no_other_file(sweep, cli):
    sweep.add(0.1)
    file = sweep.path / "report.html"
    assert cli("report", sweep.path).stdout == f"{file}\n"
    markup = re.sub(r"(?s)(<script[^>]*>).*?</script>", r"\1", file.read_text(encoding="utf-8"))
    assert not re.findall(r'(?:src|href)="(?!#|data:)|url\(|@import', markup)


def test_the_commands_survive_a_shell(sweep):
    folder = sweep.add(0.1, lr=0.01, name="it's $HOME [64]")
    run = sweep.board().best_run
    assert shlex.split(commands.reproduce(run)) == [
        "dlk-train",
        str(folder.config_file),
        f"save_dir={sweep.path}-reproduced",
    ]
    assert commands.fine_tune(run) is None
    folder.checkpoint("best").parent.mkdir()
    folder.checkpoint("best").touch()
    source = str(folder.path)
    words = ["dlk-train", source, "--ckpt", source, "--search", "optimizer.lr=[0.001,0.003]"]
    assert shlex.split(commands.fine_tune(run)) == words


def test_curves_pool_seeds_and_skip_gaps_and_damage(sweep):
    first, second, third = sweep.seeds([0.1, 0.1, 0.1])
    with_history(first, [1.0, None, 3.0])
    with_history(second, [3.0, 2.0])
    (third.path / "history.jsonl").write_text("{oops\n")
    (pooled,), _ = curves.read_curves(sweep.board(), faults := [])
    curve = {"step": [10, 20, 30], "epoch": [0, 1, 2], "mean": [2, 2, 3], "sd": [1.41, 0, 0]}
    assert pooled == {"val_loss": curve}
    assert [fault.place.file for fault in faults] == [third.name]


def test_a_long_curve_is_thinned_but_keeps_its_ends_and_extremes(sweep):
    losses = [1.0] * 5000
    losses[1234], losses[4321] = 0.0, 9.0
    with_history(sweep.add(0.0), losses)
    curve = curves.read_curves(sweep.board(), [])[0][0]["val_loss"]
    assert len(curve["step"]) <= curves.MOST_POINTS + 2
    assert {10, 12350, 43220, 50000} <= set(curve["step"])


def test_fine_tuning_a_steps_run_keeps_the_hyperparameters_of_its_checkpoint(lab):
    Path("one.py").write_text("def make(values):\n    return lambda: {'val_loss': values['lr']}\n")
    steps = {"trainer": "one.make", "hyperparameters": {"lr": 0.1}, "max_steps": 2}
    task = {"manager": {"_name": "steps", "config": steps}}
    lab.config = {"root": {"_name": "one", "config": {"save_dir": "runs"}, "task": task}}
    assert lab.dlk("train", lab.write()).code == 0
    command = commands.fine_tune(leaderboard.load(Path("runs")).best_run)
    assert lab.dlk("train", *shlex.split(command)[1:]).code == 0
