"""Which runs can fuse, and with whom, as far as their configs tell."""

from __future__ import annotations

import json
import re
from typing import Any

from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger

from dlk.imodels.base import IModel
from dlk.loggers.tensorboard import TensorBoard
from dlk.managers.lightning.arguments import why_stock
from dlk.managers.lightning.callbacks import EarlyStopping
from dlk.managers.lightning.flags import quiet
from dlk.managers.lightning.manager import LightningManager
from dlk.optim.optimizers import SGD, Adam, AdamW
from dlk.prepare.checks import describe, group_patterns
from dlk.registry import catalog
from dlk.registry.component import FACTORY_KINDS, Component
from dlk.registry.resolved import ResolvedConfig
from dlk.registry.schema import schema_of
from dlk.runs.spec import Job

_OBEYED = {
    "max_epochs",
    "max_steps",
    "checkpoint_steps",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "accelerator",
    "log_every_n_steps",  # it paces loggers, and a fused run has none
}
_OF_THE_PROCESS = ("devices", "strategy", "deterministic", "benchmark", "detect_anomaly")
_LOCAL_LOGGERS = (CSVLogger, TensorBoardLogger, TensorBoard)
_HOOK = re.compile(
    r"on_.*|configure_.*|optimizer_.*|.*_dataloader|(training|validation|test|lr_scheduler)_step"
    r"|backward|setup|teardown|prepare_data|transfer_batch_to_device|clip_gradients"
)
_HOOKS = list(filter(_HOOK.fullmatch, dir(IModel)))


class Unfusable(Exception):
    """Says why, in words that follow "because"."""


def is_plain(resolved: ResolvedConfig) -> bool:
    """Whether all of a run is so well known that it can train without a Trainer."""
    manager, imodel, datamodule = map(resolved.parts.get, ("manager", "imodel", "datamodule"))
    if not (manager and imodel and datamodule and manager.target is LightningManager):
        return False
    target = imodel.target
    return (
        catalog.is_builtin("datamodule", datamodule.name)
        and _settings(manager).keys() <= _OBEYED
        and all(each is manager or each.target is EarlyStopping for each in manager.walk())
        and isinstance(target, type)
        and issubclass(target, IModel)
        and all(getattr(target, hook) is getattr(IModel, hook) for hook in _HOOKS)
        and all(c.target in (AdamW, Adam, SGD) for c in imodel.walk() if c.kind == "optimizer")
    )


def builtin_key(job: Job, resolved: ResolvedConfig) -> str:
    """Equal for the plain runs that can share a batched model."""
    parts = resolved.parts
    datamodule = parts["datamodule"]
    imodel, settings = parts["imodel"], resolved.settings
    optimizers = [each.name for each in imodel.walk() if each.kind == "optimizer"]
    return json.dumps(
        [
            [describe(datamodule), describe(imodel, without=FACTORY_KINDS)],
            [optimizers, group_patterns(imodel), settings.freeze, settings.reinit],
            [job.spec.hashes, job.spec.threads, parts["manager"].value("accelerator")],
        ]
    )


def compatibility_key(job: Job, resolved: ResolvedConfig) -> str:
    """Equal for the other runs that are worth a trial together. Raises `Unfusable`."""
    manager, *others = (resolved.parts.get(part) for part in ("manager", "imodel", "datamodule"))
    assert manager
    if manager.target is not LightningManager:
        raise Unfusable(f'the manager is "{manager.name}"')
    settings = _settings(manager)
    for name in _OF_THE_PROCESS:
        if settings.get(name) not in (None, False, "auto"):
            raise Unfusable(f"the manager sets {name}")
    with quiet():  # the first call builds a Trainer
        if why := why_stock(settings):
            raise Unfusable(why)
    for each in manager.walk():
        is_local = isinstance(each.target, type) and issubclass(each.target, _LOCAL_LOGGERS)
        if each.kind == "logger" and not is_local:
            raise Unfusable(f'the logger "{each.name}" may keep one run for the whole process')
    parts = [each for part in (manager, *others) if part for each in part.walk()]
    names = [(each.path, each.name) for each in parts if each.kind != "scheduler"]
    unusual = {name: value for name, value in settings.items() if name not in _OBEYED}
    hashes = [job.spec.hashes.get(key) for key in ("data", "weights")]
    accelerator = manager.value("accelerator")
    return json.dumps([names, unusual, hashes, job.spec.threads, accelerator], default=str)


def _settings(manager: Component) -> dict[str, Any]:
    """Those of its arguments that are not at their defaults."""
    parameters = schema_of(manager.target).parameters
    return {
        name: value
        for name, value in manager.arguments.items()
        if name not in parameters or repr(value) != repr(parameters[name].default)
    }
