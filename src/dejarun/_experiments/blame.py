"""Finds the last step from which a failed run can still be rescued.

The model is a cliff: live from the guilty step or before, the run passes at some fair rate; from any later step, hardly
ever. Each candidate, and "none", is a hypothesis for where the cliff is. The next step to try is the one that splits
the remaining belief most evenly, which is a binary search that a lucky or unlucky trial cannot derail.
"""

from collections.abc import Callable
from itertools import accumulate
from math import exp, lgamma
from typing import NamedTuple

from dejarun._experiments.suite import statistics

_RESCUED = (2.0, 1.5)  # Beta priors for the pass rate on each side of the cliff
_DOOMED = (0.15, 8.0)
_SURE, _ENOUGH = 0.98, 0.9  # the belief at which to stop searching, and that which is needed to name a step
_WORTH_TRYING = 0.005


class Tally(NamedTuple):
    n: int
    trials: int
    passed: int
    stopped: int  # these left the tape, and so neither passed nor failed

    @property
    def failed(self) -> int:
        return self.trials - self.passed - self.stopped

    @property
    def interval(self) -> tuple[float, float]:
        """For the pass rate of the runs that ended."""
        return statistics.interval(self.passed, self.trials - self.stopped)


class Finding(NamedTuple):
    """`verdict` is "blamed", "no step" (nothing rescues the run) or "cannot tell"."""

    verdict: str
    step: int | None
    tallies: list[Tally]


def _evidence(tallies: list[Tally], prior: tuple[float, float]) -> float:
    def log_beta(a: float, b: float) -> float:
        return lgamma(a) + lgamma(b) - lgamma(a + b)

    passed, failed = sum(tally.passed for tally in tallies), sum(tally.failed for tally in tallies)
    return log_beta(prior[0] + passed, prior[1] + failed) - log_beta(*prior)


def _beliefs(steps: list[int], tallies: list[Tally]) -> list[float]:
    """For each count of leading steps that can be rescued, from none to all."""
    logs = [
        _evidence([tally for tally in tallies if tally.n <= last], _RESCUED)
        + _evidence([tally for tally in tallies if tally.n > last], _DOOMED)
        for last in (0, *steps)
    ]
    top = max(logs)
    weights = [exp(log - top) for log in logs]
    total = sum(weights)
    return [weight / total for weight in weights]


def search(steps: list[int], probe: Callable[[int], Tally | None]) -> Finding:
    """`probe` goes live from a step, several times. It gives None when the budget is spent."""
    tried: dict[int, Tally] = {}
    while True:
        beliefs = _beliefs(steps, list(tried.values()))
        best = beliefs.index(max(beliefs))
        around = steps[max(0, best - 1) : best + 1]  # the two sides of the cliff are seen, never only inferred
        if beliefs[best] >= _SURE:
            choices = [n for n in around if n not in tried]
        else:
            split = {n: min(doomed, 1 - doomed) for n, doomed in zip(steps, accumulate(beliefs), strict=False)}
            choices = sorted((n for n in steps if n not in tried and split[n] > _WORTH_TRYING), key=lambda n: -split[n])
        if not choices or (tally := probe(choices[0])) is None:
            break
        tried[tally.n] = tally
    tallies = sorted(tried.values())
    seen = all(n in tried and tried[n].stopped < tried[n].trials for n in around)
    if not seen or beliefs[best] < _ENOUGH or (best and tried[steps[best - 1]].passed < 2):
        return Finding("cannot tell", None, tallies)
    return Finding("blamed" if best else "no step", steps[best - 1] if best else None, tallies)
