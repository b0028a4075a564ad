"""A tape as lines for a terminal: what ran, its timeline, and its totals."""

import shlex
from collections import Counter
from collections.abc import Iterator

from dejarun._analysis import ModelStep, Step, Tape, labels
from dejarun._analysis.effects import effects
from dejarun._analysis.fork_flags import fork_flags
from dejarun._analysis.timeline import story
from dejarun._cli.render import step_text
from dejarun._cli.render.terminal import Line, Terminal, fit
from dejarun._cli.render.timeline import Timeline
from dejarun._providers.parts import count, listed, mapping
from dejarun._tape import revision

_FIRST_EFFECTS = 12
_STATE_STYLES = {"done": "green", "failed": "red", "unknown": "yellow"}
_TOKENS = {
    "input_tokens": "in",
    "cache_read_tokens": "of them cached",
    "output_tokens": "out",
    "reasoning_tokens": "of them reasoning",
}


def lines(
    tape: Tape, name: str, step: Step | None, everything: bool, terminal: Terminal, only: list[Step] | None = None
) -> Iterator[Line]:
    """The overview, of all the steps or `only` some, or one step in full."""
    if step is not None:
        yield from step_text.lines(tape, step, terminal, wire=everything)
        return
    imported = mapping(tape.header.get("imported"))
    timed = not imported or any((other.seconds or 0) >= 0.001 for other in tape.steps)
    yield from _heading(tape, timed)
    yield []
    items = only if only is not None else tape.steps if everything else story.folded(tape)
    yield from (
        Timeline(items, terminal.width, timed).lines() if items else [["No such steps." if tape.steps else "No steps."]]
    )
    yield from _traceback(tape)
    yield from _effects(tape, everything, terminal) if only is None else ()
    if tape.steps:
        yield []
        yield from (line for total in _totals(tape, timed) for line in terminal.wrapped(total, 0))
    if lacks := listed(imported.get("lacks")):
        yield from ([], [("What the source lacked", "yellow")])
        yield from (line for sentence in lacks for line in terminal.wrapped(str(sentence), 2))
    if tape.uncaptured:
        yield from ([], [("Not captured, so a replay stops there:", "yellow")])
        for gap in tape.uncaptured:
            yield from terminal.wrapped(labels.gap(gap), 2)
            yield from terminal.wrapped(str(gap["cure"]), 4) if gap.get("cure") else ()
    if everything:
        yield from _unnumbered(tape, terminal)
    elif tape.steps:
        yield from ([], [(f"One step in full: dejarun show {shlex.quote(name)} --step N", "dim")])
        if only is None and len(items) < len(tape.steps):
            yield [("The folded steps too: add --all, or their kind, as in --only db", "dim")]


def _effects(tape: Tape, everything: bool, terminal: Terminal) -> Iterator[Line]:
    found = effects(tape)
    if not (found.work or found.bookkeeping):
        return
    yield from ([], [("What was done to the world", "bold")])
    listed = found.work + found.bookkeeping if everything else found.work[:_FIRST_EFFECTS]
    digits = len(str(len(tape.steps)))
    for each in listed:
        state = (f"{each.state:9}", _STATE_STYLES.get(each.state, "dim"))
        why = ("  " + each.why if each.why and each.state != "replayed" else "", "dim")
        start = fit([f" {each.n or '-':>{digits}}  ", state, each.text], max(40, terminal.width - len(why[0]) - 1))
        yield fit([*start, why], terminal.width - 1)
    if rest := len(found.work[len(listed) :]):
        yield [(f"  … {rest:,} more, with --all", "dim")]
    for remark in (found.bookkeeping and not everything and found.bookkeeping_title, found.remark):
        yield from terminal.wrapped(remark, 2, "dim") if remark else ()


def _traceback(tape: Tape) -> Iterator[Line]:
    if frames := labels.frames(tape):
        yield from ([], [("Where it crashed", "red")])
    for frame in frames:
        place = (f"{frame.site} in {frame.function}", "" if frame.own else "dim")
        yield [("> " if frame is frames[-1] else "  ", "red"), place]


