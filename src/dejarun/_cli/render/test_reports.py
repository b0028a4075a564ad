"""A suite's results for a terminal, a pull request and a CI server."""

import re
from collections import defaultdict
from collections.abc import Iterator
from xml.etree import ElementTree

from dejarun._analysis.labels import counted, money
from dejarun._cli.render import candidates
from dejarun._cli.render.terminal import Line, Terminal, fit, inert
from dejarun._experiments.suite import statistics
from dejarun._experiments.suite.candidates import pass_rate
from dejarun._providers.parts import Json

_COLOURS = {"same": "green", "changed": "red", "unknown": "yellow", "error": "magenta"}
_MOST_GROUPS, _MOST_NAMES, _MOST_LINES = 25, 3, 10


def _headline(results: Json) -> str:
    counts = ", ".join(f"{n:,} {name}" for name, n in results["counts"].items() if n)
    if len(models := results["candidates"]) > 1:
        counts = f"{sum(each['exit_code'] == 0 for each in models)} of {len(models)} models passed"
    judge = f"by {results['check']}" if results["check"] else f"at the {results['level']} level"
    judge += ", and judged by a model" * bool(results["judge"])
    return f"{counted(len(results['tapes']), 'tape')} {judge}: {counts}"


def _moved(pair: Json, form: str) -> str:
    before, after = pair["before"], pair["after"]
    return f"{form.format(before)} → {form.format(after)}" + (f" ({after / before - 1:+.0%})" if before else "")


def _tokens(cost: Json) -> str:
    return _moved(cost["tokens"], "{:,.0f}")


def _usd(cost: Json) -> str:
    before, after = cost["usd"]["before"], cost["usd"]["after"]
    moved = f" ({after / before - 1:+.0%})" if before and after is not None else ""
    return "" if before is None and after is None else f"{money(before)} → {money(after)}{moved}"


def _figures(cost: Json) -> list[str]:
    named = {"cost": _usd(cost), "tokens": _tokens(cost), "model latency": _latency(cost)}
    return [f"{name} {figure}" for name, figure in named.items() if figure]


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
        yield f"For each run: {', '.join(_figures(results['cost']))}."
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
        has_trials = tape["trials"] > 1 and len(results["candidates"]) < 2
        return f"{path} ({tape['passed']} of {tape['trials']} passed)" if has_trials else path

    for group in results["groups"][:_MOST_GROUPS]:
        verdict, size = group["verdict"], counted(len(group["tapes"]), "tape")
        yield [(f"{verdict:<8} ", _COLOURS[verdict]), (f"{size}: {group['message']}", "bold")]
        yield from terminal.wrapped(_names([named(path) for path in group["tapes"]]), 2, "dim")
        if cost := group["cost"]:
            yield ["  " + "   ".join(_figures(cost))]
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


def _table(results: Json, terminal: Terminal) -> Iterator[Line]:
    """The changes stand below each row, where they have room."""
    rows = [[[heading] for heading in candidates.HEADINGS[:-1]] + [[]], *candidates.rows(results)]
    cells = [[" ".join(cell) for at, cell in enumerate(row[:-1]) if at != 2 or results["unchanged"]] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row, texts in zip(rows, cells, strict=True):
        line = "  ".join(text.ljust(width) for text, width in zip(texts, widths, strict=True)).rstrip()
        yield [(line, "bold")] if row is rows[0] else [line]
        yield from (fit([(f"    {change}", "dim")], terminal.width) for change in row[-1] if change != "none")
    yield []


def summary(results: Json, terminal: Terminal) -> Iterator[Line]:
    if len(results["candidates"]) > 1:
        yield from _table(results, terminal)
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
    if len(results["candidates"]) > 1:
        lines += [f"| {' | '.join(candidates.HEADINGS)} |", "| --- " * len(candidates.HEADINGS) + "|"]
        for model, *figures, changes in candidates.rows(results):
            texts = (_code(model[0]), *map(" ".join, figures), "<br>".join(map(_code, changes)))
            lines.append(f"| {' | '.join(texts)} |")
        lines.append("")
    if results["groups"]:
        lines.append("| Tapes | Verdict | First change | Cost | Tokens | Model latency | Open an example |")
        lines.append("| ---: | --- | --- | --- | --- | --- | --- |")
        for group in results["groups"][:_MOST_GROUPS]:
            costs = [figure(group["cost"]) if group["cost"] else "" for figure in (_usd, _tokens, _latency)]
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
    is_noise = results["unchanged"] is not None and not (paired and paired["regression"]) and results["exit_code"] != 1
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
