import json
import random
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

import dlk
from dlk.config import Requirement
from dlk.errors import SweepFailed
from dlk.report import leaderboard, noise
from dlk.sweep.search.race import replay

NOISY = Path(__file__).with_name("noisy.py")


@pytest.fixture
def study(lab):
    def make(levels, seeds=6, race=True, **fixed):
        lab.config = {
            "_race": race,
            "root": {
                "_search": {"manager.level": levels, "seed": f"range({seeds})"},
                "config": {"save_dir": "runs"},
                "task": {"manager": {"_name": "noisy", "config": fixed}},
            },
        }
        lab.plugin(NOISY.read_text())

    return make


def seeds_by_level(results):
    return Counter(result.params["manager.level"] for result in results)


def names(results):
    return [result.name for result in results]


def winner(save_dir="runs"):
    return leaderboard.load(Path(save_dir)).best_run.record.params["manager.level"]


def race(table, margin=0.0):
    def losses_of(setting, n):
        return dict(enumerate(table[setting][:n]))

    progress = replay(len(table), len(table[0]), losses_of, margin)
    return progress, [losses_of(each, progress.wanted[each]) for each in progress.racing]


def tables(means, seeds, count, draw=random.Random.gauss):
    rng = random.Random(0)
    return ([[mean + draw(rng) for _ in range(seeds)] for mean in means] for _ in range(count))


@pytest.mark.parametrize(("settings", "seeds"), [(2, 3), (2, 10), (5, 5), (24, 10)])
@pytest.mark.parametrize("draw", [random.Random.gauss, lambda rng: round(rng.gauss())])
def test_at_most_one_race_in_twenty_announces_a_lead_among_equals(settings, seeds, draw):
    announced = 0
    for table in tables([100] * settings, seeds, 300, draw):
        progress, (best, *others) = race(table)
        announced += all(lead.finding == "clear" for lead in noise.weigh(best, others, seeds - 1))
        assert settings < 24 or sum(progress.wanted) <= 80
    assert announced <= 15


def test_a_race_finds_the_best_setting_about_as_often_as_the_grid():
    hits = Counter()
    for table in tables([0.4 * rank for rank in range(24)], 10, 200):
        hits["race"] += race(table)[0].racing[0] == 0
        hits["grid"] += min(table, key=sum) is table[0]
    assert hits["race"] >= hits["grid"] - 6


def test_a_race_ends_at_a_clear_lead_within_its_margin_or_if_seeds_change_nothing():
    (clear,), (close,) = tables([0, 50, 60], 10, 1), tables([0, 0], 10, 1)

    assert max(race(clear)[0].wanted) <= 3
    assert max(race(close, margin=50)[0].wanted) <= 3 < max(race(close)[0].wanted)
    assert race([[1.0] * 10, [2.0] * 10])[0].wanted == [3, 3]


def test_seeds_go_to_the_settings_that_may_still_win(lab, study):
    study([0, 0.001, *range(5, 15)])
    results = lab.train()
    seeds = seeds_by_level(results)

    assert seeds[0] == seeds[0.001] == 6 and seeds[14] == 1 and len(results) < 36
    assert {
        r.params["manager.level"] for r in results if not lab.record(r.path)["dropped_out"]
    } == {0, 0.001}
    assert [(r.name, r.trained) for r in lab.train()] == [(name, False) for name in names(results)]
    assert len(lab.train("_race=false")) == 72


def test_a_race_is_the_same_when_it_is_broken_off_shared_or_copied(lab, study):
    study([0, 0.02, 0.04, 3], seeds=4)
    whole = names(lab.train("save_dir=whole"))
    Path(".cache").mkdir()
    Path(".cache/stop").write_text(json.dumps([0.0, 2]))
    with pytest.raises(KeyboardInterrupt):
        lab.train()
    Path(".cache/stop").unlink()
    commands = [lab.spawn("train", lab.write(), "--workers", 2) for _ in range(2)]

    assert [command.wait() for command in commands] == [0, 0]
    shutil.copytree("runs", "copy", ignore=shutil.ignore_patterns(".*"))
    assert [(r.name, r.trained) for r in lab.train("save_dir=copy")] == [(n, False) for n in whole]
    assert winner("copy") == winner("whole")


def test_a_lucky_drop_out_never_wins(lab, study):
    study([0, 0.001, 0.5], seeds=8, first=-10, later=20)
    seeds = seeds_by_level(lab.train())

    assert seeds[0.5] < seeds[0] and winner() in (0, 0.001)


