"""Puts a replay's findings into words: where, what differs, and what to do next. Nothing reads these words back."""

from __future__ import annotations

import json
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from dejarun._engine import context

if TYPE_CHECKING:
    from dejarun._engine.replay.findings import Observed
    from dejarun._engine.replay.report import Finding, LiveCall, Report

NO_SUCH_CALL = "The tape holds no such call:"
OTHER_BOOKKEEPING = "A library keeps its own books otherwise than the version that was recorded."
_UNFENCED = "The kernel has no fence here, so what native code did is not known."
_LONGEST_NAME = 40
_ACTIVE = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def printable(text: str) -> str:
    """Spell out the characters with which text from a tape could send codes to a terminal, or reorder a line."""
    return re.sub(_ACTIVE, lambda found: ascii(found[0])[1:-1], text)


def pasteable(word: str) -> str:
    """Quote a word for a shell's command, on one line."""
    if not re.search(f"{_ACTIVE}|\n", word):
        return shlex.quote(word)
    data = word.encode(errors="backslashreplace")
    return (
        "$'"
        + "".join(chr(byte) if 32 <= byte < 127 and byte not in b"'\\!" else f"\\x{byte:02x}" for byte in data)
        + "'"
    )


class Flag(NamedTuple):
    """One of the CHANGES, as advice: `--allow model`, or with `takes_a_value`, `--set 3=VALUE`."""

    name: str
    target: str | None = None
    takes_a_value: bool = False


def _on_a_command_line(flag: Flag) -> str:
    return f"--{flag.name}" + (f" {pasteable(flag.target)}{'=VALUE' * flag.takes_a_value}" if flag.target else "")


def ways_on(what: str, step: int | None, only_reads: bool, spell: Callable[[Flag], str] | None = None) -> list[str]:
    """Lines of advice to get a replay past a call that the tape cannot answer. What may write is never first.

    Args:
        step: The recorded step that the call stands in the place of, if `--set` can answer that.
    """
    spell = spell or _on_a_command_line
    allow = spell(Flag("allow", what))
    if what == "model":
        safe, acting = [f"{allow}   (ask the model)", f"{spell(Flag('loose'))}   (keep the recorded reply)"], None
    elif what.startswith(("tool:", "call:")):
        safe, acting = [f"{spell(Flag('default', what, True))}   (answer it yourself)"], f"{allow}   (really run it)"
    else:
        safe = [f"{spell(Flag('set', str(step), True))}   (answer it yourself)"] * bool(step)
        safe += [f"{allow}   (really ask)"] * only_reads
        acting = None if only_reads else f"{allow}   (really do it, even if the recording already has)"
    lines = [f"{'or add' if index else 'Carry on: add':<14} {way}" for index, way in enumerate(safe)]
    if not lines:
        lines.append(f"{'Carry on:':<14} undo the change that led to this call, which may write")
    return lines if acting is None else [*lines, f"{'or add':<14} {acting}"]


def ways_past_a_stale_read(what: str, step: int | None, spell: Callable[[Flag], str] | None = None) -> list[str]:
    """As `ways_on`, for a read of something that was absorbed."""
    flag = Flag("set", str(step), True) if step else Flag("default", what, True)
    return [f"Carry on: add  {(spell or _on_a_command_line)(flag)}   (answer it yourself)"]


def other_input(kind: str) -> list[str]:
    """Advice for a fork that gives a recorded step other input."""
    again = f"Or add --live {kind}, which really does every {kind} step, the recorded ones too."
    return ["", "To go on, undo the change that led to this.", again]


def cut_short(signal: str | None) -> str:
    return f"The tape is incomplete, and ends here: its recording was cut short{f' by {signal}' if signal else ''}."


def live_summary(live: list[LiveCall], is_fenced: bool = True) -> str:
    """A sentence that lists what was called live."""
    calls = Counter("model" if each["kind"] == "model" else f"{each['kind']} {each['name']}" for each in live)
    named = [f"{name} ({count} times)" if count > 1 else name for name, count in calls.items()]
    rest = f", and {len(named) - 8} more" if len(named) > 8 else ""
    nothing = "Nothing was called live." if is_fenced else "Python code called nothing live."
    said = printable(f"Called live: {', '.join(named[:8])}{rest}.") if live else nothing
    return said if is_fenced else f"{said} {_UNFENCED}"


def earlier_requests(is_unchanged: bool, function: str | None) -> list[str]:
    """Why a request that a warm service handled may go another way in a fresh process."""
    opening = "The code is unchanged. This request probably" if is_unchanged else "This request may have"
    return [
        "",
        f"{opening} relied on state left by an earlier request, such as a cache, a",
        "token or a counter. A replay starts from a fresh process, and no tape holds another request's data.",
        "Nor does it hold the work of a background task, or of a task that another request began.",
        "For later requests, name the function that keeps that state in [tool.dejarun]:",
        f'  boundaries = ["{function or "MODULE:NAME"}"]' + "    # the one that was running here" * bool(function),
    ]


