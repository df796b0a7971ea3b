"""A run's objects, built as the driver's steps build them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from dlk.data.base import DataModule
from dlk.execute.build import Builder
from dlk.fuse.feed import moved
from dlk.fuse.rules import Unfusable
from dlk.imodels.base import IModel
from dlk.registry.resolved import ResolvedConfig
from dlk.runs.spec import Job


@dataclass(eq=False)
class RunObjects:
    job: Job
    builder: Builder
    resolved: ResolvedConfig
    datamodule: DataModule
    imodel: IModel
    device: torch.device

    def evaluate(self, batches: Iterable[Any]) -> Mapping[str, float | torch.Tensor]:
        with evaluating(self.imodel), torch.no_grad():
            return self.imodel.evaluate(self.outputs(batches))

    def outputs(self, batches: Iterable[Any]) -> list[Any]:
        return [self.imodel.evaluate_batch(moved(batch, self.device)) for batch in batches]


@contextlib.contextmanager
def evaluating(imodel: IModel) -> Iterator[None]:
    """Each module then gets its mode back."""
    modes = [(module, module.training) for module in imodel.modules()]
    imodel.eval()
    try:
        yield
    finally:
        for module, training in modes:
            vars(module)["training"] = training


class NoTrainer:
    """Without any trainer, a module would be told that it is for ever in epoch 0."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Unfusable("the imodel logs, or asks its trainer for something")


def build(builder: Builder, job: Job, device: torch.device) -> RunObjects:
    root, start = job.spec.root, builder.start_of(job.spec)
    data = builder.data(root)
    datamodule = builder.datamodule(root, data, start)
    imodel = builder.imodel(root, data, lambda: datamodule, start)
    imodel.trainer = NoTrainer()
    if device.type != "cpu":
        imodel.to(device)
    return RunObjects(job, builder, builder.resolver.resolve(root), datamodule, imodel, device)


def check_device(resolved: ResolvedConfig) -> str:
    accelerator = resolved.parts["manager"].value("accelerator") or "auto"
    if accelerator in ("auto", "gpu", "mps") and torch.backends.mps.is_available():
        raise Unfusable('it would train on mps; give the manager accelerator: "cpu"')
    return str(accelerator)


def device_for(resolved: ResolvedConfig) -> torch.device:
    """The device that Lightning would give the run. On a GPU, this starts CUDA."""
    accelerator = check_device(resolved)
    if accelerator == "cpu" or (accelerator == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    torch.cuda.init()
    return torch.device("cuda", 0)
