"""Seeded simulations of a noisy model. Run with `-s` to see the rates."""

import random

import pytest

from dejarun._experiments.suite import statistics
from dejarun._experiments.suite.statistics import interval, paired


def simulate(before, after, tapes, trials, uneven, suites=500):
    """The share of suites called a regression, and the share whose interval holds the true difference."""
    rng = random.Random(1)

    def passes(rate):
        return sum(rng.random() < rate for _ in range(trials)), trials

    called = covered = 0
    for _ in range(suites):
        # Over all tapes, ease ** (1 / rate - 1) averages `rate`; a hard tape is hard on both sides.
        eases = [rng.random() for _ in range(tapes)]
        result = paired(*([passes(e ** (1 / rate - 1) if uneven else rate) for e in eases] for rate in (before, after)))
        called += result.regression
        covered += result.low <= after - before <= result.high
    print(f"\n{before} to {after}, {tapes=} {trials=} {uneven=}: called {called / suites}, covered {covered / suites}")
    return called / suites, covered / suites


@pytest.mark.parametrize("uneven", [False, True])
@pytest.mark.parametrize(("rate", "tapes", "trials"), [(0.9, 100, 1), (0.9, 100, 5), (0.5, 20, 10), (0.7, 6, 3)])
def test_an_unchanged_model_is_seldom_a_regression(rate, tapes, trials, uneven):
    called, covered = simulate(rate, rate, tapes, trials, uneven, suites=1000)
    assert called <= 0.05 and covered >= 0.93


@pytest.mark.parametrize("uneven", [False, True])
@pytest.mark.parametrize("trials", [1, 5])
def test_a_drop_from_90_to_70_percent_is_caught(trials, uneven):
    called, covered = simulate(0.9, 0.7, 100, trials, uneven)
    assert called >= 0.9 and covered >= 0.92


@pytest.mark.parametrize("baseline_trials", ["one recording", "as many"])
@pytest.mark.parametrize(("tapes", "trials"), [(6, 10), (10, 5), (12, 3), (20, 10), (60, 3)])
def test_an_unchanged_model_is_seldom_a_regression_against_any_baseline(tapes, trials, baseline_trials):
    rng, sides = random.Random(2), (1 if baseline_trials == "one recording" else trials, trials)
    for rate in (0.5, 0.8, 0.9, 0.97):
        suites = (
            [[(sum(rng.random() < rate for _ in range(n)), n) for _ in range(tapes)] for n in sides] for _ in range(300)
        )
        called = sum(paired(*suite).regression for suite in suites) / 300
        print(f"\n{rate=} {tapes=} {trials=} against {baseline_trials}: called {called:.3f}")
        assert called <= 0.05


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ([(3, 3)] * 4, [(0, 3)] * 4, "cannot tell"),
        ([(1, 1)] * 10, [(0, 1)] * 3 + [(1, 1)] * 7, "cannot tell"),
        ([(9, 9)] * 30, [(0, 9)] * 2 + [(9, 9)] * 28, "cannot tell"),
        ([(3, 3)] * 3, [(2, 3)] + [(3, 3)] * 2, "cannot tell"),
        ([(3, 3)] * 3, [(3, 3)] * 3, "no regression"),
        ([(3, 3)] * 20, [(2, 3)] * 2 + [(3, 3)] * 18, "no regression"),
        ([(1, 1)] * 8, [(0, 10)] * 8, "regression"),
    ],
)
@pytest.mark.slow
def test_too_little_evidence_is_not_green(before, after, verdict):
    assert paired(before, after).verdict == verdict


def test_many_trials_of_one_tape_are_not_many_tapes():
    assert not paired([(1000, 1000)], [(0, 1000)]).regression
    assert not paired([(50, 50)] * 30, [(50, 50)] * 29 + [(0, 50)]).regression
    assert [paired([(3, 3)] * n, [(0, 3)] * n).regression for n in (4, 5)] == [False, True]


def test_data_without_spread():
    same = paired([(1, 1)] * 10, [(1, 1)] * 10)
    assert (same.difference, same.p, same.regression) == (0, 1, False) and same.low < 0 < same.high
    better = paired([(0, 2)] * 40, [(2, 2)] * 40)
    assert (better.before, better.after, better.high, better.regression) == (0, 1, 1, False) and better.low > 0
    assert paired([], []) == paired([(0, 0)], [(1, 1)]) == (0, 0, 0, -1, 1, 1, False, "cannot tell")


def test_interval_is_wilsons():
    from scipy.stats import binomtest

    for passed, trials in [(0, 5), (3, 10), (200, 200)]:
        assert interval(passed, trials) == pytest.approx(binomtest(passed, trials).proportion_ci(method="wilson"), 1e-3)
    assert interval(0, 0) == (0, 1)


def test_the_paired_tests_agree_with_scipy():
    from scipy import stats

    rng = random.Random(2)
    for _ in range(150):
        trials = rng.choice([1, 3, 10])
        moves = [(rng.randint(0, trials) - rng.randint(0, trials)) / trials for _ in range(rng.choice([3, 9, 40, 900]))]
        moved = [move for move in moves if move]
        if len(moved) < 2:
            continue
        if len({abs(move) for move in moved}) == 1:
            expected = stats.binomtest(sum(move < 0 for move in moved), len(moved), alternative="greater")
        elif len(moved) <= 12:
            summed = lambda x, axis: x.sum(axis).round(9)  # noqa: E731
            expected = stats.permutation_test((moved,), summed, permutation_type="samples", alternative="less")
        else:
            expected = stats.ttest_1samp(moves, 0.0, alternative="less")
        assert statistics._chance_of_drop(moves) == pytest.approx(expected.pvalue, abs=1e-7)
    for freedom in (1, 1.2, 2.5, 30, 5000):
        assert statistics._student_quantile(0.975, freedom) == pytest.approx(stats.t.ppf(0.975, freedom), 1e-5)
