"""A suite's results for a terminal, a pull request and a CI server."""

import re
from collections import defaultdict
from collections.abc import Iterator
from xml.etree import ElementTree

from dejarun._analysis.labels import counted
from dejarun._cli.render.terminal import Line, Terminal, fit, inert
from dejarun._experiments.suite import statistics
from dejarun._providers.parts import Json

_COLOURS = {"same": "green", "changed": "red", "unknown": "yellow", "error": "magenta"}
_MOST_GROUPS, _MOST_NAMES, _MOST_LINES = 25, 3, 10


def _headline(results: Json) -> str:
    counts = ", ".join(f"{n:,} {name}" for name, n in results["counts"].items() if n)
    judge = f"by {results['check']}" if results["check"] else f"at the {results['level']} level"
    return f"{counted(len(results['tapes']), 'tape')} {judge}: {counts}"


def _moved(pair: Json, form: str) -> str:
    before, after = pair["before"], pair["after"]
    return f"{form.format(before)} → {form.format(after)}" + (f" ({after / before - 1:+.0%})" if before else "")


def _tokens(cost: Json) -> str:
    return _moved(cost["tokens"], "{:,.0f}")


def _latency(cost: Json) -> str:
    return _moved(cost["seconds"], "{:.2f} s")


def _names(paths: list[str]) -> str:
    more = len(paths) - _MOST_NAMES
    return ", ".join(paths[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def _errors(results: Json) -> list[tuple[str, list[str]]]:
    found = defaultdict(list)
    for tape in results["tapes"]:
        if tape["verdict"] == "error":
            found[tape["message"]].append(tape["tape"])
    return sorted(found.items(), key=lambda pair: -len(pair[1]))


def _conclusions(results: Json) -> Iterator[str]:
    tapes = [tape for tape in results["tapes"] if tape["trials"] and tape["verdict"] != "error"]
    if results["cost"] and results["changes"]:
        yield f"For each run: tokens {_tokens(results['cost'])}, model latency {_latency(results['cost'])}."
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
    elif tapes and (results["trials"] > 1 or results["calls"]):
        passed, trials = (sum(tape[name] for tape in tapes) for name in ("passed", "trials"))
        # Trials of one tape are related, so several tapes count as one observation each.
        n = len(tapes) if len(tapes) > 1 else trials
        low_rate, high_rate = statistics.interval(passed * n / trials, n)
        yield f"{passed:,} of {counted(trials, 'run')} passed (95% interval {low_rate:.0%} to {high_rate:.0%})."
        if passed < trials and results["calls"]:
            yield "A live model varies by itself. --baseline tells a regression from that."
    if results["not_run"]:
        yield f"{counted(results['not_run'], 'run')} left to make. The same command resumes the suite."


def _example(message: str) -> list[str]:
    lines = [line for line in message.splitlines() if line.strip()]
    return lines[:_MOST_LINES] + ["…"] * (len(lines) > _MOST_LINES)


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
    yield from (f"Not updated: {_names(paths)}: {why}" for why, paths in list(reasons.items())[:_MOST_GROUPS])


def groups(results: Json, terminal: Terminal) -> Iterator[Line]:
    """The tapes that did not pass."""
    by_path = {tape["tape"]: tape for tape in results["tapes"]}

    def named(path: str) -> str:
        tape = by_path[path]
        return f"{path} ({tape['passed']} of {tape['trials']} passed)" if tape["trials"] > 1 else path

    for group in results["groups"][:_MOST_GROUPS]:
        verdict, size = group["verdict"], counted(len(group["tapes"]), "tape")
        yield [(f"{verdict:<8} ", _COLOURS[verdict]), (f"{size}: {group['message']}", "bold")]
        yield from terminal.wrapped(_names([named(path) for path in group["tapes"]]), 2, "dim")
        if cost := group["cost"]:
            yield [f"  tokens {_tokens(cost)}   model latency {_latency(cost)}"]
        if group["example"]["message"] != group["message"]:
            yield from (fit([f"  │ {line}"], terminal.width) for line in _example(group["example"]["brief"]))
        yield ["  Open an example:  ", (group["example"]["open"], "cyan")]
        yield []
    errors = _errors(results)
    for message, paths in errors[:_MOST_GROUPS]:
        yield [("error    ", _COLOURS["error"]), (_names(paths), "bold")]
        yield from terminal.wrapped(message, 2)
        yield []
    if more := sum(max(len(each) - _MOST_GROUPS, 0) for each in (results["groups"], errors)):
        yield from ([f"and {counted(more, 'more group')} (--json has all)"], [])


def summary(results: Json, terminal: Terminal) -> Iterator[Line]:
    yield [(_headline(results), "green" if results["exit_code"] == 0 else "red")]
    for line in _conclusions(results):
        yield from terminal.wrapped(line, 0)
    for way in results["next"]:
        yield from terminal.wrapped(way["text"], 0)
        if way["command"]:
            yield ["  ", (way["command"], "cyan")]


def _code(words: str) -> str:
    """Text from a tape, as a span in which no markup, link or mention works."""
    words = inert(words).replace("|", "\\|")
    fence = "`" * (max(map(len, re.findall("`+", words)), default=0) + 1)
    return f"{fence} {words} {fence}" if len(fence) > 1 else f"`{words}`"


def markdown(results: Json) -> str:
    outcome = ("passed", "failed", "had errors")[results["exit_code"]]
    headline = _headline(results)
    lines = [f"### dejarun test {outcome}", "", headline + ".", ""]
    if results["changes"]:
        lines += [f"Changes: {_code(' '.join(results['changes'])[:300])}", ""]
    lines += [part for line in (*_conclusions(results), *results["notes"]) for part in (line, "")]
    if results["groups"]:
        lines.append("| Tapes | Verdict | First change | Tokens | Model latency | Open an example |")
        lines.append("| ---: | --- | --- | --- | --- | --- |")
        for group in results["groups"][:_MOST_GROUPS]:
            costs = (_tokens(group["cost"]), _latency(group["cost"])) if group["cost"] else ("", "")
            cells = (len(group["tapes"]), group["verdict"], _code(group["message"]), *costs)
            lines.append(f"| {' | '.join(map(str, cells))} | {_code(group['example']['open'])} |")
        lines.append("")
    if errors := _errors(results):
        lines += ["| Tapes | Error |", "| --- | --- |"]
        lines += [
            f"| {_code(_names(paths))} | {_code(' '.join(why.split()))} |" for why, paths in errors[:_MOST_GROUPS]
        ]
        lines.append("")
    if more := sum(max(len(each) - _MOST_GROUPS, 0) for each in (results["groups"], errors)):
        lines += [f"And {counted(more, 'more group')}.", ""]
    return "\n".join(lines)


def _xml(words: str) -> str:
    return re.sub("[\ufffe\uffff]", "?", "\n".join(map(inert, words.split("\n"))))


def junit(results: Json) -> str:
    """It fails when the command does. With a baseline, a tape that moved within chance is skipped, not failed."""
    suite = ElementTree.Element("testsuite", name="dejarun", timestamp=results["finished"][:19])
    paired = results["baseline"]
    is_noise = paired is not None and not paired["regression"] and results["exit_code"] != 1
    for tape in results["tapes"]:
        case = ElementTree.SubElement(suite, "testcase", classname="dejarun", name=_xml(tape["tape"]))
        case.set("time", f"{tape['seconds']:.3f}")
        if (verdict := tape["verdict"]) != "same" and not tape["updated"]:
            tag = "error" if verdict == "error" else "skipped" if is_noise else "failure"
            problem = ElementTree.SubElement(case, tag, message=_xml(f"{verdict}: {tape['summary']}"))
            if tag != "skipped":
                problem.set("type", verdict)
            passes = f"{tape['passed']} of {tape['trials']} runs passed" if tape["trials"] > 1 else None
            problem.text = _xml("\n\n".join(filter(None, (tape["message"], passes, tape["open"]))))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    for element in (root, suite):
        element.set("tests", str(len(suite)))
        element.set("time", f"{sum(tape['seconds'] for tape in results['tapes']):.3f}")
        for name, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            element.set(name, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"
