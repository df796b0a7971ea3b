"""What the exact loop cannot serve trains on Lightning's own, and dlk says so."""

import ast
import re
import runpy
from pathlib import Path

import pytest
import torch
from pytorch_lightning import strategies
from torch.distributed.fsdp import FSDPModule, fully_shard

import dlk
from dlk.managers.lightning import internals

IDIOMS = runpy.run_path(str(Path(__file__).with_name("idioms.py")))["ALL"]
Plain = IDIOMS["Plain"]


class OneDevice(strategies.SingleDeviceStrategy):
    pass


class SeveralDevices(strategies.DDPStrategy):
    pass


class Wide(Plain):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(4, 2)  # a row for each rank

    def forward(self, x):
        return super().forward(x).sum(1, keepdim=True)


class Sharded(Wide):
    def configure_model(self):
        if not isinstance(self.backbone, FSDPModule):
            for layer in (self.backbone, self.head):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    def on_train_batch_start(self, batch, batch_idx):
        assert self.global_step != 3 or self.trainer.ckpt_path, "crash"

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch), sync_dist=True)

    test_dataloader = Plain.val_dataloader


@pytest.fixture(autouse=True)
def registered():
    registry, split = strategies.StrategyRegistry, strategies.ModelParallelStrategy
    registry.register("one", OneDevice)
    registry.register("several", SeveralDevices)
    sizes = {"data_parallel_size": 2, "tensor_parallel_size": 1}
    registry.register("in_parts", split, **sizes)
    registry.register("joined", split, **sizes, save_distributed_checkpoint=False)
    yield
    for name in ("one", "several", "in_parts", "joined"):
        registry.remove(name)
    internals.mismatch.cache_clear()


@pytest.mark.parametrize("name", ["MetricObjects", "StepBudget", "StochasticAveraging"])
def test_a_custom_strategy_gives_the_exact_loops_result(lab, study, name):
    study.use(IDIOMS[name], **IDIOMS[name].arguments)
    exact, stock = study.train(), study.train("save_dir=stock", "manager.strategy=one")
    assert stock.metrics == exact.metrics
    assert "because the strategy is OneDevice. A resumed run" in study.notices(stock)
    scores = [[row.get("val_loss") for row in lab.history(run.path)] for run in (exact, stock)]
    assert [*filter(None, scores[0])] == [*filter(None, scores[1])]


@pytest.mark.parametrize("kind", [OneDevice, strategies.DDPStrategy])
def test_a_strategy_and_plugins_can_be_blocks(lab, study, kind):
    study.use(Plain)
    dlk.register("strategy", "given")(kind)
    lab.config["root"]["task"]["manager"] |= {
        "strategy": {"_name": "given"},
        "plugins": [{"_name": "pytorch_lightning.plugins.DoublePrecision"}],
    }
    run = study.train()
    assert lab.checkpoint(run.path)["state_dict"]["head.bias"].dtype == torch.double
    assert ("own loop" in study.notices(run)) == (kind is OneDevice)


def test_the_stock_loop_resumes_and_stays_stopped_early(lab, study):
    study.use(IDIOMS["EarlyStopping"], strategy="one", max_epochs=9)
    unbroken, (resumed, attempts) = study.train(), study.train_with_stops("save_dir=broken")
    assert attempts > 3
    steps = [[row["step"] for row in lab.history(run.path)] for run in (unbroken, resumed)]
    assert steps == [[4, 8], [4, 8]]


def test_built_in_data_is_shared_out_under_a_custom_strategy(lab):
    still = ["optimizer.lr=0", "manager.accelerator=cpu", "manager.itersize=64"]
    [one] = lab.train(*still)
    [two] = lab.train(*still, "manager.devices=2", "manager.strategy=several")
    assert two.metrics == one.metrics
    assert [row["step"] for row in lab.history(two.path) if "val_loss" in row] == [1, 2, 3, 4]


@pytest.mark.parametrize("strategy", ["in_parts", "joined"])
@pytest.mark.slow
def test_a_sharded_model_resumes_and_tests_its_best_weights(lab, study, strategy):
    study.use(Sharded, strategy=strategy, devices=2, max_epochs=4, checkpoint_steps=1)
    with pytest.raises(dlk.SweepFailed, match="crash"):
        study.train(workers=2)
    run = study.train(workers=2)
    scores = [row["val_loss"] for row in lab.history(run.path)]
    assert len(scores) == 4 and "resuming from step 3" in (run.path / "log.txt").read_text()
    assert run.metrics["test_loss"] == run.metrics["val_loss"] == min(scores)
    study.use(Wide)
    if strategy == "joined":
        study.train("save_dir=tuned", ckpt=run.path)
    else:
        assert len([*run.path.glob("checkpoints/*.shards")]) == 2
        with pytest.raises(
            (dlk.ConfigError, dlk.SweepFailed), match="saved these weights in parts"
        ):
            study.train("save_dir=tuned", ckpt=run.path)


def test_a_lightning_with_other_internals_gets_the_stock_loop(lab, study, monkeypatch):
    study.use(Plain)
    exact = study.train()
    with monkeypatch.context() as patch:
        patch.delattr("pytorch_lightning.loops._FitLoop._skip_backward")
        internals.mismatch.cache_clear()
        study.stop_after(4, "save_dir=other")
    assert "no attribute '_skip_backward'" in lab.record("other/run")["notices"][0]

    internals.mismatch.cache_clear()
    resumed = study.train("save_dir=other")
    assert "because the run began on it" in study.notices(resumed)
    torch.testing.assert_close(resumed.metrics, exact.metrics)


def test_every_private_name_of_lightnings_that_dlk_uses_is_guarded():
    used, guarded = set(), set(re.findall(r"\w+", repr(internals.EXPECTED).replace("\\n", " ")))
    for path in Path(internals.__file__).parent.glob("*.py"):
        source = path.read_text()
        nodes = list(ast.walk(ast.parse(source)))
        used |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        guarded |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        stores = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store))
        guarded |= {text[5:] for text in map(ast.unparse, stores) if text.startswith("self.")}
    tried_out = {"_start_profiler", "_stop_profiler", "_forward_cache", "_compiler_ctx"}
    not_lightnings = {"_update_count", "_defaults", "_backward_hooks", "_optimizer_step_pre_hooks"}
    assert {
        name for name in used if re.match("_[a-z]", name)
    } - guarded == tried_out | not_lightnings
    assert internals.mismatch() == ""
