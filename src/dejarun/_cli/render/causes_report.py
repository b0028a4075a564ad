"""The report of `dejarun blame --step`."""

import shlex
from collections.abc import Iterator
from itertools import groupby

from dejarun._analysis.labels import counted, money
from dejarun._cli.render.terminal import Line, Terminal, fit
from dejarun._experiments.causes import search
from dejarun._providers.parts import Json

_MOST_LINES = 8  # of a cause that is a whole message


def lines(result: Json, tape: str, terminal: Terminal) -> Iterator[Line]:
    """`tape` is the name by which the user gave it."""
    yield fit([(f"Step {result['step']} {result['decision']}", "bold")], terminal.width)
    if (control := result["control"])["trials"]:
        yield [f"With nothing blanked, that moved in {_moved(control)}."]
        if control["moved"]:
            yield fit([f"Then it {control['instead']}"], terminal.width)
    yield []
    for number, group in groupby(result["causes"], lambda cause: cause["group"]):
        yield from _group(number, list(group), terminal)
    yield from terminal.wrapped(_conclusion(result), 0, "" if result["causes"] else "bold")
    yield from (line for note in result["notes"] for line in terminal.wrapped(note, 0))
    cost = f", which cost {money(result['usd'])}" if result["usd"] else ""
    yield [(f"{counted(result['passages'], 'passage')}, {counted(result['calls'], 'call')}{cost}.", "dim")]
    if result["causes"]:
        command = shlex.join(["dejarun", "show", tape, "--step", str(result["causes"][0]["step"])])
        yield []
        yield ["  Inspect it:  ", (command, "cyan")]


def _moved(count: Json) -> str:
    low, high = count["interval"]
    return f"{count['moved']} of {counted(count['trials'], 'trial')} (95% interval {low:.0%} to {high:.0%})"


def _group(number: int, causes: list[Json], terminal: Terminal) -> Iterator[Line]:
    for place, cause in enumerate(causes):
        field = f", at {cause['field']}" if cause["field"] else ""
        label = "    and " if place else f"Cause {number} "
        yield [(f"{label} ", "red"), (f"from step {cause['step']}: {cause['source']}{field}", "bold")]
        text = cause["text"].split("\n")
        for line in text[:_MOST_LINES] + ["…"] * (len(text) > _MOST_LINES):
            yield from (["  │ ", *each[1:]] for each in terminal.wrapped(line[:1000], 4))
    what = "it" if len(causes) == 1 else "both" if len(causes) == 2 else "all of these"
    yield [f"  With {what} blanked, the decision moved in {_moved(causes[0])}."]
    yield fit([f"  Then it {causes[0]['instead']}"], terminal.width)
    if len(causes) > 1:
        yield ["  Any one of them is enough to bring it about."]
    yield []


def _conclusion(result: Json) -> str:
    rest = result["rest"]
    if result["verdict"] == search.CANNOT_TELL:
        return f"Cannot tell: {result['reason']}"
    if result["verdict"] == search.NO_CAUSE:
        return f"No passage is to blame: with all of them blanked, the decision moved in {_moved(rest)}."
    if rest is None:
        return f"There may be other causes: {result['reason']}"
    if not rest["trials"]:
        return "The prompt holds nothing else."
    return f"No other cause: with all else blanked, the decision moved in {_moved(rest)}."
