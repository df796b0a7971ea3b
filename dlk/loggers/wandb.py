"""The `wandb` logger."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dlk.loggers.base import Logger, metrics_of
from dlk.runs.context import RunContext
from dlk.runs.folder import Row


class WandB(Logger):
    """One offline Weights & Biases run for each run, for `wandb sync` to upload.

    It writes to the run's folder, unless `save_dir` names one for the whole sweep.
    """

    needs = "wandb"
    for_lightning = "dlk.managers.lightning.loggers:LightningWandB"

    def __init__(
        self,
        context: RunContext,
        save_dir: str,
        name: str = "",
        project: str = "dlk",
        entity: str | None = None,
    ) -> None:
        super().__init__(context)
        self._folder = Path(save_dir)
        self._names: dict[str, Any] = {"name": name, "project": project, "entity": entity}

    def start(self, *, resumes: bool = False) -> Any:
        """Open a new folder. One that `resumes` adds to those before it, as it is uploaded."""
        import wandb

        self._folder.mkdir(parents=True, exist_ok=True)
        # The statistics would be those of dlk's worker, and the console is in log.txt.
        off: dict[str, Any] = {f"x_disable_{x}": True for x in ("stats", "meta", "machine_info")}
        before = os.environ.get("WANDB_SERVICE")
        self.run = wandb.init(
            mode="offline",
            id=self.context.folder.lasting_id(),
            resume="allow" if resumes else None,
            dir=self._folder,
            group=self.context.folder.path.parent.name,
            config=self.context.record.params,
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True, x_save_requirements=False, **off),
            **self._names,
        )
        if before is None:  # a script's own wandb may be another version
            os.environ.pop("WANDB_SERVICE", None)
        return self.run

    def open(self, kept: Sequence[Row]) -> None:
        """An offline run cannot be resumed, so it is written anew."""
        for earlier in self._folder.glob(f"wandb/offline-run-*-{self.context.folder.lasting_id()}"):
            shutil.rmtree(earlier)
        self.start()
        for row in kept:
            self.write(metrics_of(row), row["step"])

    def write(self, metrics: Mapping[str, Any], step: int) -> None:
        self.run.log(dict(metrics), step=max(step, self.run.step))  # it drops an earlier step

    def close(self, state: str) -> None:
        self.run.summary["state"] = state
        self.run.finish(exit_code=int(state == "failed"))
