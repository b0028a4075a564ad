"""Reads a suite's results from the store, where an earlier version may have written fewer keys."""

from dejarun._experiments.suite.statistics import NO_REGRESSION, REGRESSION
from dejarun._providers.parts import Json


def with_defaults(stored: Json) -> Json:
    """The results with every key that `totals.gather` gives. A cost that was not stored is unknown."""
    results: Json = {"update": None, "updated": [], "next": [], "candidates": []}
    results |= dict.fromkeys(("unchanged", "judge", "usd")) | stored
    of_a_tape = {"updated": False, "other_prompts": 0, "judgements": []} | dict.fromkeys(("successor", "kept", "note"))
    results["tapes"] = [of_a_tape | tape for tape in results["tapes"]]
    for group in results["groups"]:
        group["example"] = {"brief": group["example"]["message"]} | group["example"]
    for each in (results, *results["groups"]):
        each["cost"] = each["cost"] and {"usd": {"before": None, "after": None}} | each["cost"]
    if paired := results["baseline"]:
        results["baseline"] = {"verdict": REGRESSION if paired["regression"] else NO_REGRESSION} | paired
    return results
