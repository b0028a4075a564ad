"""Puts a replay's findings into words: where, what differs, and what to do next. Nothing reads these words back."""

from __future__ import annotations

import json
import pickletools
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from typing import TYPE_CHECKING, Any, NamedTuple

from dejarun._redaction.known_secrets import has_placeholder

if TYPE_CHECKING:
    from dejarun._engine.replay.findings import Observed
    from dejarun._engine.replay.report import Finding, LiveCall, Report
    from dejarun._kinds.comparing import Difference

NO_SUCH_CALL = "The tape holds no such call:"
OTHER_BOOKKEEPING = "A library keeps its own books otherwise than the version that was recorded."
_UNFENCED = "The kernel has no fence here, so what native code did is not known."
_ABSENT: Any = object()
_MOST_DIFFERENCES = 6
_CONTEXT = 40  # characters on each side of changed words
_LONGEST = 200
_ACTIVE = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
_PICKLE_OWN = ("PROTO", "FRAME", "PUT", "BINPUT", "LONG_BINPUT")  # opcodes whose arguments are no part of the value


def _shorten(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} … {text[-_LONGEST // 2 :]}"


def _spelled(value: Any, ascii_only: bool = False) -> str:
    return "(absent)" if value is _ABSENT else json.dumps(_readable(value), ensure_ascii=ascii_only)


def _show(value: Any) -> str:
    return _shorten(_spelled(value))


def _show_both(recorded: Any, now: Any) -> tuple[str, str]:
    """Two values that differ, spelled and cut so that the difference shows."""
    old, new = _spelled(recorded), _spelled(now)
    if _as_seen(old) == _as_seen(new):
        old, new = _spelled(recorded, ascii_only=True), _spelled(now, ascii_only=True)
    if old == new:
        return f"{_shorten(old)} ({type(recorded).__name__})", f"{_shorten(new)} ({type(now).__name__})"
    start = next((at for at, (a, b) in enumerate(zip(old + "\0", new + "\1", strict=False)) if a != b)) - _CONTEXT
    if start <= _LONGEST // 2 - 2 * _CONTEXT or max(len(old), len(new)) <= _LONGEST:
        return _shorten(old), _shorten(new)
    return _shorten("…" + old[start:]), _shorten("…" + new[start:])


def _as_seen(text: str) -> str:
    """Text without what a terminal does not show: how accents are composed, kinds of space, invisible marks."""
    return "".join(char for char in unicodedata.normalize("NFKC", text) if char.isprintable())


def _readable(value: Any) -> Any:
    """A value in which pickles are shown by what they hold, and other binary data as words and hexadecimal."""
    if isinstance(value, dict):
        return {name: _readable(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, str) or not re.search(r"[\0\udc80-\udcff]", value):
        return value
    data = value.encode(errors="backslashreplace" if re.search(r"[\ud800-\udc7f]", value) else "surrogateescape")
    with suppress(ValueError):
        if data[:1] == b"\x80":  # `genops` only parses: it runs and imports nothing
            held = (arg for op, arg, _ in pickletools.genops(data) if arg is not None and op.name not in _PICKLE_OWN)
            return "a pickle of " + " ".join(map(repr, held))
    parts = re.split(rb"([ -~]{4,})", data)
    return " ".join(part.decode() if n % 2 else part.hex(" ", -4) for n, part in enumerate(parts) if part)


def _changed_words(recorded: str, now: str) -> Iterator[tuple[str, str]]:
    """Each run of changed words, as recorded and as it is now, with a little of what surrounds it."""
    old, new = (re.findall(r"\s+|\S+", text) for text in (recorded, now))
    same = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
    start = max(0, same - _CONTEXT)
    old, new = old[start : same + 1500], new[start : same + 1500]  # comparing is quadratic
    for group in SequenceMatcher(None, old, new, autojunk=False).get_grouped_opcodes(12):
        (_, a, _, c, _), (_, _, b, _, d) = group[0], group[-1]
        before = "…" if start + a else ""
        yield before + "".join(old[a:b]) + "…" * (b < len(old)), before + "".join(new[c:d]) + "…" * (d < len(new))


def describe_differences(found: Sequence[Difference]) -> list[str]:
    """Lines that show the first few differences."""
    lines: list[str] = []
    for each in found[:_MOST_DIFFERENCES]:
        path, old, new = each["path"], each.get("recorded", _ABSENT), each.get("now", _ABSENT)
        if isinstance(old, str) and isinstance(new, str) and len(old) + len(new) > _CONTEXT:
            lines.append(path)
            if _readable(old) != _readable(new):
                old, new = _readable(old), _readable(new)
            else:
                old, new = (side.encode(errors="surrogateescape").hex(" ", -4) for side in (old, new))
                lines[-1] += "   holds the same values, stored otherwise"
            for pair in list(_changed_words(old, new))[:3]:
                was, became = _show_both(*pair)
                lines += [f"  recorded {was}", f"  now      {became}"]
        else:
            was, became = _show_both(old, new)
            lines.append(f"{path}   recorded {was}   now {became}")
    if len(found) > _MOST_DIFFERENCES:
        lines.append(f"and {len(found) - _MOST_DIFFERENCES} more differences")
    if any(map(has_placeholder, lines)):
        lines.append("Redaction may be the cause: where the recording had a secret, a replay gets a placeholder.")
    return lines


def describe_request(request: Any) -> list[str]:
    return [f"{name}   {_show(value)}" for name, value in request.items() if value and name != "headers"]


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
    if writes := Counter(f"{each['kind']} {each['name'][:_CONTEXT]}" for each in report["absorbed"]):
        named = [f"{name} ({count} times)" if count > 1 else name for name, count in writes.items()]
        rest = f", and {len(named) - 3} more" if len(named) > 3 else ""
        yield printable(f"Absorbed, and not made: {', '.join(named[:3])}{rest}.")


def of_unmatched_rule(rule: str) -> str:
    return printable(f"{json.dumps(rule)} in the setting `ignore` matches nothing. Check its spelling, or remove it.")
