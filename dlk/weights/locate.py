"""What a user means by a checkpoint or a config: a file, a run folder or a sweep's winner."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path

from dlk.errors import ConfigError, Diagnostic, Place, printable
from dlk.runs.folder import RunFolder


def find_run(folder: Path, *, for_training: bool) -> RunFolder:
    """The run in this folder, or the winner of the sweep in it.

    For training, runs that were fine-tuned from this sweep do not count: the command that made
    them must pick the same source when it is run again.
    """
    if (run := RunFolder(folder)).is_run():
        return run
    from dlk.report.winner import find_winner

    winner, doubts = find_winner(folder, skip_descendants=for_training)
    for doubt in doubts:
        print(printable(str(doubt)), file=sys.stderr)
    return winner


def find_checkpoint(source: str | os.PathLike[str], *, for_training: bool = False) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        run = find_run(path, for_training=for_training)
        path = (run.finished if run.finished.is_run() else run).checkpoint("best")
    if not path.is_file():
        refuse_if_cleaned(path)
        hint = "Name a checkpoint file, a trained run's folder, or a sweep's save_dir."
        raise ConfigError(Diagnostic("there is no such checkpoint.", Place(str(path)), hint))
    return path


def refuse_if_cleaned(file: Path) -> None:
    """Raise an error that says so, if `dlk clean` dropped this missing checkpoint."""
    run = next((run for run in map(RunFolder, file.absolute().parents) if run.is_run()), None)
    if run and (why := run.why_no_checkpoint()):
        again = shlex.join(["dlk-train", os.path.relpath(run.config_file), "--restart"])
        hint = f"Its results are kept. To get the weights back, train it anew: {again}"
        raise ConfigError(Diagnostic(f"{why}.", Place(str(file)), hint))


def find_config(source: str | os.PathLike[str], *, with_ckpt: bool = False) -> Path:
    """The config file that a path names. A sweep's folder stands for its winner's."""
    path = Path(source).expanduser()
    if not os.path.isdir(path):
        return path
    run = find_run(path, for_training=with_ckpt)
    if run.path != path:
        which = "best run that was not fine-tuned from it" if with_ckpt else "winner"
        print(f"{path} stands for {run.name}, its {which}.", file=sys.stderr)
    return run.config_file
