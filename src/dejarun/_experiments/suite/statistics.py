"""Tells a change in a pass rate from chance. Trials of one tape are related, so the tape is the unit."""

from fractions import Fraction
from functools import lru_cache
from itertools import product
from math import atan, comb, cos, exp, lgamma, pi, sqrt
from statistics import fmean, stdev
from typing import NamedTuple

ALPHA = 0.04  # one-sided; the t-test is approximate, and this leaves it room under 5% of false alarms
REGRESSION, NO_REGRESSION, CANNOT_TELL = "regression", "no regression", "cannot tell"
_LARGE_DROP = 0.2  # a fall of more than this is never waved through as chance
_Z = 1.96  # intervals are at 95%
_ENUMERABLE = 12  # with no more tapes than this that moved, every flip of their signs is tried
_ROUNDING = 1e-12  # sums that are closer than this are equal
_SLICES = 400  # of an integral


class Paired(NamedTuple):
    """Mean pass rates of the tapes. `low` and `high` bound `difference`; `p` is the chance of such a drop by luck."""

    before: float
    after: float
    difference: float
    low: float
    high: float
    p: float
    regression: bool
    verdict: str


def interval(passed: float, trials: int) -> tuple[float, float]:
    """Wilson's, at 95%, for a pass rate over independent trials."""
    if not trials:
        return 0.0, 1.0
    middle, total = passed + _Z * _Z / 2, trials + _Z * _Z
    spread = _Z * sqrt(passed * (trials - passed) / trials + _Z * _Z / 4)
    return (middle - spread) / total if passed else 0.0, (middle + spread) / total if passed < trials else 1.0


def paired(baseline: list[tuple[int, int]], changed: list[tuple[int, int]]) -> Paired:
    """Each list holds (passed, trials) for the same tapes. A tape with no trials on either side is left out."""
    pairs = [(a, b) for a, b in zip(baseline, changed, strict=True) if a[1] and b[1]]
    if not pairs:
        return Paired(0.0, 0.0, 0.0, -1.0, 1.0, 1.0, False, CANNOT_TELL)
    before, after = (sum(Fraction(*pair[side]) for pair in pairs) / len(pairs) for side in (0, 1))
    moves = [float(Fraction(*b) - Fraction(*a)) for a, b in pairs]
    difference, among_trials = float(after - before), _chance_among_trials(pairs)
    p = max(_chance_of_drop(moves), among_trials)
    low, high = _bounds(moves, trials=sum(a[1] + b[1] for a, b in pairs) / (2 * len(pairs)))
    if p <= ALPHA:
        verdict = REGRESSION
    elif among_trials <= ALPHA or -difference > _LARGE_DROP or (after < 1 and not _could_show_a_regression(pairs)):
        verdict = CANNOT_TELL
    else:
        verdict = NO_REGRESSION
    low, high = min(low, difference), max(high, difference)
    return Paired(float(before), float(after), difference, low, high, p, verdict == REGRESSION, verdict)


def _could_show_a_regression(pairs: list[tuple[tuple[int, int], tuple[int, int]]]) -> bool:
    """Whether it would be one if every run with the change had failed."""
    return 0.5 ** sum(passed > 0 for (passed, _), _ in pairs) <= ALPHA


def _chance_among_trials(pairs: list[tuple[tuple[int, int], tuple[int, int]]]) -> float:
    """The chance of so few passes with the change, if each tape's passes fell on either side at random.

    This is Fisher's exact test, with a stratum for each tape. Unlike a test of signs, it holds where one side has
    more trials than the other: against one recording, a tape moves down a little far more often than up a lot.
    """
    chances, observed = [1.0], 0  # of each count of passes above the fewest possible
    for (before, old_trials), (after, new_trials) in pairs:
        passes = before + after
        fewest, ways = max(0, passes - old_trials), comb(old_trials + new_trials, passes)
        counts = range(fewest, min(passes, new_trials) + 1)
        own = [comb(new_trials, count) * comb(old_trials, passes - count) / ways for count in counts]
        observed += after - fewest
        combined = [0.0] * (len(chances) + len(own) - 1)
        for shift, weight in enumerate(own):
            for at, chance in enumerate(chances, shift):
                combined[at] += chance * weight
        chances = combined
    return min(1.0, sum(chances[: observed + 1]))


def _chance_of_drop(moves: list[float]) -> float:
    """If nothing changed, each tape was as likely to move up as down. The test is exact wherever that is cheap."""
    if not (moved := [move for move in moves if move]):
        return 1.0
    if len({abs(move) for move in moved}) == 1:  # McNemar's test
        falls = sum(move < 0 for move in moved)
        return sum(comb(len(moved), count) for count in range(falls, len(moved) + 1)) / (1 << len(moved))
    if len(moved) <= _ENUMERABLE:
        sums = [sum(flipped) for flipped in product(*((move, -move) for move in moved))]
        return sum(each <= sum(moved) + _ROUNDING for each in sums) / len(sums)
    return _student_below(fmean(moves) / stdev(moves) * sqrt(len(moves)), len(moves) - 1)


def _bounds(moves: list[float], trials: float) -> tuple[float, float]:
    """Student's interval with Agresti and Min's added trials, without which tapes that all agree claim certainty."""
    if len(moves) < 2:
        return -1.0, 1.0
    added = 1 / trials
    count = len(moves) + 2 * added
    mean = sum(moves) / count
    squares = sum(move * move for move in moves) + added - count * mean * mean
    spread = _student_quantile(0.975, count - 1) * sqrt(squares / (count - 1) / count)
    return max(-1.0, mean - spread), min(1.0, mean + spread)


def _student_below(t: float, freedom: float) -> float:
    """The chance that Student's distribution gives less than `t`.

    As a function of the angle atan(t / sqrt(freedom)), its density is a power of the cosine. Simpson's rule sums that.
    """
    width = atan(t / sqrt(freedom)) / _SLICES
    weights = (1, *(4, 2) * (_SLICES // 2 - 1), 4, 1)
    area = sum(weight * cos(at * width) ** (freedom - 1) for at, weight in enumerate(weights)) * width / 3
    return min(1.0, max(0.0, 0.5 + area * exp(lgamma((freedom + 1) / 2) - lgamma(freedom / 2)) / sqrt(pi)))


@lru_cache(maxsize=256)
def _student_quantile(chance: float, freedom: float) -> float:
    """The `t` below which Student's distribution falls with a chance of a half to 98%, found by halving."""
    low, high = 0.0, 16.0
    while high - low > 1e-8:
        middle = (low + high) / 2
        low, high = (middle, high) if _student_below(middle, freedom) < chance else (low, middle)
    return high
