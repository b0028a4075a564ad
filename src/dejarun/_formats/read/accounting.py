"""Holds the runs that were read against the file, so that no reader can lose a message without saying so.

It knows no format. It looks for each text of the file among the texts of the runs, and names the places of those that
it does not find. A reader need not report what it skips: it can only excuse what it knows to be no message.
"""

import re
from collections.abc import Iterator
from functools import cached_property

from dejarun._analysis.labels import counted
from dejarun._formats.read.coerce import instant, integer, parsed
from dejarun._formats.read.errors import BadSource
from dejarun._formats.read.runs import Run
from dejarun._providers.parts import first, snake
from dejarun._values import Data

# Under these names, any text is part of a message. Elsewhere, only one of several words is.
_SPOKEN = frozenset((
    "content", "contents", "parts", "text", "value", "message", "thinking", "reasoning", "reasoning_content", "summary",
    "refusal", "prompt", "prompts", "completion", "input", "output", "result", "response", "arguments", "args",
))  # fmt: skip
_LISTS_OF_PARTS = ("content", "contents", "parts", "tool_calls")
# These say what a part is, or hold what only the provider can read.
_ABOUT_A_PART = re.compile(
    r"(.*_)?(type|id|ids|role|name|status|signature|reason|format|index|ttl|detail|kind)|encrypted_.*|thought|stacktrace"
)
_NO_MESSAGE = re.compile(r"llm\.token_count\.|logfire\.msg")  # attributes that only look like one
_TAG = re.compile(r"</?tool_(?:call|response)>")
_PROSE = re.compile(r"\S\s+\S+\s+\S|[\u3040-\u9fff\uac00-\ud7af]{4}")
_FACTS = {
    "model names": re.compile(r"(.*_)?model(_name|_id|_version|_slug)?"),
    "token counts": re.compile(r"(.*_)?(input|output|prompt|completion|total)_token(s|_count)"),
    "times": re.compile(r"(.*_)?(timestamp|time|ts|created|created_at|started_at)"),
}
_NAME = re.compile(r"[\w.@ -]{1,60}")
_MOST_PLACES = 200

Path = tuple[str | int, ...]


class _Kept:
    """The texts that some runs hold."""

    def __init__(self, runs: list[Run]) -> None:
        self._texts: set[str] = set()
        self._seen: dict[int, Data] = {}  # prompts share their messages
        for run in runs:
            self._add([run.labels, [fact.value for fact in run.facts]])
            for step in run.crossings:
                self._add([step.name, step.request, step.answers, step.error])

    def _add(self, value: Data) -> None:
        if isinstance(value, str):
            if (text := value.strip()) not in self._texts:
                self._texts.add(text)
                if (inner := parsed(text)) is not text:
                    self._add(inner)
        elif isinstance(value, dict | list | tuple) and id(value) not in self._seen:
            self._seen[id(value)] = value
            for item in value.values() if isinstance(value, dict) else value:
                self._add(item)

    @cached_property
    def _joined(self) -> str:
        return "\0".join(self._texts)

    @cached_property
    def _words(self) -> set[str]:
        return {word for text in self._texts for word in text.split()}

    def has_whole(self, text: str) -> bool:
        return text in self._texts

    def has(self, text: str) -> bool:
        """Whether it is there, maybe joined to other parts. The words rule most texts out before the slow search."""
        if text not in self._texts and self._words.issuperset(text.split()[1:-1]) and text in self._joined:
            self._texts.add(text)
        return text in self._texts


class _Share:
    """The part of the file that belongs to some runs, and what was found in it."""

    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs
        self.missed: dict[str, dict[str, Data]] = {}
        self.facts: dict[str, str] = {}

    @cached_property
    def kept(self) -> _Kept:
        return _Kept(self.runs)

    def miss(self, place: str, path: Path) -> None:
        if place not in self.missed and len(self.missed) >= _MOST_PLACES:
            place = "other places"
        self.missed.setdefault(place, {"place": place, "count": 0, "first": _spelled(path)})["count"] += 1


class _Search:
    def __init__(self, runs: list[Run]) -> None:
        self.whole = _Share(runs)
        self.shares = {id(run): _Share([run]) for run in runs}
        self._owners = {id(source): self.shares[id(run)] for run in runs for source in run.sources}
        self._excused = {id(each) for run in runs for each in run.excused if isinstance(each, dict | list)}
        self._unknown = {id(each) for run in runs for each in run.unknown if isinstance(each, dict | list)}

    def visit(self, node: Data, share: _Share, path: Path, place: str, name: str, in_part: bool) -> None:
        """`place` is `path` with each item's type for its number. `name` is that of the nearest field."""
        if not isinstance(node, dict | list):
            self._leaf(node, share, path, place, name, in_part)
            return
        share = self._owners.get(id(node), share)
        if id(node) in self._unknown:
            share.miss(place, path)
        elif id(node) in self._excused:
            return
        elif isinstance(node, list):
            for at, item in enumerate(node):
                kind = first(item, "type", "event", "role", "from", "run_type")
                inner = f"{place}[{kind if isinstance(kind, str) and _NAME.fullmatch(kind) else ''}]"
                self.visit(item, share, (*path, at), inner, name, in_part or name in _LISTS_OF_PARTS)
        else:
            for key, value in _fields(node):
                if _NO_MESSAGE.match(key) or name == "token_count":
                    share.facts.update({"token counts": _spelled((*path, key[:60]))} if integer(value) else {})
                    continue
                shown = key if _NAME.fullmatch(key) else "*"
                general = re.sub(r"\.\d+\b", ".N", f".{shown}")
                self.visit(value, share, (*path, shown), place + general, snake(key.rpartition(".")[2]), in_part)

    def _leaf(self, value: Data, share: _Share, path: Path, place: str, name: str, in_part: bool) -> None:
        for what, names in _FACTS.items():
            if what not in share.facts and names.fullmatch(name) and not in_part and _is_fact(what, value):
                share.facts[what] = _spelled(path)
        if not isinstance(value, str) or not (text := value.strip()) or share.kept.has_whole(text):
            return
        if (inner := parsed(text)) is not text:
            self.visit(inner, share, path, place, name, in_part)
            return
        if len(pieces := _TAG.split(text)) > 1:
            for piece in pieces:
                self._leaf(piece, share, path, place, name, in_part)
            return
        is_spoken = name in _SPOKEN or (not _ABOUT_A_PART.fullmatch(name) and (in_part or _PROSE.search(text)))
        if is_spoken and not share.kept.has(text):
            share.miss(place, path)


