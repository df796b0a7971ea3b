import random

import pytest
from scipy import stats

from dlk.report import noise, verdict

ANNOUNCED = "more than the seeds explain"


def test_the_p_values_are_scipys():
    for freedom in (*range(1, 12), 60, 501):
        for t in (0.1, 2, 9, 300):
            expected = 2 * stats.t.sf(t, freedom)
            assert noise.two_sided_p(t, freedom) == pytest.approx(expected, abs=1e-12)
    a, b = [0.10, 0.52, 0.31, 0.2], [0.12, 0.53, 0.35, 0.21]
    (lead,) = noise.weigh(dict(enumerate(a)), [dict(enumerate(b))])
    assert lead.p == pytest.approx(stats.ttest_rel(a, b).pvalue)


def share_announced(settings, seeds, sweeps, draw, seed_effect=0, lead=0):
    generator, announced = random.Random(0), 0
    for _ in range(sweeps):
        luck = [seed_effect * generator.gauss() for _ in range(seeds)]
        losses = [
            {
                seed: 100 + luck[seed] + draw(generator, index) - lead * (index == 0)
                for seed in range(seeds)
            }
            for index in range(settings)
        ]
        best, *others = sorted(losses, key=lambda each: sum(each.values()))
        announced += all(each.finding == "clear" for each in noise.weigh(best, others))
    return announced / sweeps


def normal(generator, index):
    return generator.gauss()


def uneven(generator, index):
    return generator.gauss() * (10 if index else 1)


def counts(generator, index):
    return round(generator.gauss())


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
def test_at_most_one_sweep_in_twenty_announces_a_lead_among_equal_settings(seeds):
    for settings, sweeps in [(2, 2000), (3, 300), (20, 40), (200, 10)]:
        for draw, seed_effect in [(normal, 0), (uneven, 5), (counts, 0)]:
            assert share_announced(settings, seeds, sweeps, draw, seed_effect) <= 0.05


@pytest.mark.parametrize("seed_effect", [0, 20])
def test_a_true_lead_is_found_however_much_the_seed_moves_all_settings(seed_effect):
    assert share_announced(20, 5, 100, normal, seed_effect, lead=5) >= 0.8


def test_a_lead_must_be_wider_to_be_the_best_of_many(sweep):
    sweep.seeds([1.0, 2.0, 3.0], lr=0.1)
    sweep.seeds([1.8, 3.0, 4.2], lr=0.2)
    assert ANNOUNCED in sweep.text()
    for lr in range(1, 9):
        sweep.seeds([1.8, 3.0, 4.2], lr=lr)
    assert "noise (paired t-test at the 4% level, corrected for 9 comparisons)" in sweep.text()


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ([0.10, 0.12], [0.13, 0.11], "by 0.0100, which is within seed noise"),
        ([0.10, 0.11], [0.50, 0.51], f"by 0.4000, {ANNOUNCED}"),
        ([0.1, 0.5, 0.9], [0.110, 0.511, 0.909], f"by 0.0100, {ANNOUNCED}"),
        ([15 / 300, 18 / 300], [16 / 300, 19 / 300], "within seed noise"),
        ([0.1], [0.2], "with one seed, that may be chance"),
        ([0.1], [0.2, 0.21], "with one seed, that may be chance"),
        ([15 / 300] * 2, [16 / 300] * 2, "No seed changes either score"),
        ([0.3] * 5, [0.1 + 0.2] * 5, "It ties"),
        ([0.25, 0.5], [0.25000003, 0.50000003], "It ties"),
        ([0.25, 0.5], [0.5, 0.25], "It ties with the runner-up (lr=0.2)."),
        ([0.2, 0.3, 0.0], [0.15, 0.25], "but trails by 0.0500 on the 2 seeds that they share"),
        ([1e300, 1.1e300], [1.2e300, 1.1e300], "within seed noise"),
    ],
)
def test_the_answer_weighs_the_lead_against_the_seeds(sweep, first, second, words):
    sweep.seeds(first, lr=0.1)
    sweep.seeds(second, lr=0.2)
    margin = verdict.answer(sweep.board())[1]
    assert words in margin
    assert (ANNOUNCED in margin) == (ANNOUNCED in words)


def test_settings_with_other_seeds_are_compared_unpaired(sweep):
    for seed, loss in enumerate([0.10, 0.11, 0.12, 0.50, 0.52, 0.51]):
        sweep.add(loss, lr=0.1 if seed < 3 else 0.2, seed=seed)
    assert f"{ANNOUNCED} (t-test" in sweep.text()


def test_no_lead_is_announced_over_a_rival_further_down_or_on_survivors(sweep):
    sweep.seeds([0.100, 0.111, 0.120], lr=0.1)
    sweep.seeds([0.500, 0.510, 0.521], lr=0.2)
    assert ANNOUNCED in sweep.text()
    lost = [sweep.add(lr=lr, seed=3, state="failed") for lr in (0.1, 0.2)]
    assert "only on the seeds for which it has a score" in sweep.text()
    for folder in lost:
        (folder.path / "run.json").unlink()
    sweep.seeds([0.05, 0.9, 2.0], lr=0.3)
    assert "within seed noise of 1 setting further down" in sweep.text()


def test_no_lead_is_announced_across_versions_of_the_code(sweep):
    sweep.seeds([0.1, 0.11, 0.12], lr=0.1, stale=True)
    sweep.seeds([0.9, 0.92, 0.91], lr=0.2, stale=True)

    assert verdict.answer(sweep.board())[1].endswith(
        "are stale, and may differ in their code or data."
    )
