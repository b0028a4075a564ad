"""A suite's results for a terminal, a pull request and a CI server."""

import re
from collections import defaultdict
from collections.abc import Iterator
from xml.etree import ElementTree

from dejarun._analysis.labels import counted
from dejarun._cli.render.terminal import Line, Terminal, fit, inert
from dejarun._experiments.suite import candidate_table, wording
from dejarun._providers.parts import Json

_COLOURS = {"same": "green", "changed": "red", "unknown": "yellow", "error": "magenta"}
_MOST_LINES = 10


def _errors(results: Json) -> list[tuple[str, list[str]]]:
    found = defaultdict(list)
    for tape in results["tapes"]:
        if tape["verdict"] == "error":
            found[tape["message"]].append(tape["tape"])
    return sorted(found.items(), key=lambda pair: -len(pair[1]))


def _example(message: str) -> list[str]:
    lines = [line for line in message.splitlines() if line.strip()]
    return lines[:_MOST_LINES] + ["…"] * (len(lines) > _MOST_LINES)


def groups(results: Json, terminal: Terminal) -> Iterator[Line]:
    """The tapes that did not pass."""
    by_path = {tape["tape"]: tape for tape in results["tapes"]}

    def named(path: str) -> str:
        tape = by_path[path]
        has_trials = tape["trials"] > 1 and len(results["candidates"]) < 2
        return f"{path} ({tape['passed']} of {tape['trials']} passed)" if has_trials else path

    for group in results["groups"][: wording.MOST_GROUPS]:
        verdict, size = group["verdict"], counted(len(group["tapes"]), "tape")
        yield [(f"{verdict:<8} ", _COLOURS[verdict]), (f"{size}: {group['message']}", "bold")]
        yield from terminal.wrapped(wording.names([named(path) for path in group["tapes"]]), 2, "dim")
        if cost := group["cost"]:
            yield ["  " + "   ".join(wording.figures(cost))]
        if group["example"]["message"] != group["message"]:
            yield from (fit([f"  │ {line}"], terminal.width) for line in _example(group["example"]["brief"]))
        yield ["  Open an example:  ", (group["example"]["open"], "cyan")]
        yield []
    errors = _errors(results)
    for message, paths in errors[: wording.MOST_GROUPS]:
        yield [("error    ", _COLOURS["error"]), (wording.names(paths), "bold")]
        yield from terminal.wrapped(message, 2)
        yield []
    if more := sum(max(len(each) - wording.MOST_GROUPS, 0) for each in (results["groups"], errors)):
        yield from ([f"and {counted(more, 'more group')} (--json has all)"], [])


def _table(results: Json, terminal: Terminal) -> Iterator[Line]:
    """The changes stand below each row, where they have room."""
    rows = [[[heading] for heading in candidate_table.HEADINGS[:-1]] + [[]], *candidate_table.rows(results)]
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
    yield [(wording.headline(results), "green" if results["exit_code"] == 0 else "red")]
    for line in wording.conclusions(results):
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
    outcome = wording.outcome(results)
    headline = wording.headline(results)
    lines = [f"### dejarun test {outcome}", "", headline + ".", ""]
    if results["changes"]:
        lines += [f"Changes: {_code(' '.join(results['changes'])[:300])}", ""]
    lines += [part for line in (*wording.conclusions(results), *results["notes"]) for part in (line, "")]
    if len(results["candidates"]) > 1:
        lines += [f"| {' | '.join(candidate_table.HEADINGS)} |", "| --- " * len(candidate_table.HEADINGS) + "|"]
        for model, *figures, changes in candidate_table.rows(results):
            texts = (_code(model[0]), *map(" ".join, figures), "<br>".join(map(_code, changes)))
            lines.append(f"| {' | '.join(texts)} |")
        lines.append("")
    if results["groups"]:
        lines.append("| Tapes | Verdict | First change | Cost | Tokens | Model latency | Open an example |")
        lines.append("| ---: | --- | --- | --- | --- | --- | --- |")
        for group in results["groups"][: wording.MOST_GROUPS]:
            costs = [
                figure(group["cost"]) if group["cost"] else ""
                for figure in (wording.usd, wording.tokens, wording.latency)
            ]
            cells = (len(group["tapes"]), group["verdict"], _code(group["message"]), *costs)
            lines.append(f"| {' | '.join(map(str, cells))} | {_code(group['example']['open'])} |")
        lines.append("")
    if errors := _errors(results):
        lines += ["| Tapes | Error |", "| --- | --- |"]
        lines += [
            f"| {_code(wording.names(paths))} | {_code(' '.join(why.split()))} |"
            for why, paths in errors[: wording.MOST_GROUPS]
        ]
        lines.append("")
    if more := sum(max(len(each) - wording.MOST_GROUPS, 0) for each in (results["groups"], errors)):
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
