import pytest

from dlk.config import list_presets

GRID = "_search: {optimizer.lr: [0.1, 0.2], model.hidden: [[64], [64, 32]], seed: [0, 1]}"


def imodel(run):
    return run.root["task"]["imodel"]


def test_short_paths_reach_values_that_the_file_does_not_spell_out(configs):
    run = configs.plan(configs.study(GRID)).runs[3]
    assert run.name == "lr=0.2_hidden=64-32_seed=0"
    assert run.params == {"optimizer.lr": 0.2, "model.hidden": [64, 32], "seed": 0}
    assert run.paths["optimizer.lr"] == "task.imodel.optimizer.config.lr"
    assert imodel(run)["optimizer"] == {"_name": "adamw", "config": {"lr": 0.2}}
    assert run.root["config"]["seed"] == 0


@pytest.mark.parametrize(
    "path",
    ["task.imodel.optimizer.config.lr", "imodel.optimizer.lr", "optimizer.config.lr"],
)
def test_every_spelling_of_a_path_gives_the_same_runs(configs, path):
    runs = [
        [(run.name, run.root) for run in configs.plan(configs.study(search)).runs]
        for search in (f"_search: {{{path}: [1, 2]}}", "_search: {optimizer.lr: [1, 2]}")
    ]
    assert runs[0] == runs[1]


def test_short_paths_are_resolved_after_inheritance(configs):
    configs.preset("task/kit", "imodel: {optimizer: {config: {lr: 0, betas: [1, 2]}}}")
    plan = configs.plan('root: {task: {_base: "kit"}, _search: {optimizer.betas.-1: [5, 6]}}')
    assert imodel(plan.runs[1])["optimizer"]["config"] == {"lr": 0, "betas": [1, 6]}


def test_the_core_reading_wins_over_a_short_one(configs):
    plan = configs.plan("root: {loss: {}, model: {loss: {}}, _search: {loss.config.a: [1]}}")
    assert plan.runs[0].root == {"loss": {"config": {"a": 1}}, "model": {"loss": {}}}


def test_a_config_block_may_search_any_new_key(configs):
    text = "root: {loss: {config: {w: 0}}, config: {_search: {w: [1], mod: [2]}}}"
    assert configs.plan(text).runs[0].root["config"] == {"w": 1, "mod": 2}


def test_paired_values_move_together(configs):
    search = '_search: {"model.hidden, optimizer.lr": [[[64], 0.01], [[128], 0.003]]}'
    assert [run.params for run in configs.plan(configs.study(search)).runs] == [
        {"model.hidden": [64], "optimizer.lr": 0.01},
        {"model.hidden": [128], "optimizer.lr": 0.003},
    ]


def test_a_parameter_is_searched_inside_each_searched_block(configs):
    configs.preset("scheduler/ramp", "_name: ramp\nconfig: {floor: 1}")
    search = '_search: {scheduler.warmup: [1, 2], scheduler: ["ramp", {_name: "flat"}]}'
    runs = configs.plan(configs.study(search)).runs
    assert [run.name for run in runs][1:3] == ["warmup=2_scheduler=ramp", "warmup=1_scheduler=flat"]
    assert imodel(runs[1])["scheduler"] == {"_name": "ramp", "config": {"floor": 1, "warmup": 2}}


def test_searches_inside_candidates_vary_fastest_and_by_key_order(configs):
    text = """root: {model: {}, loss: {}, _search: {
        loss: [{_name: "x", config: {_search: {a: [1, 2]}}}, {_name: "y"}]
        model: [{_name: "m", config: {_search: {b: [1, 2]}}}]
    }}"""
    assert configs.names(text) == [
        "loss=x_a=1_model=m_b=1",
        "loss=x_a=2_model=m_b=1",
        "loss=x_a=1_model=m_b=2",
        "loss=x_a=2_model=m_b=2",
        "loss=y_model=m_b=1",
        "loss=y_model=m_b=2",
    ]


def test_one_key_searched_in_two_blocks_is_qualified(configs):
    block = "{config: {_search: {drop: [0, 1]}}}"
    run = configs.plan(f"root: {{model: {{encoder: {block}, decoder: {block}}}}}").runs[1]
    assert run.params == {"encoder.drop": 1, "decoder.drop": 0}
    assert run.name == "encoder.drop=1_decoder.drop=0"


def test_blocks_with_one_name_are_told_apart_by_their_contents(configs):
    search = '_search: {loss: [{_name: "a", config: {w: 1}}, {_name: "a", config: {w: 2}}]}'
    assert configs.names(configs.study(search)) == ["loss=a,w-1", "loss=a,w-2"]


def test_exclude_drops_matching_points_and_warns_of_a_rule_that_matches_none(configs):
    rules = "_exclude: [{optimizer.lr: 0.1, model.dropout: 0}, {optimizer.lr: 7}]"
    search = f"_search: {{optimizer.lr: [0.1, 0.2], model.dropout: [0.0, 0.5]}}, {rules}"
    plan = configs.plan(configs.study(search))
    assert [tuple(run.params.values()) for run in plan.runs] == [(0.2, 0), (0.1, 0.5), (0.2, 0.5)]
    assert [(w.place.line, "7" in w.message) for w in plan.warnings] == [(4, True)]


