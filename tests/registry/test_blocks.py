"""Any parameter of the user's own constructor can be a block."""

import copy
import functools
import json
import pickle
import sys
from pathlib import Path

import pytest
import torch

import dlk
from dlk.config import load_plan
from dlk.registry.resolver import BlockResolver

MINE = (Path(__file__).parent / "sources/blocks_mine.py").read_text()


def block(name, **config):
    return {"_name": name, "config": config}


SEQUENCE = block("torch.optim.lr_scheduler.SequentialLR", milestones=[])


@pytest.fixture
def imodel(lab, monkeypatch):
    monkeypatch.delitem(sys.modules, "owned", raising=False)
    Path("owned.py").write_text(MINE)
    del lab.task["datamodule"], lab.config["root"]["config"]["data_path"]
    lab.task["manager"]["config"]["max_epochs"] = 1
    lab.task["imodel"] = {
        "_name": "owned.Lit",
        "net": block("owned.Dense"),
        "optimizer": block("torch.optim.Adam", lr=0.1),
        "scheduler": None,
        "transforms": [block("owned.Add", amount=3), block("owned.doubler")],
    }
    return lab.task["imodel"]


def build(target, **blocks):
    dlk.register("model", "probe")(target)
    resolver = BlockResolver(variables=())
    component = resolver.resolve(("task", "imodel", "model"), {"_name": "probe", **blocks})
    assert resolver.faults == []
    return component.build({"total_steps": lambda: 10, "steps_per_iteration": lambda: 5})


def test_nested_blocks_are_searched_by_path_and_null_is_no_block(lab, imodel):
    lab.config["root"]["_search"] = {
        "net.width, transforms.0.amount, scheduler": [[3, 1, None], [5, 2, {"_name": "cosine"}]]
    }
    runs = lab.train()
    assert [run.name for run in runs] == [
        "width=3_amount=1_scheduler=None",
        "width=5_amount=2_scheduler=cosine",
    ]
    assert [len(lab.checkpoint(run.path)["state_dict"]["net.0.bias"]) for run in runs] == [3, 5]
    found = [(run.metrics["test_value"], run.metrics["test_scheduled"]) for run in runs]
    assert found == [(2, 0), (4, 1)]
    assert [c for c in dlk.results("runs").columns if "scheduler" in c] == ["scheduler"]
    again = dlk.Train(Path(runs[0].path, "config.json")).run()
    assert [(run.name, run.trained) for run in again] == [(runs[0].name, False)]


def test_every_change_to_a_nested_block_makes_another_run(lab, imodel):
    imodel["net"]["activation"] = {"_name": "torch.nn.ReLU", "_partial": True}
    lab.train()
    first = copy.deepcopy(imodel)
    changes = [
        lambda m: m["net"]["config"].update(width=3),
        lambda m: m["net"]["activation"].update(_name="torch.nn.GELU"),
        lambda m: m["net"]["activation"].update(_partial=False),
        lambda m: m["transforms"].reverse(),
        lambda m: m["transforms"].pop(),
        lambda m: m["transforms"].clear(),
        lambda m: m.update(scheduler={"_name": "cosine"}),
    ]
    for change in changes:
        lab.task["imodel"] = copy.deepcopy(first)
        change(lab.task["imodel"])
        with pytest.raises(dlk.ConfigError, match=r"task\.imodel"):
            lab.train()