def _heading(tape: Tape, timed: bool) -> Iterator[Line]:
    yield [(f"Run {tape.id}", "bold")]
    imported = mapping(tape.header.get("imported"))
    facts = {
        "command": labels.command(tape),
        "commit": revision.describe(tape.header, tape._recording.facts),
        "imported": imported and f"{imported.get('file')} ({imported.get('format')})",
        "started": timed and not imported.get("undated") and tape.header.get("started"),
        "parent": tape.parent,
        "changes": fork_flags(tape),
        "replaces": tape.replaces,
        "replies": labels.other_prompts(tape),
        "scrubbed": _scrubbed(tape),
        "signed": "signature" in tape.facts and "it says so; `dejarun verify` checks that",
        "labels": " ".join(f"{key}={value}" for key, value in tape.labels.items()),
    }
    for title, value in facts.items():
        if value:
            yield [(f"  {title:8} ", "dim"), str(value)]
    if tape.outcome.failed or not imported:
        yield [("  outcome  ", "dim"), (labels.ending(tape), "red" if tape.outcome.failed else "green")]


def _scrubbed(tape: Tape) -> str:
    if not isinstance(stand_ins := tape.header.get("scrubbed"), list):
        return ""
    steps = ", ".join(str(step.n) for step in tape.steps if step.scrubbed)
    return f"text was removed, and reads {', '.join(map(str, stand_ins))}" + (f": in steps {steps}" if steps else "")


def _totals(tape: Tape, timed: bool) -> Iterator[str]:
    steps = tape.steps
    kinds = ", ".join(f"{n:,} {kind}" for kind, n in Counter(step.kind for step in steps).most_common())
    failed = sum(bool(step.error or step._refused) for step in steps)
    retried = sum(step.retry_of is not None for step in steps)
    took = f" in {labels.duration(tape.seconds)}" if timed and tape.seconds else ""
    troubles = (f" · {failed:,} failed" if failed else "") + (f" · {retried:,} retried" if retried else "")
    yield f"{labels.counted(len(steps), 'step')}{took}: {kinds}{troubles}"
    models = [step for step in steps if isinstance(step, ModelStep)]
    sums = {label: sum(count(step.usage.get(key)) or 0 for step in models) for key, label in _TOKENS.items()}
    if any(sums.values()):
        silent = sum(step.usage["input_tokens"] is None and not step.error for step in models)
        unknown = f" ({labels.counted(silent, 'call')} gave no count)" if silent else ""
        yield "Tokens: " + ", ".join(f"{n:,} {label}" for label, n in sums.items() if n) + unknown
        yield from _cost([step.usd for step in models if not step.error])


def _cost(calls: list[float | None]) -> Iterator[str]:
    if known := [usd for usd in calls if usd is not None]:
        rest = f", and {labels.counted(len(calls) - len(known), 'call')} whose cost is not known"
        yield f"Cost: {labels.money(sum(known))}" + rest * (len(known) < len(calls))


def _unnumbered(tape: Tape, terminal: Terminal) -> Iterator[Line]:
    if tape.housekeeping:
        yield from ([], [("Housekeeping", "bold")])
        yield from Timeline(tape.housekeeping, terminal.width).lines()
    if reads := tape.values:
        yield from ([], [("Clock and random reads", "bold")])
        for read in reads:
            where = "import" if read["lane"] is None else f"lane {read['lane']}"
            text = f"  {where}  {read['key']}  {len(read['values'])}x  {labels.brief(read['values'][:8])}"
            yield fit([text], terminal.width)
    for table, facts in tape.facts.items():
        yield from ([], [(f"Facts: {table}", "bold")])
        yield from (fit([f"  {key} = {labels.compact(value)[:400]}"], 240) for key, value in facts.items())
    if output := tape.stdout:
        yield from step_text.section("Standard output", output.decode("utf-8", "backslashreplace"), terminal)
