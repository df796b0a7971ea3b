"""Which runs can fuse, and with whom, as far as their configs tell."""

from __future__ import annotations

import json
import re
import textwrap
from typing import Any

import torch
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger

from dlk.imodels.classifier import Classifier
from dlk.imodels.regressor import Regressor
from dlk.loggers.tensorboard import TensorBoard
from dlk.managers.lightning.arguments import why_stock
from dlk.managers.lightning.callbacks import EarlyStopping
from dlk.managers.lightning.flags import quiet
from dlk.managers.lightning.manager import LightningManager
from dlk.models.mlp import MLP
from dlk.prepare.checks import describe, group_patterns
from dlk.registry.component import FACTORY_KINDS, Component
from dlk.registry.hooks import is_users, package_of
from dlk.registry.resolved import ResolvedConfig
from dlk.registry.schema import schema_of
from dlk.runs.spec import Job

_MAY_DIFFER = {
    "max_epochs",
    "max_steps",
    "checkpoint_steps",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "log_every_n_steps",
}
_OF_THE_PROCESS = ("devices", "strategy", "deterministic", "benchmark", "detect_anomaly")
_LOCAL_LOGGERS = (CSVLogger, TensorBoardLogger, TensorBoard)


class Unfusable(Exception):
    """Runs cannot share a step. The message says why, in words that follow "because"."""


def brief(error: BaseException) -> str:
    """An error's class and first sentence, to stand in the reason for a refusal."""
    first_sentence = re.split(r"\n|\. ", str(error).strip())[0]
    return f"{type(error).__name__}: {textwrap.shorten(first_sentence, 160).rstrip('.')}"


def is_plain(resolved: ResolvedConfig) -> bool:
    """Whether all of a run is so well known that it can train without a Trainer."""
    manager, imodel, datamodule = map(resolved.parts.get, ("manager", "imodel", "datamodule"))
    if not (manager and imodel and datamodule and manager.target is LightningManager):
        return False
    inner = [each for each in imodel.walk() if each is not imodel and each.kind != "scheduler"]
    return (
        package_of(datamodule.target) == "dlk"
        and _settings(manager).keys() <= {*_MAY_DIFFER, "accelerator"}
        and all(each is manager or each.target is EarlyStopping for each in manager.walk())
        and imodel.target in (Classifier, Regressor)
        and not any(is_users(each.target) for each in imodel.walk())
        and all(each.target is MLP or each.kind != "model" for each in inner)
        and all(package_of(each.target) == "dlk" for each in inner)
    )


def compatibility_key(job: Job, resolved: ResolvedConfig) -> str:
    """A text that is equal for runs that are worth a trial together. Raises `Unfusable`."""
    manager, *others = (resolved.parts.get(part) for part in ("manager", "imodel", "datamodule"))
    assert manager
    if manager.target is not LightningManager:
        raise Unfusable(f'the manager is "{manager.name}"')
    settings = _settings(manager)
    for name in _OF_THE_PROCESS:
        if settings.get(name) not in (None, False, "auto"):
            raise Unfusable(f"the manager sets {name}")
    may_use_mps = settings.get("accelerator", "auto") in ("auto", "gpu", "mps")
    if may_use_mps and torch.backends.mps.is_available():
        raise Unfusable('it would train on mps; give the manager accelerator: "cpu"')
    with quiet():  # the first call builds a Trainer
        if why := why_stock(settings):
            raise Unfusable(why)
    for each in manager.walk():
        is_local = isinstance(each.target, type) and issubclass(each.target, _LOCAL_LOGGERS)
        if each.kind == "logger" and not is_local:
            raise Unfusable(f'the logger "{each.name}" may keep one run for the whole process')
    parts = [each for part in (manager, *others) if part for each in part.walk()]
    names = [(each.path, each.name) for each in parts if each.kind != "scheduler"]
    unusual = {name: value for name, value in settings.items() if name not in _MAY_DIFFER}
    key: list[Any] = [names, unusual, job.spec.hashes.get("data"), job.spec.hashes.get("weights")]
    if is_plain(resolved):  # nothing compares such runs as they train
        imodel, starting = resolved.parts["imodel"], resolved.settings
        key += describe(resolved.parts["datamodule"]), describe(imodel, without=FACTORY_KINDS)
        key += group_patterns(imodel), starting.freeze, starting.reinit
    return json.dumps([key, job.spec.threads], default=str)


def _settings(manager: Component) -> dict[str, Any]:
    """The manager's arguments that are not at their defaults."""
    parameters = schema_of(manager.target).parameters
    return {
        name: value
        for name, value in manager.arguments.items()
        if name not in parameters or repr(value) != repr(parameters[name].default)
    }