@pytest.mark.parametrize(
    ("change", "on_line", "message"),
    [
        ({"net": block("owned.Dense", widht=3)}, '"widht"', 'Did you mean "width"'),
        ({"net": block("owned.Dense", width="wide")}, '"wide"', 'cannot take "wide"'),
        ({"net": block("owned.Dens")}, "owned.Dens", 'Did you mean "Dense"'),
        ({"net": {"_name": "owned.Dense", "width": 3}}, '"width"', "inside config"),
        ({"net": {"_target_": "owned.Dense"}}, "_target_", "with _name"),
        ({"net": [block("owned.Dense")]}, '"net"', "not a list"),
        ({"net": {"_name": "owned.Dense", "_partial": "yes"}}, "_partial", "not true or false"),
        ({"net": block("torch.nn.Dropout", p=2)}, '"net"', "between 0 and 1"),
        ({"nett": block("owned.Dense")}, '"nett"', 'Did you mean "net"'),
        ({"net": None, "config": {"net": "owned.Dense"}}, '"net"', "Give it as a block"),
        ({"net": {"left": block("owned.Dense")}}, '"net"', "builtins.dict"),
        ({"nett": None}, '"nett"', "no place"),
        ({"count": block("owned.Dense")}, '"count"', "not a block"),
        ({"transforms": block("owned.Dense") | {"_name": "torch.nn.Tanh"}}, '"transforms"', "one"),
        (
            {"transforms": [block("owned.doubler"), block("owned.Add", amount=1, x=1)]},
            '"x"',
            "no parameter",
        ),
        ({"transforms": [block("owned.doubler"), 7]}, " 7", '"transforms.1" must be an object'),
        ({"transforms": [block("torch.nn.functional.relu")]}, "functional.relu", "_partial: true"),
        ({"scheduler": SEQUENCE | {"schedulers": [block("cosine")]}}, '"schedulers"', "a function"),
        ({"_partial": True}, "_partial", "cannot be _partial"),
    ],
)
def test_a_mistake_in_a_nested_block_is_refused_on_its_line(lab, imodel, change, on_line, message):
    imodel.update(change)
    with pytest.raises(dlk.ConfigError) as raised:
        dlk.Train(lab.write()).run()
    (fault,) = raised.value.faults
    lines = Path("study.hjson").read_text().splitlines()
    assert message in f"{fault.message} {fault.hint}"
    assert on_line in "".join(lines[fault.place.line - 1 : fault.place.line + 1])
    assert not Path("runs").exists()


def test_an_annotation_gives_way_to_its_own_default(lab):
    def loose(dropout: int = 0.0, device: torch.device = "cpu", width: int = 2):
        return dropout, device

    assert build(loose, config={"dropout": 0.1, "device": "cuda"}) == (0.1, "cuda")
    for wrong in ({"dropout": "high"}, {"device": 0.5}, {"width": 0.5}):
        resolver = BlockResolver(variables=())
        resolver.resolve(("task", "imodel", "model"), block("probe", **wrong))
        assert "cannot take" in resolver.faults[0].message


def test_a_block_inside_config_gets_a_warning(lab, imodel):
    imodel["net"]["config"]["activation"] = block("torch.nn.ReLU")
    assert '"activation" looks like a block' in lab.dlk("train", lab.write(), "--dry-run").err


def test_the_command_line_reaches_nested_blocks(lab, imodel):
    def planned(*overrides):
        (run,) = load_plan(lab.config, overrides=overrides).runs
        return run.root["task"]["imodel"]

    assert planned("transforms.-2.amount=9")["transforms"][0]["config"] == {"amount": 9}
    assert planned("transforms.0=null")["transforms"] == [None, block("owned.doubler")]
    assert planned("transforms=[owned.doubler]")["transforms"] == [{"_name": "owned.doubler"}]
    assert planned("net=torch.nn.Tanh")["net"] == {"_name": "torch.nn.Tanh"}
    assert planned("imodel.head._name=torch.nn.Tanh")["head"] == {"_name": "torch.nn.Tanh"}
    assert planned("scheduler._name=cosine")["scheduler"] == {"_name": "cosine"}
    for wrong, message in [("transforms.2.amount=1", "0 to 1"), ("scheduler.warmup=1", "is null")]:
        with pytest.raises(dlk.ConfigError, match=message):
            planned(wrong)
    imodel["transforms"] = [None]
    assert planned("transforms.0=owned.doubler")["transforms"] == [{"_name": "owned.doubler"}]
    imodel["_search"] = {"head": [None, block("owned.Dense")]}
    for path in ("head", "imodel.head"):
        assert planned(f"{path}=null")["head"] is None
        assert planned(f"{path}=owned.Dense")["head"] == block("owned.Dense")