def test_settings_that_fail_or_break_the_requirement_give_up_their_places(lab, study):
    study("range(12)", seeds=4, fails=[2, 1])
    lab.config["_require"] = "val_level >= 2"
    with pytest.raises(SweepFailed) as failure:
        lab.train()
    seeds = seeds_by_level(failure.value.records)

    assert (seeds[0], seeds[2]) == (1, 2) and seeds[3] == seeds[4] > 2 and winner() == 3


def test_each_group_races_alone_and_a_later_stage_gets_all_the_seeds(lab, study):
    study([0, 50, 100], seeds=7)
    lab.config["root"]["_search"]["manager.first"] = [0, 9]
    lab.config["_compare"] = ["manager.first"]
    lab.config["_stages"] = {"tune": {}, "last": {"_weights": False, "manager.later": 1}}
    results = lab.train()
    stages = Counter(result.path.parent.name for result in results)

    assert stages["tune"] <= 20 and stages["last"] == 14
    assert seeds_by_level(results[-14:]) == {0: 14}
    assert not any(result.trained for result in lab.train())


def test_a_samplers_trials_get_one_seed_each_and_then_race(lab, study):
    study("uniform(0, 50)", seeds=4)
    lab.config["_sampler"] = {"_name": "tpe", "config": {"trials": 12, "startup": 4}}
    results = lab.train()
    seeds = seeds_by_level(results)

    assert len(seeds) == 12 and seeds[max(seeds)] == 1 and seeds[min(seeds)] > 2
    assert [(r.name, r.trained) for r in lab.train()] == [(name, False) for name in names(results)]


def test_a_changed_requirement_ranks_anew_and_trains_nothing(lab, study):
    study([0, 5, 9], seeds=1, race=False)
    lab.train()
    lab.train("manager.level=20")

    assert not any(result.trained for result in lab.train("_require=val_level > 3"))
    assert winner() == 5 and len(dlk.results("runs")) == 4
    dlk.Train("runs/level=9_seed=0/config.json", overrides=["manager.level=1"]).run()
    assert winner() == 5


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({"_race": {"margin": -1}}, "_race cannot be"),
        ({"_race": {"margn": 1}}, "_race cannot be"),
        ({"_race": "yes"}, "_race cannot be"),
        ({"_stages": {f"s{i}": {} for i in range(33)}}, "the limit is 32"),
        ({"_require": "val_loss"}, "no condition on metrics"),
        ({"_require": "val_loss <"}, "no condition on metrics"),
        ({"_require": "open(x) < 1"}, "no condition on metrics"),
        ({"_require": "test_loss < 1"}, "the test split must not choose"),
    ],
)
def test_a_bad_section_is_refused_with_its_line(lab, study, section, words):
    study([0, 1])
    lab.config |= section
    run = lab.dlk("train", lab.write())

    assert run.code == 2 and words in run.err and "study.hjson:" in run.err


@pytest.mark.parametrize(
    ("text", "shortfall"),
    [
        ("val/acc > 0.5 and parameters / 1e6 <= 2", None),
        ("val/acc > 1 and parameters<1e6", 1e6 + 0.25),
        ("`top-5` > 3 or ndcg@10 > 2", 1),
        ("val_gone < 1", float("inf")),
    ],
)
def test_a_requirement_says_how_far_it_is_from_being_met(text, shortfall):
    means = {"val/acc": 0.75, "parameters": 2e6, "top-5": 1, "ndcg@10": 1}
    assert Requirement(text).shortfall(means) == shortfall


def test_the_manuals_examples_train(lab, repository):
    page = (repository / "docs/search.md").read_text()
    raced, sampled = re.findall(r"```hjson\n(.*?)```", page, re.DOTALL)
    Path("raced.hjson").write_text(raced)
    Path("sampled.hjson").write_text(sampled)
    small = ["_sampler.trials=3", "manager.max_epochs=1"]
    own, *others = dlk.Train("sampled.hjson", overrides=small, workers=0).run()

    assert lab.record(own.path)["values"]["task.imodel.optimizer._name"] == "adamw"
    assert all(("sgd" in run.name) == ("momentum" in run.name) for run in others)
    assert len(json.loads(lab.dlk("train", "raced.hjson", "--dry-run", "--json").out)) == 8
