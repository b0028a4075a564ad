"""Puts a suite's results into sentences, for the terminal, a pull request and the viewer alike."""

from collections import defaultdict
from collections.abc import Iterator

from dejarun._analysis.labels import counted, money
from dejarun._experiments.suite import statistics
from dejarun._experiments.suite.candidates import pass_rate
from dejarun._providers.parts import Json

MOST_GROUPS, _MOST_NAMES = 25, 3


def outcome(results: Json) -> str:
    """What the command's exit code means."""
    return ("passed", "failed", "had errors")[int(results["exit_code"])]


def headline(results: Json) -> str:
    counts = ", ".join(f"{n:,} {name}" for name, n in results["counts"].items() if n)
    if len(models := results["candidates"]) > 1:
        counts = f"{sum(each['exit_code'] == 0 for each in models)} of {len(models)} models passed"
    judge = f"by {results['check']}" if results["check"] else f"at the {results['level']} level"
    judge += ", and judged by a model" * bool(results["judge"])
    return f"{counted(len(results['tapes']), 'tape')} {judge}: {counts}"


def _moved(pair: Json, form: str) -> str:
    before, after = pair["before"], pair["after"]
    return f"{form.format(before)} → {form.format(after)}" + (f" ({after / before - 1:+.0%})" if before else "")


def tokens(cost: Json) -> str:
    return _moved(cost["tokens"], "{:,.0f}")


def usd(cost: Json) -> str:
    before, after = cost["usd"]["before"], cost["usd"]["after"]
    moved = f" ({after / before - 1:+.0%})" if before and after is not None else ""
    return "" if before is None and after is None else f"{money(before)} → {money(after)}{moved}"


def figures(cost: Json) -> list[str]:
    named = {"cost": usd(cost), "tokens": tokens(cost), "model latency": latency(cost)}
    return [f"{name} {figure}" for name, figure in named.items() if figure]


def latency(cost: Json) -> str:
    return _moved(cost["seconds"], "{:.2f} s")


def names(paths: list[str]) -> str:
    more = len(paths) - _MOST_NAMES
    return ", ".join(paths[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def conclusions(results: Json) -> Iterator[str]:
    tapes = [tape for tape in results["tapes"] if tape["trials"] and tape["verdict"] != "error"]
    if results["cost"] and results["changes"]:
        yield f"For each run: {', '.join(figures(results['cost']))}."
    if results["calls"] and results["usd"]:
        yield f"This command made {counted(results['calls'], 'live model call')}, for {money(results['usd'])}."
    if judge := results["judge"]:
        judges = sorted({each["model"] for tape in tapes for each in tape["judgements"]})
        by = f"A model ({', '.join(judges)}) judged" if judges else "No run was left for a model to judge"
        yield f"{by} whether the reply {' and '.join(judge['criteria'])}.{' It may be wrong.' * bool(judges)}"
    if paired := results["baseline"]:
        low, high, difference = (f"{100 * paired[name]:+.0f}" for name in ("low", "high", "difference"))
        yield (
            f"Pass rate over {counted(paired['tapes'], 'tape')}: {paired['before']:.0%} in the baseline, "
            f"{paired['after']:.0%} with the change: {difference} points (95% interval {low} to {high})."
        )
        if paired["regression"]:
            yield f"This is a regression: so large a drop is unlikely to be chance (p = {paired['p']:.2g})."
        elif paired["verdict"] == statistics.CANNOT_TELL:
            yield (
                f"Cannot tell whether this is a regression (p = {paired['p']:.2g}): there is too little evidence. "
                "Add tapes: it takes five that pass in the baseline to show one at all."
            )
        elif paired["difference"] < 0:
            yield f"No regression is shown: the drop may be chance (p = {paired['p']:.2g}). More tapes would tell."
        else:
            yield "No regression is shown."
    elif results["update"]:
        yield from _update(results)
    elif tapes and len(results["candidates"]) < 2 and (results["trials"] > 1 or results["calls"]):
        rate = pass_rate(tapes)
        passed, trials, (low_rate, high_rate) = rate["passed"], rate["trials"], rate["interval"]
        yield f"{passed:,} of {counted(trials, 'run')} passed (95% interval {low_rate:.0%} to {high_rate:.0%})."
        if passed < trials and results["calls"]:
            yield "A live model varies by itself. --baseline tells a regression from that."
    if results["not_run"]:
        yield f"{counted(results['not_run'], 'run')} left to make. The same command resumes the suite."


def _update(results: Json) -> Iterator[str]:
    """What an update did, and what it had to leave."""
    tapes = results["tapes"]
    done = [tape for tape in tapes if tape["updated"]]
    current = sum(tape["verdict"] == "same" and not (tape["updated"] or tape["kept"]) for tape in tapes)
    changed = sum(tape["verdict"] != "same" for tape in done)
    of_which = f", of which {changed:,} had changed" * bool(changed)
    parts = [f"Updated {counted(len(done), 'tape')}{of_which}" if done else "No tape was updated"]
    parts += [f"{current:,} up to date already"] * bool(current)
    left = len(tapes) - len(done) - current
    parts += [f"{left:,} left as before"] * bool(left)
    yield "; ".join(parts) + "."
    if beside := sum(tape["successor"] != tape["tape"] for tape in done):
        yield f"The store keeps its history: {counted(beside, 'new run')} beside the old, which `test` now passes over."
    if kept := sum(tape["other_prompts"] for tape in done):
        yield (
            f"{kept:,} {'reply' if kept == 1 else 'replies'} answered another prompt, and the tapes say so. "
            "To ask the model again, update with --live model."
        )
    reasons = defaultdict(list)
    for tape in tapes:
        if tape["kept"]:
            reasons[tape["kept"]].append(tape["tape"])
    yield from (f"Not updated: {names(paths)}: {why}" for why, paths in list(reasons.items())[:MOST_GROUPS])
