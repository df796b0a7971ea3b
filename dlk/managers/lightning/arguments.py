"""From a config's arguments to a Trainer: what is refused, what is filled in, and which loop."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import pytorch_lightning as pl
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.plugins.environments import ClusterEnvironment
from pytorch_lightning.plugins.io import CheckpointIO
from pytorch_lightning.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    ParallelStrategy,
    SingleDeviceStrategy,
    Strategy,
    StrategyRegistry,
)

from dlk.errors import did_you_mean
from dlk.managers.lightning import internals
from dlk.managers.lightning.ranks import Rank
from dlk.managers.lightning.stock import StockTrainer
from dlk.managers.lightning.trainer import Trainer
from dlk.runs.context import RunContext

DEFAULT_EPOCHS = 10

_QUIET: dict[str, Any] = {
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
_ACCELERATORS = ("auto", "cpu", "gpu", "cuda", "mps")
_SHARDING = (FSDPStrategy, DeepSpeedStrategy, ModelParallelStrategy)


def with_budget(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {**arguments, **({"max_epochs": DEFAULT_EPOCHS} if _is_open(arguments) else {})}


def _is_open(arguments: Mapping[str, Any]) -> bool:
    has_no_count = arguments.get("max_epochs") is None and arguments.get("max_steps", -1) == -1
    return has_no_count and not arguments.get("max_time")


def check(arguments: Mapping[str, Any]) -> None:
    """Raise ValueError for what dlk or Lightning cannot do."""
    if arguments.get("num_nodes", 1) != 1:
        raise ValueError("num_nodes: a run trains on one machine")
    if arguments.get("limit_train_batches") == 0:
        raise ValueError("limit_train_batches is 0, so nothing would train")
    least = arguments.get("min_epochs") or 0, arguments.get("min_steps")
    if _is_open(arguments) and (least[0] > DEFAULT_EPOCHS or least[1]):
        name = "min_steps" if least[1] else "min_epochs"
        raise ValueError(
            f"{name} needs max_epochs or max_steps beside it, as a run with neither ends after "
            f"{DEFAULT_EPOCHS} epochs"
        )
    accelerator, strategy = arguments.get("accelerator", "auto"), arguments.get("strategy", "auto")
    if accelerator not in _ACCELERATORS:
        raise ValueError(f'accelerator is "{accelerator}", not auto, cpu, gpu, cuda or mps')
    if isinstance(strategy, str) and strategy != "auto":
        if strategy.lower() not in StrategyRegistry:
            hint = did_you_mean(strategy, StrategyRegistry)
            raise ValueError(f'strategy: Lightning has none named "{strategy}". {hint}'.strip())
        if accelerator == "cpu" and _class_of(strategy) in (FSDPStrategy, DeepSpeedStrategy):
            raise ValueError(f'strategy: "{strategy}" needs a GPU, and accelerator is "cpu"')
        try:
            StrategyRegistry.get(strategy.lower())
        except (ImportError, MisconfigurationException) as error:
            raise ValueError(f"strategy: {error}") from None
    # The devices may be another machine's, so the rest is checked on the CPU.
    portable = {k: v for k, v in arguments.items() if k not in ("devices", "strategy", "profiler")}
    portable |= {"accelerator": "cpu", "plugins": [Rank()], "logger": False}
    pl.Trainer(**_QUIET | portable)


def unheeded(arguments: Mapping[str, Any], *, has_loggers: bool) -> Iterator[str]:
    """A sentence for each argument that does less than under a stock Trainer."""
    if arguments.get("enable_checkpointing") is False:
        yield (
            "enable_checkpointing is false, but dlk tests from best.ckpt and resumes from "
            "last.ckpt, so it still writes both. checkpoint_frozen: false makes them smaller."
        )
    if arguments.get("logger") is not None and has_loggers:
        yield "The manager has logger blocks, so its argument `logger` has no effect."
    if arguments.get("itersize") and arguments.get("check_val_every_n_epoch") not in (1, None):
        yield "itersize says when to validate, so check_val_every_n_epoch has no effect."
    if not arguments["checkpoint_frozen"] and is_sharded(arguments):
        yield "A strategy that shards a model saves all of it: checkpoint_frozen has no effect."
    if arguments.get("limit_predict_batches") is not None:
        yield "limit_predict_batches has no effect: dlk predict gives every row a prediction."
    if arguments.get("model_registry"):
        yield "model_registry has no effect: dlk uploads none of its checkpoints."
    if any(isinstance(plugin, ClusterEnvironment) for plugin in _plugins(arguments)):
        yield "The ClusterEnvironment in plugins has no effect: dlk starts a run's ranks itself."
    if any(isinstance(plugin, CheckpointIO) for plugin in _plugins(arguments)):
        yield "The CheckpointIO in plugins serves your own checkpoints, not best.ckpt or last.ckpt."


def why_stock(arguments: Mapping[str, Any]) -> str:
    """Why the exact loop cannot serve, or "" if it can."""
    strategy = _class_of(arguments.get("strategy", "auto"))
    if strategy not in (SingleDeviceStrategy, DDPStrategy):
        return f"the strategy is {strategy.__name__}"
    if mismatch := internals.mismatch():
        return f"Lightning {pl.__version__} is not built as dlk expects ({mismatch})"
    return ""


def is_sharded(arguments: Mapping[str, Any]) -> bool:
    """Whether no rank may hold the whole model."""
    return issubclass(_class_of(arguments.get("strategy", "auto")), _SHARDING)


def is_parallel(arguments: Mapping[str, Any]) -> bool:
    """Whether a stock Trainer would make a process group even for one device."""
    return issubclass(_class_of(arguments.get("strategy", "auto")), ParallelStrategy)


def build(
    context: RunContext, given: Mapping[str, Any], rank: int = 0, *, stock: bool = False
) -> Trainer:
    """`given` holds `callbacks`, `itersize` and the arguments of Lightning's Trainer."""
    callbacks, strategy = given["callbacks"], given.get("strategy", "auto")
    has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    arguments: dict[str, Any] = {
        **_QUIET,
        "enable_progress_bar": has_bar,
        "default_root_dir": context.folder.path,
        **given,
    }
    plugins = [each for each in _plugins(given) if not isinstance(each, ClusterEnvironment)]
    arguments["plugins"] = [*plugins, Rank(rank)]
    arguments["enable_checkpointing"] = any(isinstance(each, Checkpoint) for each in callbacks)
    if arguments["itersize"]:
        arguments["check_val_every_n_epoch"] = None

    def make(strategy: str | Strategy) -> Trainer:
        arguments["strategy"] = strategy
        if stock:
            return StockTrainer(context, **arguments)
        from dlk.managers.lightning.internals.trainer import ExactTrainer

        return ExactTrainer(context, **arguments)

    if not isinstance(strategy, str):
        return make(copy.deepcopy(strategy))  # a strategy serves only one Trainer
    if strategy != "auto" and _class_of(strategy) is not DDPStrategy:
        return make(strategy)
    if (trainer := make("auto")).world_size == 1:
        return trainer
    # Without this, DDP regroups its sums after the first step, also of a resumed run.
    finds_unused = not strategy.lower().endswith("find_unused_parameters_false")
    return make(DDPStrategy(find_unused_parameters=finds_unused))


def _class_of(strategy: Any) -> type:
    if strategy == "auto":
        return SingleDeviceStrategy
    is_name = isinstance(strategy, str)
    return StrategyRegistry[strategy.lower()]["strategy"] if is_name else type(strategy)


def _plugins(arguments: Mapping[str, Any]) -> list[Any]:
    plugins = arguments.get("plugins") or []
    return list(plugins) if isinstance(plugins, list | tuple) else [plugins]
