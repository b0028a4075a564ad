"""Puts the results of several models, each tried on the same tapes, side by side."""

from collections.abc import Iterable

from dejarun._experiments.suite import statistics
from dejarun._providers.parts import Json


def pass_rate(counts: Iterable[Json]) -> Json:
    """The share of runs that passed, from each tape's `passed` and `trials`.

    Trials of one tape are related, so for the interval several tapes count as one observation each.
    """
    tapes = [each for each in counts if each["trials"]]
    passed, trials = (sum(tape[name] for tape in tapes) for name in ("passed", "trials"))
    n = len(tapes) if len(tapes) > 1 else trials
    if not trials:
        return {"passed": 0, "trials": 0, "pass_rate": None, "interval": None}
    interval = statistics.interval(n * passed / trials, n)
    return {"passed": passed, "trials": trials, "pass_rate": passed / trials, "interval": interval}


def candidate(model: str, results: Json) -> Json:
    """One model's row, from the results that it would have had by itself."""
    sound = [tape for tape in results["tapes"] if tape["verdict"] != "error"]
    own = {name: results[name] for name in ("counts", "groups", "cost", "baseline", "tapes", "exit_code")}
    return {"model": model, **pass_rate(sound), **own}
