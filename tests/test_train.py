"""`Train`, as a program or a notebook uses it."""

import copy
import json
import weakref
from pathlib import Path

import pytest
import torch

import dlk

WORSENING = (Path(__file__).parent / "sources/train_worsening.py").read_text()


@pytest.fixture
def counter(lab):
    lab.plugin(WORSENING)
    lab.task["imodel"] = {"_name": "counter"}
    return lab


def test_a_sweep_leaves_whole_run_folders_and_the_config_unchanged(lab):
    lab.config["root"]["_search"] = {"optimizer.lr": [0.01, 0.1]}
    before = copy.deepcopy(lab.config)
    results = lab.train()
    assert lab.config == before
    assert [(r.name, r.state) for r in results] == [("lr=0.01", "done"), ("lr=0.1", "done")]
    folder = results[1].path
    files = {str(p.relative_to(folder)) for p in folder.rglob("[!.]*") if p.is_file()}
    assert files == {
        *("config.json", "run.json", "log.txt", "history.jsonl", "metrics.json"),
        *("checkpoints/best.ckpt", "checkpoints/last.ckpt"),
    }
    assert lab.record(folder)["params"] == {"optimizer.lr": 0.1}
    assert [row["step"] for row in lab.history(folder)] == [4, 8]
    assert results[1].metrics["test_accuracy"] > 0.7


def test_the_best_checkpoint_is_tested_and_the_last_one_resumed(counter):
    [run] = counter.train("manager.max_epochs=4")
    assert run.metrics == {"val_loss": 1, "test_epochs": 1}
    [run] = counter.train("manager.max_epochs=5")
    assert [row["val_loss"] for row in counter.history(run.path)] == [1, 2, 3, 4, 5]
    assert run.metrics == {"val_loss": 1, "test_epochs": 1}


def test_without_a_valid_split_best_is_last(counter):
    class TrainAndTest(dlk.Train):
        def get_data(self, config):
            return {k: v for k, v in super().get_data(config).items() if k != "valid"}

    [run] = TrainAndTest(counter.config).run()
    assert run.metrics == {"test_epochs": 2}


def test_epoch_means_are_weighted_by_batch_size(lab):
    still = ["optimizer.lr=0", "model.dropout=0"]
    [whole] = lab.train(*still, "datamodule.train_batch_size=999")
    [uneven] = lab.train(
        *still, "datamodule.train_batch_size=100", "datamodule.predict_batch_size=20"
    )
    assert lab.history(uneven.path)[0] | {"step": 1} == pytest.approx(lab.history(whole.path)[0])


def test_a_failure_stays_local_and_each_log_is_its_own(counter):
    counter.config["root"]["_search"] = {"imodel.tag, imodel.fail": [["a", True], ["b", False]]}
    with pytest.raises(dlk.SweepFailed) as failure:
        counter.train()
    failed, done = failure.value.records
    assert (failed.state, done.state) == ("failed", "done")
    log = (failed.path / "log.txt").read_text()
    assert "Traceback" in log and "with tag a" in log and "with tag b" not in log
    assert counter.record(failed.path)["error"] == "KeyError: 'no such thing'"


def test_fail_fast_starts_nothing_new(counter):
    counter.config["root"]["_search"] = {"imodel.fail": [True, False]}
    with pytest.raises(dlk.SweepFailed) as failure:
        counter.train(fail_fast=True)
    assert [run.state for run in failure.value.records] == ["failed", "waiting"]


def test_a_diverged_run_is_marked_and_its_files_stay_valid_json(lab):
    with pytest.raises(dlk.SweepFailed, match="diverged") as failure:
        lab.train("optimizer.lr=1e30")
    folder = failure.value.records[0].path
    assert lab.record(folder)["diverged"]
    last_row = (folder / "history.jsonl").read_text().splitlines()[-1]
    assert json.loads(last_row, parse_constant=pytest.fail)["val_loss"] is None