def recorded_at(commit: str | None) -> list[str]:
    return [f"Recorded at commit {commit}."] if commit else []


def as_recorded(tape: str) -> str:
    return f"  As recorded:   dejarun replay {pasteable(tape)} --at-recorded"


class Surroundings(NamedTuple):
    """What a divergence's message tells of the run around it.

    Attributes:
        steps: How many the tape has, if any.
        after: The titles of the latest steps.
        could_go_back: `--at-recorded` is worth offering.
        live: What `live_summary` says.
    """

    steps: int | None
    last_step: int | None
    after: list[str]
    notes: list[str]
    edits: list[str]
    commit: str | None
    could_go_back: bool
    live: str
    tape: str
    ways_on: list[str]


def _details(seen: Observed) -> list[str]:
    with context.passthrough():  # it is slow to import, and a replay that reproduces its tape has no use for it
        from dejarun._engine.replay.difference_text import describe_differences

    sentence = seen.summary if seen.sentence is None else seen.sentence
    shown = () if seen.reason == "ending" else seen.differences  # its sentence gives both sides
    return [*[sentence] * bool(sentence), *describe_differences(shown), *seen.advice]


def of_divergence(finding: Finding, seen: Observed, around: Surroundings, is_brief: bool = False) -> str:
    """A divergence's message. A brief one, for a list of many, leaves out how to inspect the tape."""
    step, site, last = finding["step"], finding["site"], around.last_step
    where = f"at step {step} of" if step else f"after step {last} of" if last else "before the first step of"
    headline = "Replay diverged" + (f" {where} {around.steps}" if around.steps is not None else "")
    lines = [headline + (f": {finding['subject']}" if finding["kind"] else "") + (f" ({site})" if site else "")]
    if around.after:
        lines.append(f"  after {', '.join(around.after)}")
    lines += ["", *(f"  {line}".rstrip() for line in (*_details(seen), *around.notes)), ""]
    lines += recorded_at(around.commit)
    if around.edits:
        lines.append(f"Changed since the recording: {', '.join(around.edits)}.")
    lines.append(around.live)
    if not is_brief:
        lines.append(f"  Inspect it:    dejarun show {pasteable(around.tape)}" + (f" --step {step}" if step else ""))
        lines += [as_recorded(around.tape)] * around.could_go_back
    return printable("\n".join([*lines, *(f"  {way}" for way in around.ways_on)]))


def of_late_divergence(finding: Finding, is_fork: bool, is_fenced: bool) -> str:
    """The message of a divergence that the launcher found, after the program had gone."""
    said = f"Replay diverged at its end: {finding['summary']}"
    return said if is_fork else f"{said}\n\n{live_summary([], is_fenced)}"


def of_drift(seen: Observed) -> str:
    first, *rest = _details(seen)
    return printable(f"{first}: " + "\n  ".join(rest) if seen.reason == "stdout" else "\n    ".join([first, *rest]))


def of_report(report: Report, is_fenced: bool, was_reordered: bool) -> str:
    """What to tell people when a replay has ended."""
    if report["divergence"] is not None:
        return report["divergence"]["message"]
    nothing = "nothing was called live" if is_fenced else f"Python code called nothing live. {_UNFENCED}"
    if report["verdict"] == "forked":
        opening = f"the fork ran to its end. {live_summary(report['live'], is_fenced)}"
    elif report["verdict"] == "drifted":
        opening = f"replayed to the end, with drift; {nothing}"
    else:
        no_swaps = ", which has no steps that could finish in another order" * was_reordered
        opening = f"reproduced the recording{no_swaps}; {nothing}"
    drift = (f"step {each['step']}: " * bool(each["step"]) + each["message"] for each in report["drift"])
    notes = [*map(printable, report["losses"]), *_of_bookkeeping(report), *map(of_unmatched_rule, report["unmatched"])]
    return "\n  ".join([opening, *drift, *notes])


def _of_bookkeeping(report: Report) -> Iterator[str]:
    if report["other_bookkeeping"]:
        yield OTHER_BOOKKEEPING
    if writes := Counter(f"{each['kind']} {each['name'][:_LONGEST_NAME]}" for each in report["absorbed"]):
        named = [f"{name} ({count} times)" if count > 1 else name for name, count in writes.items()]
        rest = f", and {len(named) - 3} more" if len(named) > 3 else ""
        yield printable(f"Absorbed, and not made: {', '.join(named[:3])}{rest}.")


def of_unmatched_rule(rule: str) -> str:
    return printable(f"{json.dumps(rule)} in the setting `ignore` matches nothing. Check its spelling, or remove it.")
