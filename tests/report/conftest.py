import io
import itertools

import pytest
import typer
from rich.console import Console
from typer.testing import CliRunner

from dlk.cli.results import plot, report, results, table
from dlk.report import leaderboard, terminal
from dlk.runs import plan, recorder
from dlk.runs.folder import RunFolder
from dlk.runs.record import Record
from dlk.runs.store import RunStore

PATHS = {
    "seed": "config.seed",
    "optimizer.lr": "task.imodel.optimizer.config.lr",
    "model.hidden": "task.imodel.model.config.hidden",
}


class Sweep:
    """Writes run folders as dlk-train does."""

    def __init__(self, path):
        self.path = path
        self.numbers = itertools.count()

    def add(self, loss=None, *, lr=None, seed=0, name=None, values=(), metrics=None, **fields):
        params = {**({} if lr is None else {"optimizer.lr": lr}), "seed": seed}
        params.update(fields.pop("params", {}))
        spelled = {**PATHS, **fields.pop("paths", {})}
        paths = {key: spelled.get(key, f"config.{key}") for key in params}
        values = {
            "task.imodel.optimizer._name": "adamw",
            PATHS["optimizer.lr"]: 0.001,
            **{paths[key]: value for key, value in params.items() if not isinstance(value, dict)},
            **dict(values),
        }
        folder = RunFolder(self.path / (name or f"run{next(self.numbers):04}"))
        folder.path.mkdir(parents=True)
        changed = ["model.py"] if fields.pop("stale", False) else []
        fields = {"state": "done", "hashes": {"data": "d" * 16}, "changed": changed, **fields}
        recorder.write(
            folder, Record(name=folder.name, params=params, paths=paths, values=values, **fields)
        )
        if loss is not None:
            metrics = {"val_loss": loss, "test_loss": 10 - loss, **(metrics or {})}
        if metrics:
            folder.write_metrics(metrics)
        return folder

    def seeds(self, losses, **fields):
        return [self.add(loss, seed=seed, **fields) for seed, loss in enumerate(losses)]

    def cell(self, losses, variant, data=None, **fields):
        """One setting of the group of this variant and data set."""
        group = {"variant": variant, **({"data_path": data} if data else {})}
        fields = {
            "hashes": {"data": data or "d"},
            "roles": dict.fromkeys(group, "compared"),
            **fields,
        }
        return self.seeds(losses, params=group | fields.pop("params", {}), **fields)

    def plan(self, *groups):
        plan.write_groups(RunStore(self.path), [plan.PlannedGroup(**each) for each in groups])

    def stages(self, *names):
        plan.write_stages(self.path, names)
        return [Sweep(self.path / name) for name in names]

    def board(self):
        return leaderboard.load(self.path)

    def boards(self):
        return leaderboard.load_or_refuse(self.path)

    def text(self, width=80, tty=False, **options):
        console = Console(file=io.StringIO(), width=width, force_terminal=tty, color_system=None)
        terminal.print_leaderboards(self.boards(), console, **options)
        return console.file.getvalue()


@pytest.fixture
def sweep(tmp_path):
    return Sweep(tmp_path / "my runs")


@pytest.fixture
def cli():
    app = typer.Typer()
    app.command()(results)
    app.command()(report)
    app.command()(table)
    app.command()(plot)
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
