"""The report of `dejarun resample`: the changes in groups, as a suite's are, and then the totals."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator

from dejarun._analysis.labels import counted, money
from dejarun._cli.render.terminal import Line, Terminal, fit
from dejarun._experiments.resample.sampling import Resampling
from dejarun._providers.parts import Json

_MOST_GROUPS, _MOST_NAMES = 25, 3


def lines(work: Resampling, terminal: Terminal) -> Iterator[Line]:
    groups, failures = work.groups, defaultdict(list)
    for tally in work.tallies:
        for why, count in tally.failures.items():
            trials = tally.trials + tally.failures.total()
            failures[why].append({"tape": tally.tape, "n": tally.step.n, "count": count, "trials": trials})
    for group in groups[:_MOST_GROUPS]:
        example = group["example"]
        yield [("changed  ", "red"), (f"{counted(len(group['steps']), 'step')}: {group['message']}", "bold")]
        yield from terminal.wrapped(_names(group["steps"]), 2, "dim")
        yield fit([f"  │ recorded: {example['recorded']}"], terminal.width)
        yield fit([f"  │ now:      {example['decision']}"], terminal.width)
        command = shlex.join(["dejarun", "show", example["tape"], "--step", str(example["n"])])
        yield ["  Open an example:  ", (command, "cyan")]
        yield []
    for why, steps in sorted(failures.items(), key=lambda pair: -len(pair[1]))[:_MOST_GROUPS]:
        yield [("error    ", "magenta"), (_names(steps), "bold")]
        yield from terminal.wrapped(why[:400], 2)
        yield []
    if more := sum(max(len(each) - _MOST_GROUPS, 0) for each in (groups, failures)):
        yield from ([f"and {counted(more, 'more group')} (--json has all)"], [])
    yield from _totals(work)


def _names(steps: list[Json]) -> str:
    def name(step: Json) -> str:
        share = f" ({step['count']} of {step['trials']} trials)" if step["trials"] > 1 else ""
        return f"{step['tape']} step {step['n']}{share}"

    more = len(steps) - _MOST_NAMES
    return ", ".join(map(name, steps[:_MOST_NAMES])) + (f" and {more:,} more" if more > 0 else "")


def _totals(work: Resampling) -> Iterator[Line]:
    answered = [tally for tally in work.tallies if tally.trials]
    same, trials = sum(tally.same for tally in answered), sum(tally.trials for tally in answered)
    summary = f"The decision held in {same:,} of {counted(trials, 'trial')}."
    if changed := sum(bool(tally.instead) for tally in answered):
        summary += f" It changed at {changed:,} of {counted(len(answered), 'step')}."
    if failed := sum(tally.failures.total() for tally in work.tallies):
        summary += f" {counted(failed, 'trial')} failed, and did not count."
    if unanswered := len(work.tallies) - len(answered):
        summary += f" {counted(unanswered, 'step')} got no answer."
    yield [(summary, "red" if changed else "yellow" if unanswered or work.unjudged else "green")]
    if work.sender.usd:
        yield [f"{counted(work.sender.calls, 'call')} cost {money(work.sender.usd)}."]
    if unjudged := work.unjudged:
        more = f" and {len(unjudged) - 1:,} more" if unjudged[1:] else ""
        yield [(f"Unknown for {unjudged[0]}{more}: free text is all that the model gave, and it differs.", "yellow")]
    if any(tally.recorded.turn.item.minor for tally in answered):
        yield ["Any answer in plain text counts as the same decision: wording is not compared."]
    for reason, count in Counter(each["reason"] for each in work.skipped).items():
        first = next(each for each in work.skipped if each["reason"] == reason)
        more = f" and {count - 1:,} more" if count > 1 else ""
        yield [f"Left out step {first['n']} of {first['tape']}{more}: {reason}."]
    yield from ([note] for note in work.notes)
