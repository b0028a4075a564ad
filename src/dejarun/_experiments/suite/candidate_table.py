"""The table that compares several models, as cells for a terminal, Markdown or the viewer."""

from dejarun._analysis.labels import counted, money
from dejarun._providers.parts import Json

HEADINGS = ("Model", "Pass rate (95% interval)", "Against the baseline", "Cost of a run", "Latency", "Changes")
_MOST_GROUPS = 3


def rows(results: Json) -> list[list[list[str]]]:
    """Each cell is a list of lines. The first row is the baseline, or without one, the recordings."""
    cost = next((each["cost"] for each in results["candidates"] if each["cost"]), None)
    unchanged = results["unchanged"]
    figures = (unchanged and unchanged["cost"] and _figures(unchanged["cost"], "after")) or _figures(cost, "before")
    found = [[["(baseline)" if unchanged else "(recorded)"], [_rate(unchanged or {})], [], *figures, []]]
    for each in results["candidates"]:
        paired = each["baseline"]
        against = [f"{paired['verdict']} ({100 * paired['difference']:+.0f} points)"] if paired else []
        found.append([[each["model"]], [_rate(each)], against, *_figures(each["cost"], "after"), _changes(each)])
    return found


def _rate(counts: Json) -> str:
    if counts.get("pass_rate") is None:
        return "-"
    low, high = counts["interval"]
    return f"{counts['pass_rate']:.0%} ({low:.0%} to {high:.0%})"


def _figures(cost: Json | None, side: str) -> list[list[str]]:
    if cost is None:
        return [["-"], ["-"]]
    usd, seconds = cost["usd"], cost["seconds"]
    is_compared = side == "after" and usd["before"] and usd["after"] is not None and usd["after"] != usd["before"]
    saved = f" ({usd['after'] / usd['before'] - 1:+.0%})" if is_compared else ""
    return [[money(usd[side]) + saved], [f"{seconds[side]:.2f} s"]]


def _changes(candidate: Json) -> list[str]:
    groups = [f"{counted(len(group['tapes']), 'tape')}: {group['message']}" for group in candidate["groups"]]
    more = len(groups) - _MOST_GROUPS
    errors = [f"{counted(candidate['counts']['error'], 'tape')}: error"] * bool(candidate["counts"]["error"])
    return [*groups[:_MOST_GROUPS], *[f"and {counted(more, 'more group')}"] * (more > 0), *errors] or ["none"]
