import sys
from pathlib import Path

import pytest

import dlk
from dlk.registry import plugins
from dlk.registry.resolver import BlockResolver


def typed(
    lr: float = 0.1, steps: int = 1, on: bool = True, clip: float | None = 1.0, tag: str = ""
):
    return locals()


def untyped(lr=0.1, steps=1, on=True, clip=None, tag=""):
    return locals()


def build(block, supplies=None):
    resolver = BlockResolver(variables=())
    component = resolver.resolve(("model",), block)
    assert resolver.faults == []
    return component.build(supplies or {})


@pytest.mark.parametrize("target", [typed, untyped])
@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("lr", ".001", 0.001),
        ("lr", "1.e-3", 0.001),
        ("lr", 1, 1.0),
        ("steps", "10_000", 10_000),
        ("steps", 1e5, 100_000),
        ("steps", "12_500", 12_500),
        ("on", "False", False),
        ("clip", "None", None),
        ("tag", "False", "False"),
    ],
)
def test_what_python_programmers_type_gets_the_parameters_type(lab, target, key, written, meant):
    dlk.register("model", "probe")(target)
    value = build({"_name": "probe", "config": {key: written}})[key]
    assert (value, type(value)) == (meant, type(meant))


def test_numbers_joined_by_an_underscore_stay_text_where_no_type_says_otherwise(lab):
    dlk.register("model", "probe")(untyped)
    assert build({"_name": "probe", "config": {"clip": "64_32"}})["clip"] == "64_32"


def test_children_facts_and_factories_reach_their_parameters(lab):
    import torch

    @dlk.register("model", "probe")
    def probe(known: dlk.Facts, encoder, decoders, optimizer):
        return locals()

    facts, layer = dlk.Facts(input_width=3), {"_name": "torch.nn.Tanh"}
    children = {"encoder": layer, "decoder@a": layer, "decoder@b": {"_name": "torch.nn.GELU"}}
    optimizer = {"_name": "torch.optim.RMSprop", "config": {"lr": 0.5}}
    built = build({"_name": "probe", "optimizer": optimizer, **children}, {"facts": lambda: facts})
    assert built["known"] is facts and isinstance(built["encoder"], torch.nn.Tanh)
    assert [type(each) for each in built["decoders"]] == [torch.nn.Tanh, torch.nn.GELU]
    assert built["optimizer"]([torch.zeros(1, requires_grad=True)]).defaults["lr"] == 0.5


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(ValueError, match="built in"):
        dlk.register("model", "mlp")


def test_an_installed_package_registers_through_its_entry_points(lab):
    Path("extra-1.dist-info").mkdir()
    Path("extra-1.dist-info/METADATA").write_text("Name: extra\nVersion: 1\n")
    Path("extra-1.dist-info/entry_points.txt").write_text(
        "[dlk.components]\nloss.hinge = torch.nn:MultiMarginLoss\n"
    )
    sys.path.append(str(lab.path))
    plugins._load_entry_points.cache_clear()
    assert "margin" in lab.dlk("list", "loss", "hinge").out


def test_an_edited_plugin_is_read_anew(lab):
    for width in (5, 6):
        source = f"lambda: torch.nn.Linear({width}, 1)"
        lab.plugin(f"import dlk, torch\ndlk.register('model', 'probe')({source})")
        dlk.Train(lab.config)
        assert build({"_name": "probe"}).in_features == width


def test_two_studies_in_one_process_each_get_their_own_classes(lab):
    studies = []
    for width in (5, 6):
        folder = lab.path / str(width)
        folder.mkdir()
        (folder / "nets.py").write_text(
            "import dlk\nfrom dlk.models.mlp import MLP\n"
            "@dlk.register('model', 'net')\nclass Net(MLP):\n"
            f"    def __init__(self, **rest): super().__init__(hidden=[{width}], **rest)"
        )
        lab.config["_plugins"], lab.task["imodel"]["model"] = ["nets.py"], {"_name": "net"}
        lab.config["root"]["_name"] = str(width)
        lab.config["root"]["config"]["save_dir"] = f"runs{width}"
        studies.append(dlk.Train(lab.write(folder / "study.hjson")))
    for width, study in zip((5, 6), studies, strict=True):
        assert (
            lab.checkpoint(study.run()[0].path)["state_dict"]["model.head.weight"].shape[1] == width
        )


def test_two_plugins_cannot_share_a_name(lab):
    for name in ("one.py", "two.py"):
        Path(name).write_text("import dlk\ndlk.register('model', 'net')(lambda: 0)")
    lab.config["_plugins"] = ["one.py", "two.py"]
    with pytest.raises(dlk.ConfigError, match=r'"net" is already registered by .*one\.py'):
        dlk.Train(lab.config)
