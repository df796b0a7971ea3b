"""Which runs can fuse, and with whom, as far as their configs tell."""

from __future__ import annotations

import json
import re

from dlk.imodels.base import IModel
from dlk.managers.lightning.callbacks import EarlyStopping
from dlk.managers.lightning.manager import LightningManager
from dlk.optim.optimizers import SGD, Adam, AdamW
from dlk.prepare.rehearsal import describe, group_patterns
from dlk.registry import catalog
from dlk.registry.blueprint import Blueprint
from dlk.registry.component import FACTORY_KINDS, Component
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
_HOOK = re.compile(
    r"on_.*|configure_.*|optimizer_.*|.*_dataloader|(training|validation|test|lr_scheduler)_step"
    r"|backward|setup|teardown|prepare_data|transfer_batch_to_device|clip_gradients"
)
_HOOKS = sorted(filter(_HOOK.fullmatch, dir(IModel)), key=lambda name: name != "training_step")


class Unfusable(Exception):
    """Says why, in words that follow "because"."""


def family(job: Job, blueprint: Blueprint) -> str:
    """Equal for the runs that can share a batched model. Raises `Unfusable`."""
    parts = blueprint.parts
    _check_manager(parts["manager"])
    _check_imodel(parts["imodel"])
    datamodule = parts.get("datamodule")
    if not datamodule or not catalog.is_builtin("datamodule", datamodule.name):
        raise Unfusable("the datamodule is not a built-in one")
    imodel, settings = parts["imodel"], blueprint.settings
    optimizers = [each.name for each in imodel.walk() if each.kind == "optimizer"]
    return json.dumps(
        [
            [describe(datamodule), describe(imodel, without=FACTORY_KINDS)],
            [optimizers, group_patterns(imodel), settings.freeze, settings.reinit],
            [job.spec.hashes, job.spec.threads, parts["manager"].value("accelerator")],
        ]
    )


def _check_manager(manager: Component) -> None:
    if manager.target is not LightningManager:
        raise Unfusable(f'the manager is "{manager.name}"')
    parameters = schema_of(manager.target).parameters
    for name, value in manager.arguments.items():
        is_default = name in parameters and repr(value) == repr(parameters[name].default)
        if name not in _OBEYED and not is_default:
            raise Unfusable(f"the manager sets {name}")
    for child in manager.walk():
        if child is not manager and child.target is not EarlyStopping:
            raise Unfusable(f'the manager has the {child.kind} "{child.name}"')


def _check_imodel(imodel: Component) -> None:
    target = imodel.target
    if not (isinstance(target, type) and issubclass(target, IModel)):
        raise Unfusable(f'imodel "{imodel.name}" has its own training_step')
    for hook in _HOOKS:
        if getattr(target, hook) is not getattr(IModel, hook):
            raise Unfusable(f'imodel "{imodel.name}" has its own {hook}')
    for each in imodel.walk():
        if each.kind == "optimizer" and each.target not in (AdamW, Adam, SGD):
            raise Unfusable(f'optimizer "{each.name}" is not adamw, adam or sgd')
