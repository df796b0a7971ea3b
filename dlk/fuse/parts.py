"""A run's objects, built as the driver's steps build them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from dlk.data.base import DataModule
from dlk.execute.build import Builder
from dlk.fuse.feed import moved
from dlk.fuse.rules import Unfusable
from dlk.imodels.base import IModel
from dlk.registry.blueprint import Blueprint
from dlk.runs.spec import Job


@dataclass(eq=False)
class Parts:
    job: Job
    builder: Builder
    blueprint: Blueprint
    datamodule: DataModule
    imodel: IModel
    device: torch.device

    def evaluate(self, batches: Iterable[Any]) -> Mapping[str, float | torch.Tensor]:
        """The imodel's metrics on these batches. Each module then gets its mode back."""
        imodel = self.imodel
        modes = [(module, module.training) for module in imodel.modules()]
        imodel.eval()
        with torch.no_grad():
            outputs = [imodel.evaluate_batch(moved(batch, self.device)) for batch in batches]
            metrics = imodel.evaluate(outputs)
        for module, training in modes:
            vars(module)["training"] = training
        return metrics


class NoTrainer:
    """Without any trainer, a module would be told that it is for ever in epoch 0."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Unfusable("the imodel logs, or asks its trainer for something")


def build(builder: Builder, job: Job, device: torch.device) -> Parts:
    root, start = job.spec.root, builder.start_of(job.spec)
    data = builder.data(root)
    datamodule = builder.datamodule(root, data, start)
    imodel = builder.imodel(root, data, lambda: datamodule, start)
    imodel.trainer = NoTrainer()
    if device.type != "cpu":
        imodel.to(device)
    return Parts(job, builder, builder.blueprints.of(root), datamodule, imodel, device)


def check_device(blueprint: Blueprint) -> str:
    accelerator = blueprint.parts["manager"].value("accelerator") or "auto"
    if accelerator in ("auto", "gpu", "mps") and torch.backends.mps.is_available():
        raise Unfusable('it would train on mps; give the manager accelerator: "cpu"')
    return str(accelerator)


def device_for(blueprint: Blueprint) -> torch.device:
    """The device that Lightning would give the run. On a GPU, this starts CUDA."""
    accelerator = check_device(blueprint)
    if accelerator == "cpu" or (accelerator == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    torch.cuda.init()
    return torch.device("cuda", 0)