def test_a_monitor_that_a_module_never_logs_is_named_with_those_it_does(counter):
    with pytest.raises(dlk.SweepFailed, match=r'"val_lose".*It reports: val_loss'):
        counter.train("monitor=val_lose", "mode=min")


@pytest.mark.parametrize("workers", [1, 2])
def test_overridden_steps_are_obeyed(lab, workers):
    class Mine(dlk.Train):
        def get_data(self, config):
            rows = [{"x": float(i), "label": int(i > 9)} for i in range(20)]
            return {"train": rows, "valid": rows[5:15]}

        def get_imodel(self, config, data):
            imodel = super().get_imodel(config, data)
            assert imodel._origin_valid_data is data["valid"] and imodel._origin_test_data is None
            imodel.register_buffer("mark", torch.tensor(7))
            return imodel

    del lab.config["root"]["config"]["data_path"]
    [run] = Mine(lab.config, workers=workers).run()
    assert lab.checkpoint(run.path)["state_dict"]["mark"] == 7
    assert lab.checkpoint(run.path)["global_step"] == 2
    assert not Mine(lab.config).run()[0].trained


def test_run_oneturn_alone_trains_the_run_that_run_would(lab):
    [reference] = lab.train("save_dir=reference")
    train = dlk.Train(lab.config)
    train.run_oneturn(train.configs[0], train.config_names[0])
    lab.assert_same_bits(reference.path, "runs/tiny")
    assert not train.run()[0].trained


def test_the_steps_work_one_by_one(lab):
    train = dlk.Train(lab.config)
    config = train.configs[0]["root"]
    data = train.get_data(config)
    datamodule, imodel = train.get_datamodule(config, data), train.get_imodel(config, data)
    manager = train.get_manager(config, "by_hand")
    manager.fit(model=imodel, datamodule=datamodule)
    assert "test_accuracy" in manager.test(model=imodel, datamodule=datamodule)[0]
    assert train.run()[0].state == "done"


def test_results_do_not_depend_on_the_workers(lab):
    lab.config["root"]["_search"] = {"seed": [0, 1, 2]}
    for one, many in zip(lab.train("save_dir=a"), lab.train("save_dir=b", workers=3), strict=True):
        lab.assert_same_bits(one.path, many.path)


def test_the_lean_step_gives_lightnings_own_bits(lab):
    overrides = ["manager.accumulate_grad_batches=3", "manager.gradient_clip_val=0.1"]
    overrides += ["scheduler=cosine"]
    [lean] = lab.train("save_dir=lean", *overrides)
    [stock] = lab.train("save_dir=stock", "manager.profiler=simple", *overrides)
    lab.assert_same_bits(lean.path, stock.path)


def test_a_dumped_config_reproduces_its_run_under_its_name(counter):
    counter.task["manager"]["config"]["limit_train_batches"] = 1.0
    counter.config["root"]["config"]["word"] = "x"
    counter.config["root"]["_link"] = {"config.word": "imodel.tag"}
    counter.config["root"]["_search"] = {"seed": [3, 4]}
    first = counter.train()[1]
    [again] = dlk.Train(first.path / "config.json", overrides=["save_dir=again"]).run()
    assert again.name == first.name == "seed=4"
    counter.assert_same_bits(first.path, again.path)


@pytest.mark.slow
def test_a_lone_run_uses_every_core_and_a_sweep_one_each(lab):
    from dlk.process.devices import cores

    del lab.config["root"]["config"]["threads"]
    # In this order, as a fork of a process that has used several threads would hang.
    for workers in (1, 2):
        [run] = lab.train(f"save_dir=by{workers}", workers=workers)
        assert lab.record(run.path)["threads"] == cores()
    lab.config["root"]["_search"] = {"seed": [1, 2]}
    assert {lab.record(run.path)["threads"] for run in lab.train()} == {1}