def test_exclude_matches_a_block_by_its_name(configs):
    search = '_search: {loss: [{_name: "a"}, {_name: "b"}], seed: [0, 1]}'
    text = configs.study(f'{search}, _exclude: [{{loss: "b", seed: 1}}]')
    assert configs.names(text) == ["loss=a_seed=0", "loss=b_seed=0", "loss=a_seed=1"]


@pytest.mark.parametrize(
    ("root", "words"),
    [
        ("config: {_search: {a: []}}", ['"a"', "empty"]),
        ("config: {_search: {a: [1, 1]}}", ["duplicate", "twice"]),
        ('config: {_search: {"a, b": [[1, 2], [3]]}}', ["2 values"]),
        ("config: {_search: {a: [1]}, _exclude: [{a: 1}]}", ["every run"]),
        ("config: {_exclude: {a: 1}}", ["list of objects"]),
        ('config: {a: [1, "*@*"]}', ["config.a.1", "required"]),
        ("config: {a: {_search: {b: [1]}}}", ["_search", "config data"]),
        ('config: {a: [{_base: "x"}]}', ["_base", "config data"]),
        ('config: {a: [{b: 1, _link: {b: "c"}}]}', ["_link", "list"]),
        ('config: {_search: {_name: ["a"]}}', ["_name"]),
        ('loss: {_name: "a", _search: {_base: ["a"]}}', ["_base", "_name"]),
        ('loss: {_base: "a", _search: {_base: ["a"]}}', ["another _base"]),
        ('loss: "loop"', ["cycle", "loop.hjson"]),
        ('loss: "../loss/a"', ["no loss preset"]),
        ("loss: {}, _search: {los.w: [1]}", ['Did you mean "loss"']),
        ("_search: {sead: [1]}", ['Did you mean "seed"']),
        ('_search: {optimiser: [{_name: "a"}]}', ['Did you mean "optimizer"']),
        ("loss: {_search: {w: [1]}}", ["config.w"]),
        (
            "model: {encoder: {module: {}}, decoder: {module: {}}}, _search: {module.w: [1]}",
            ["ambiguous", "model.encoder.module.w"],
        ),
        ('_focus: {a: ""}', ["beside root"]),
    ],
)
def test_a_mistake_is_named_with_its_line(configs, root, words):
    configs.preset("loss/a", "_name: a")
    configs.preset("loss/loop", '\n_base: "loop"')
    (fault,) = configs.faults(f"root: {{\n{root}\n}}")
    assert fault.place.line == 2
    for word in words:
        assert word in str(fault)


def test_all_faults_come_in_one_report_each_once(configs):
    text = """root: {
        optimiser: {}
        loss: "absent"
        config: {_search: {a: 3, b: [1, 2]}}
    }
    _focs: {}"""
    assert sorted(f.place.line or 0 for f in configs.faults(text, "oops")) == [0, 2, 3, 4, 6]


@pytest.mark.parametrize(
    "root",
    [
        "config: {_search: {%s}}" % ", ".join(f'k{i}: "range(10)"' for i in range(10)),  # noqa: UP031
        ", ".join(f'"loss@{i}": "wide"' for i in range(2)),
        '_search: {loss: ["wide"], "loss@b": ["wide"]}',
    ],
)
def test_a_huge_grid_is_refused_before_it_is_multiplied_out(configs, root):
    configs.preset("loss/wide", 'config: {_search: {a: "range(1000)"}}')
    assert "the limit is 100,000" in configs.faults(f"root: {{{root}}}")[0].message


def test_presets_that_multiply_are_refused(configs):
    for level in range(30):
        configs.preset(f"module/{level}", f'"module@a": "{level + 1}", "module@b": "{level + 1}"')
    configs.preset("module/30", "{}")
    assert "limit" in configs.faults('root: {module: "0"}')[0].message


def test_given_presets_come_before_those_beside_the_config(configs):
    configs.preset("loss/a", "_name: beside")
    given = configs.folder / "given"
    (given / "loss").mkdir(parents=True)
    (given / "loss" / "a.hjson").write_text("_name: given")
    assert configs.plan('root: {loss: "a"}').runs[0].root["loss"] == {"_name": "beside"}
    run = configs.plan('root: {loss: "a"}', presets=[given]).runs[0]
    assert run.root["loss"] == {"_name": "given"}
    assert list_presets([given, configs.folder / "presets"])["loss"]["a"].parent.parent == given


def test_a_value_knows_where_it_was_written(configs):
    preset = configs.preset("loss/a", "_name: a\nconfig: {\nw: 1\nv: 2\n}")
    text = """root: {
        loss: {_base: "a"}
        config: {
            x: 5
            _search: {y: [
                1
                2
            ]}
        }
        _link: {x: "loss.v"}
    }"""
    run = configs.plan(text, "loss.u=3").runs[1]
    assert run.place(["loss", "config", "w"]) == (str(preset), 3)
    assert run.place(["loss", "config", "v"]) == (str(configs.file), 4)
    assert run.place(["config", "y"]).line == 7
    assert run.place(["config", "absent", 0]).line == 3
    assert str(run.place(["loss", "config", "u"])) == "command line"


def test_a_plan_that_would_fill_the_memory_is_refused(configs):
    axes = ", ".join(f'{key}: "range(10)"' for key in "abc")
    text = f'root: {{config: {{text: "{"x" * 2_000_000}", _search: {{{axes}}}}}}}'
    assert "bytes" in configs.faults(text)[0].message
