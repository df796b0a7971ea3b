"""The shell commands that reproduce a run and fine-tune from it."""

from __future__ import annotations

import json
import shlex
from pathlib import Path

from dlk.runs.store import StoredRun, is_number


def reproduce(run: StoredRun) -> str:
    save_dir = run.folder.path.parent
    if save_dir.name in ("", ".."):
        save_dir = save_dir.resolve()
    elsewhere = f"{save_dir}-reproduced"
    if elsewhere.startswith(("[", "{", '"')):  # an override would read it as a list or as JSON
        elsewhere = json.dumps(elsewhere, ensure_ascii=False)
    return shlex.join(["dlk-train", _argument(run.folder.config_file), f"save_dir={elsewhere}"])


def fine_tune(run: StoredRun) -> str | None:
    """The command that fine-tunes from a run with weights, at two lower rates if it has one."""
    if not run.folder.checkpoint("best").is_file():
        return None
    folder = _argument(run.folder.path)
    words = ["dlk-train", folder, "--ckpt", folder]
    # The steps manager refuses a hyperparameter that differs from the checkpoint's.
    rates = {
        path: lr
        for path, lr in run.record.values.items()
        if path.endswith(".lr") and not path.startswith("task.manager.")
    }
    if len(rates) == 1:
        ((path, lr),) = rates.items()
        if is_number(lr) and lr > 0:
            key = "optimizer.lr" if path.endswith(".optimizer.config.lr") else path
            lower = ",".join(repr(float(f"{lr * factor:.2g}")) for factor in (0.1, 0.3))
            words += ["--search", f"{key}=[{lower}]"]
    return shlex.join(words)


def _argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)