def _fields(node: dict[str, Data]) -> Iterator[tuple[str, Data]]:
    """An object's fields. An attribute in the form `{key, value}` is one field."""
    if isinstance(node.get("key"), str) and "value" in node and len(node) <= 3:
        value = node["value"]
        yield node["key"], first(value, "stringValue", "string_value", "intValue") or value
    else:
        yield from node.items()


def _is_fact(what: str, value: Data) -> bool:
    if what == "times":
        return (instant(value) or 0) > 10**15  # a duration reads as a day in 1970
    return bool(integer(value)) if what == "token counts" else isinstance(value, str) and bool(value)


def _spelled(path: Path) -> str:
    return "$" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)


def settle(document: Data, runs: list[Run]) -> None:
    """Fill in each run's `left_out`, and add to its `lacks` which facts its model calls are without.

    Raises:
        BadSource: Nothing that was said or done could be read.
    """
    if all(run.verbatim for run in runs):
        return
    search = _Search(runs)
    search.visit(document, search.whole, (), "$", "", False)
    for run in runs:
        share = search.shares[id(run)]
        run.left_out = [*share.missed.values(), *(each | {"shared": True} for each in search.whole.missed.values())]
        if not run.verbatim:
            run.lacks += _lacks(run, search.whole.facts | share.facts)
    if not any(map(_holds_something, runs)):
        places = ", ".join(each["first"] for each in runs[0].left_out[:3])
        raise BadSource(
            "every reply in it would be empty. "
            + (f"It has text in places that are not understood: {places}." if places else "It holds no text of one.")
        )


def _holds_something(run: Run) -> bool:
    """A tracer that was told to keep no content still tells of each call, and its run says what is missing."""
    for step in run.crossings:
        reply = step.answers[0][1] if step.answers else {}
        if step.kind != "model" or step.error or step.name == "embeddings":
            return True
        if _says_something(reply):
            return True
        if run.traced and (reply["model"] or step.request["requested_model"] or any(reply["usage"].values())):
            return True
    return run.verbatim


def _says_something(reply: dict[str, Data]) -> bool:
    return any(reply.get(name) for name in ("text", "tool_calls", "reasoning", "other_blocks"))


def _lacks(run: Run, in_source: dict[str, str]) -> Iterator[str]:
    """Says that the source lacks a fact only if no field of it looks like one."""
    calls = [(step, step.answers[0][1]) for step in run.crossings if step.kind == "model" and step.answers]
    without = {
        "model names": sum(not (reply["model"] or step.request["requested_model"]) for step, reply in calls),
        "token counts": sum(all(count is None for count in reply["usage"].values()) for _, reply in calls),
        "times": sum(step.started is None for step, _ in calls),
    }
    absent = []
    for what, count in without.items():
        if 0 < count < len(calls):
            yield f"{what.capitalize()} are missing from {count} of {counted(len(calls), 'model call')}."
        elif count and what in in_source:
            yield f"Its {what}, as at {in_source[what]}, could not be matched to its model calls."
        elif count:
            absent.append(what)
    if absent:
        yield f"It has no {' or '.join(filter(None, (', '.join(absent[:-1]), absent[-1])))}."
    empty = sum(not _says_something(reply) for _, reply in calls)
    if empty and not run.traced:
        yield f"The reply is empty in {empty} of {counted(len(calls), 'model call')}."


def together(runs: list[Run]) -> list[dict[str, Data]]:
    """What all the runs left out. What belongs to none of them is `shared`, and counts once."""
    groups: dict[str, dict[str, Data]] = {}
    for run in runs:
        for each in run.left_out:
            if run is runs[0] or not each.get("shared"):
                groups.setdefault(each["place"], each | {"count": 0})["count"] += each["count"]
    return list(groups.values())


def sentences(left_out: list[dict[str, Data]], most: int = 5) -> list[str]:
    """The largest groups of what was left out, in words."""
    groups = sorted(left_out, key=lambda each: -each["count"])
    said = [
        f"Not imported: {counted(each['count'], 'item')} at {each['place']}, first {each['first']}."
        for each in groups[:most]
    ]
    if rest := groups[most:]:
        count = counted(sum(each["count"] for each in rest), "item")
        said.append(f"Not imported: {count} at {counted(len(rest), 'more place')}, which --json lists.")
    return said