def test_a_list_holds_searches_links_and_presets(lab, imodel):
    Path("presets/transforms").mkdir(parents=True)
    Path("presets/transforms/double.hjson").write_text(json.dumps(block("owned.doubler")))
    searched = block("owned.Add") | {"_search": {"config.amount": [1, 2]}}
    imodel["transforms"] = [searched, "double", block("owned.Add")]
    imodel["_link"] = {"transforms.0.amount": "transforms.2.amount"}
    assert [run.root["task"]["imodel"]["transforms"] for run in load_plan(lab.write()).runs] == [
        [block("owned.Add", amount=n), block("owned.doubler"), block("owned.Add", amount=n)]
        for n in (1, 2)
    ]


def test_a_built_in_takes_null_and_lists_too(lab):
    lab.task["imodel"]["_search"] = {"scheduler": [None, {"_name": "cosine"}]}
    lab.task["manager"]["callbacks"] = [block("early_stopping"), None]
    lab.task["manager"]["callback@average"] = block("weight_averaging")
    train = dlk.Train(lab.config)
    assert ["scheduler" in c["root"]["task"]["imodel"] for c in train.configs] == [False, True]
    resolver = BlockResolver(variables=())
    manager = resolver.resolve(("task", "manager"), lab.task["manager"])
    assert [c.name for c in manager.children["callbacks"]] == ["early_stopping", "weight_averaging"]


def test_null_reaches_a_registered_class_and_a_sampler(lab, imodel):
    lab.plugin("import dlk, owned\ndlk.register('imodel', 'lit')(owned.Lit)")
    imodel |= {"_name": "lit", "_search": {"scheduler": [None, {"_name": "cosine"}]}}
    imodel["_search"]["net.width"] = "randint(1, 9)"
    lab.config["_sampler"] = {"_name": "tpe", "config": {"trials": 2}}
    (first, _) = lab.train("scheduler=null")
    assert first.metrics["test_scheduled"] == 0
    assert len(lab.checkpoint(first.path)["state_dict"]["net.0.bias"]) == first.params["net.width"]


def test_a_class_or_a_name_implies_the_kind_under_any_key(lab):
    built = build(
        lambda opt_g, opt_d, decay, criterion: locals(),
        opt_g=block("torch.optim.Adam", lr=0.5),
        opt_d=block("sgd", lr=0.25),
        decay=block("torch.optim.lr_scheduler.StepLR", step_size=2),
        criterion=block("mse"),
    )
    weights = [torch.zeros(1, requires_grad=True)]
    assert (built["opt_g"].func, built["opt_g"].keywords) == (torch.optim.Adam, {"lr": 0.5})
    assert built["decay"](built["opt_d"](weights)).get_last_lr() == [0.25]
    assert isinstance(built["criterion"], torch.nn.Module)


def test_partial_passes_a_factory_and_false_passes_the_object(lab):
    built = build(
        lambda layer, distance, scheduler: locals(),
        layer=block("torch.nn.Linear", out_features=3) | {"_partial": True},
        distance=block("torch.nn.functional.l1_loss", reduction="sum") | {"_partial": True},
        scheduler=block("torch.nn.Tanh") | {"_partial": False},
    )
    assert built["layer"](in_features=2).weight.shape == (3, 2)
    assert built["distance"](torch.ones(2), torch.zeros(2)) == 2
    assert isinstance(built["scheduler"], torch.nn.Tanh)


def test_a_list_fills_star_args_and_blocks_fill_a_dict(lab):
    tanh = block("torch.nn.Tanh")
    built = build(
        lambda net, heads: locals(),
        net={"_name": "torch.nn.Sequential", "args": [block("torch.nn.ReLU"), tanh]},
        heads={"_name": "builtins.dict", "left": tanh},
    )
    assert [type(layer) for layer in built["net"]] == [torch.nn.ReLU, torch.nn.Tanh]
    assert isinstance(built["heads"]["left"], torch.nn.Tanh)


def test_a_pickled_schedule_outlives_its_run(lab):
    factory = build(lambda scheduler: scheduler, scheduler=block("linear"))
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    factory(optimizer)
    saved = pickle.dumps(factory)
    del factory
    revived = pickle.loads(saved)
    assert type(revived) is functools.partial and revived.keywords["total_steps"] == 10
