"""Checks that need more than a constructor's types: the monitor, and trial builds."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dlk.config import is_import_path
from dlk.errors import ConfigError, Diagnostic, did_you_mean
from dlk.execute import build
from dlk.execute.attributes import read_attributes
from dlk.extras import require
from dlk.process import devices
from dlk.registry import catalog
from dlk.registry.component import FACTORY_KINDS, Component
from dlk.registry.hooks import is_users
from dlk.registry.resolved import ResolvedConfig
from dlk.runs.record import Objective, usual_mode
from dlk.runs.store import RunStore


def class_faults(resolved: ResolvedConfig) -> Iterator[Diagnostic]:
    """The lightning manager trains only LightningModules, fed only by LightningDataModules."""
    if not resolved.hooks("manager").needs_imodel:
        return
    import pytorch_lightning as pl

    for part, base in (("imodel", pl.LightningModule), ("datamodule", pl.LightningDataModule)):
        component = resolved.parts.get(part)
        if (
            component
            and isinstance(component.target, type)
            and not issubclass(component.target, base)
        ):
            message = f'{part} "{component.name}" is no pytorch_lightning.{base.__name__}.'
            is_twin = any(c.__module__.startswith("lightning.") for c in component.target.__mro__)
            hint = "Both of Lightning's packages came before dlk: import dlk first." * is_twin
            yield Diagnostic.at((*component.path, "_name"), message, hint)


def monitor_faults(resolved: ResolvedConfig) -> Iterator[Diagnostic]:
    imodel = resolved.parts.get("imodel")
    is_builtin = imodel and catalog.is_builtin("imodel", imodel.name)
    monitors = [(c, c.value("monitor")) for c in resolved.components() if c.kind != "imodel"]
    for component, monitor in [(resolved.config, resolved.settings.monitor), *monitors]:
        follows = component.kind and monitor == resolved.settings.monitor
        if not isinstance(monitor, str) or follows:
            continue
        path = (*component.path, "config", "monitor")
        if imodel and is_builtin:
            reports = [f"val_{name}" for name in imodel.hooks.reports] + ["train_loss"]
            data = resolved.parts.get("datamodule")
            if imodel.name == "classifier" and data and data.value("label_separator"):
                reports.append("val_micro_f1")
            if monitor not in reports:
                message = f'monitor is "{monitor}", which imodel "{imodel.name}" cannot choose by.'
                near = next((r for r in reports if r.startswith(monitor)), monitor)
                hint = f"{did_you_mean(near, reports)}It reports: {', '.join(reports)}."
                yield Diagnostic.at(path, message, hint)
        elif monitor.startswith(("test_", "test/")):
            message = f'monitor is "{monitor}", but test metrics never choose.'
            yield Diagnostic.at(path, message, "Monitor a validation metric.")


def device_faults(resolved: ResolvedConfig) -> Iterator[Diagnostic]:
    manager = resolved.parts.get("manager")
    accelerator = manager.value("accelerator") if manager else None
    if accelerator in ("gpu", "cuda") and sys.platform != "darwin" and not devices.gpus():
        message = f'accelerator is "{accelerator}", and torch finds no GPU on this machine.'
        yield Diagnostic.at(("task", "manager", "config", "accelerator"), message)
    elif manager and accelerator == "auto":
        strategy = str(manager.value("strategy"))
        if strategy.lower().startswith(("fsdp", "deepspeed")) and not devices.gpus():
            message = f'strategy "{strategy}" needs a GPU, and torch finds none on this machine.'
            yield Diagnostic.at(("task", "manager", "config", "strategy"), message)


def mode_faults(
    resolved: ResolvedConfig, objectives: Callable[[Path], set[Objective]]
) -> Iterator[Diagnostic]:
    """A monitor may go without a `mode` only if it is plainly a loss, of which less is better."""
    ours = (c for c in resolved.components() if not is_users(c.target))
    for component in (resolved.config, *ours):
        monitor = component.arguments.get("monitor")
        if not isinstance(monitor, str) or "mode" in component.arguments:
            continue
        usual = usual_mode(monitor)
        if usual == "min" or component.value("mode") != "min":
            continue
        # Runs that have trained there with this monitor keep the mode that they stored.
        if usual is None and (monitor, "min") in objectives(resolved.save_dir):
            continue
        message = f'monitor is "{monitor}", and no mode says whether more or less of it is better.'
        hint = 'Add mode: "max" beside it if more is better, or mode: "min" if less is.'
        yield Diagnostic.at((*component.path, "config", "monitor"), message, hint)


def stored_objectives(save_dir: Path) -> set[Objective]:
    store = RunStore(save_dir)
    store.read_new()
    return {record.objective for record in store.records.values()}


def mode_warnings(resolved: ResolvedConfig) -> Iterator[Diagnostic]:
    monitor, mode = resolved.settings.monitor, resolved.settings.mode
    if (usual := usual_mode(monitor)) not in (mode, None):
        worst = "lowest" if mode == "min" else "highest"
        message = f'mode is "{mode}", so the {worst} {monitor} wins.'
        yield Diagnostic.at(("config", "mode"), message, f'Did you mean mode: "{usual}"?')


def block_warnings(resolved: ResolvedConfig) -> Iterator[Diagnostic]:
    """A block inside `config` is plain data, which only a class that builds it itself can use."""
    for component in resolved.components():
        for key, value in component.written.items():
            items = value if isinstance(value, list) else [value]
            if any(isinstance(item, dict) and is_import_path(item.get("_name")) for item in items):
                message = f'"{key}" looks like a block, but inside config it is plain data.'
                hint = "To have it built, move it beside config."
                yield Diagnostic.at((*component.path, "config", key), message, hint)


def describe(component: Component, *, without: tuple[str, ...] = ()) -> str:
    """Equal for components that build the same object, their children of some kinds aside."""
    kept = [c for c in component.walk() if c.kind not in without]
    return json.dumps([(c.path, c.name, c.partial, c.arguments) for c in kept], default=str)


def is_all_builtin(component: Component) -> bool:
    return all(
        catalog.is_builtin(c.kind, c.name) for c in component.walk() if c.kind not in FACTORY_KINDS
    )


def group_patterns(imodel: Component) -> list[Any]:
    return [
        group["match"]
        for c in imodel.walk()
        if c.kind == "optimizer" and catalog.is_builtin(c.kind, c.name)
        for group in c.value("groups") or ()
    ]


def try_imodel(
    resolved: ResolvedConfig, datamodule: Callable[[], Any], start: build.Start | None
) -> None:
    """Build the imodel and load its starting weights. A user's constructor fails its own run."""
    component = resolved.parts["imodel"]
    try:
        if resolved.formulas():
            resolved.linked = read_attributes(resolved, datamodule())
        imodel = build.build_imodel(resolved, lambda: build.facts_of(datamodule()))
    except Exception:
        if is_all_builtin(component):
            raise
        return
    build.initialise(imodel, resolved, start)
    if group_patterns(component):
        from dlk.imodels.base import IModel
        from dlk.optim.optimizers import NamedParameters

        if isinstance(imodel, IModel) and imodel.make_optimizer:
            imodel.make_optimizer(NamedParameters(imodel))


def try_links(resolved: ResolvedConfig, datamodule: Callable[[], Any]) -> None:
    """Refuse a link from an attribute that the datamodule lacks. Its own errors fail its runs."""
    try:
        read_attributes(resolved, datamodule())
    except ConfigError:
        raise
    except Exception:
        return


def try_alone(component: Component) -> None:
    """Build a library's component, whose constructor checks ranges and combinations."""
    if component.kind == "logger" and (package := component.hooks.needs):
        require(package, f'{component.kind} "{component.name}"')
    if is_users(component.target) or any(each.templates for each in component.walk()):
        return
    if component.kind == "optimizer" and not component.value("groups"):
        component.build({}, [sys.modules["torch"].zeros(1, 1, requires_grad=True)])
    elif component.partial or any(is_users(each.target) for each in component.walk()):
        return
    elif component.kind == "callback":
        component.build({})
    elif all(each.module.startswith("torch.nn.modules.") for each in component.walk()):
        with sys.modules["torch"].device("meta"):  # where a layer of any size costs nothing
            component.build({})