def test_a_logger_is_one_block(lab):
    lab.task["manager"]["logger"] = {"_name": "pytorch_lightning.loggers.CSVLogger"}
    lab.task["manager"]["logger@b"] = lab.task["manager"]["logger"] | {"config": {"name": "b"}}
    [run] = lab.train()
    assert ["val_accuracy" in t.read_text() for t in run.path.rglob("metrics.csv")] == [True, True]
    del lab.task["manager"]["logger"], lab.task["manager"]["logger@b"]
    assert not lab.train()[0].trained


LATE = (Path(__file__).parent / "sources/train_late.py").read_text()


def test_layers_made_in_setup_are_tested_and_fine_tuned_with_their_weights(lab):
    lab.plugin(LATE)
    lab.config["root"] = {"task": {"imodel": {"_name": "late"}}}
    [run] = lab.train()
    [tuned] = lab.train("imodel.lr=0", ckpt=run.path)
    assert run.metrics["test_loss"] == run.metrics["val_loss"] == tuned.metrics["test_loss"]


def test_a_block_that_only_a_subclass_understands_is_part_of_the_run(lab):
    class Mine(dlk.Train):
        def get_imodel(self, config, data):
            rate = config["task"]["imodel"]["config"]["rate"]
            config["task"]["imodel"] = copy.deepcopy(stock)
            config["task"]["imodel"]["optimizer"]["config"]["lr"] = rate
            return super().get_imodel(config, data)

    stock, lab.task["imodel"] = lab.task["imodel"], {"_name": "mine", "config": {"rate": 0.1}}
    del lab.task["datamodule"]
    assert Mine(lab.config).run()[0].trained
    lab.task["imodel"]["config"]["rate"] = 0.2
    with pytest.raises(dlk.ConfigError, match=r"rate was 0\.1 and is now 0\.2"):
        Mine(lab.config).run()


def test_a_subclass_can_train_several_named_runs_in_one_turn(lab):
    class Folds(dlk.Train):
        def run_oneturn(self, config, name):
            for fold in (1, 2):
                config["root"]["config"]["seed"] = fold
                super().run_oneturn(config, f"{name}_fold{fold}")

    Folds(lab.config).run()
    assert lab.history("runs/tiny_fold1") != lab.history("runs/tiny_fold2")
    assert lab.record("runs/tiny_fold2")["values"]["config.seed"] == 2


def test_data_that_cannot_be_pickled_still_counts_by_its_content(lab):
    def study(scale):
        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 8

            def __getitem__(self, i):
                return {"x": torch.tensor([scale * i]), "label": i % 2}

        train = dlk.Train(lab.config)
        train.get_data = lambda config: {"train": Rows(), "valid": Rows()}
        return train

    assert [study(1.0).run()[0].trained for _ in range(2)] == [True, False]
    with pytest.raises(dlk.ConfigError, match="the data changed"):
        study(2.0).run()


def test_a_folder_that_the_users_own_code_reads_counts_by_its_content(lab):
    lab.plugin(LATE)
    lab.config["root"] = {"config": {"data_path": "images"}, "task": {"imodel": {"_name": "late"}}}
    (lab.path / "images").mkdir()
    (lab.path / "images/cat.png").write_text("cat")
    lab.train()
    (lab.path / "images/cat.png").write_text("dog")
    with pytest.raises(dlk.ConfigError, match="the data changed"):
        lab.train()


def test_a_finished_run_frees_its_model(lab):
    models = []

    class Watching(dlk.Train):
        def get_imodel(self, config, data):
            assert not any(model() for model in models)
            imodel = super().get_imodel(config, data)
            models.append(weakref.ref(imodel))
            return imodel

    Watching(lab.config, workers=0, search=["seed=range(3)"]).run()
    assert len(models) == 3


def test_a_subclass_may_use_any_private_name(lab):
    class Timed(dlk.Train):
        def run_oneturn(self, config, name):
            self._start = self._project = self._job = self._current = self._options = name
            super().run_oneturn(config, name)

    assert Timed(lab.config).run()[0].state == "done"
