"""Everything that touches Lightning's internals. Ask `mismatch` before importing its modules."""

from __future__ import annotations

import functools
import importlib
import inspect
import operator
from collections.abc import Callable

import pytorch_lightning as pl

from dlk.managers.lightning.ranks import Rank

# What these modules use, by its path from a Trainer. A call shows its arguments, `_` for each
# that is passed by position.
EXPECTED = {
    "": "_run_stage()",
    "_accelerator_connector": "use_distributed_sampler",
    "_checkpoint_connector": """_loaded_checkpoint dump_checkpoint(_)
        _parse_ckpt_path(_,_,model_provided,model_connected)
        _restore_modules_and_callbacks(_) restore(_) restore_model() restore_datamodule()
        restore_callbacks() restore_optimizers() restore_optimizers_and_schedulers()""",
    "_data_connector": "_prepare_dataloader(_,shuffle,mode)",
    "_logger_connector": """_callback_metrics _first_loop_iter _current_fx on_batch_start(_)
        on_batch_end() update_train_step_metrics()""",
    "_signal_connector": "register_signal_handlers()",
    "strategy": "_launcher load_model_state_dict(_,strict)",
    "fit_loop": """__init__(_,_,_) _combined_loader _data_fetcher
        _last_train_dl_reload_epoch _should_reload_train_dl _skip_backward max_batches run()
        setup_data() on_run_start() on_advance_start() on_advance_end() on_run_end()
        on_iteration_done() epoch_progress.current.processed
        epoch_progress.total.ready epoch_progress.total.completed""",
    "fit_loop.epoch_loop": """_results._extract_batch_size(_,_,_) _batches_that_stepped
        _on_before_fetch() _on_after_fetch() _should_accumulate()
        _num_ready_batches_reached() reset() done
        advance(_) on_advance_end(_)
        update_lr_schedulers(_,update_plateau_schedulers)
        automatic_optimization.optim_progress.optimizer.step.increment_completed()""",
    "fit_loop.epoch_loop.batch_progress": """current.ready current.completed is_last_batch
        increment_ready() increment_started() increment_processed() increment_completed()""",
    "fit_loop.epoch_loop.val_loop": """_combined_loader _results _has_run
        _seen_batches_per_dataloader run() setup_data() on_run_start()""",
}


@functools.cache
def mismatch() -> str:
    """What the installed Lightning lacks of all that the exact loop needs, or "" if nothing."""
    try:
        importlib.import_module(f"{__name__}.trainer")
        trainer = pl.Trainer(accelerator="cpu", devices=1, barebones=True, plugins=[Rank()])
        for owner, members in EXPECTED.items():
            for member in members.split():
                path, is_call, arguments = f"{owner}.{member}".strip(".)").partition("(")
                found = operator.attrgetter(path)(trainer)
                if is_call and not _takes(found, arguments.split(",") if arguments else []):
                    return f"{path} takes other arguments"
        importlib.import_module(f"{__name__}.lean").try_out()
        importlib.import_module(f"{__name__}.state").try_out()
    except (ImportError, AttributeError, KeyError, TypeError) as error:
        return str(error).partition(" (")[0]
    return ""


def _takes(function: Callable[..., object], arguments: list[str]) -> bool:
    keywords = dict.fromkeys(name for name in arguments if name != "_")
    try:
        inspect.signature(function).bind(*range(arguments.count("_")), **keywords)
    except TypeError:
        return False
    return True
