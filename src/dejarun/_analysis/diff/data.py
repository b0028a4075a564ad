"""Compares JSON values, and puts their differences into few words."""

import json
import re
from decimal import Decimal
from fnmatch import fnmatchcase
from itertools import islice

from dejarun._analysis import Tape
from dejarun._analysis.jsonable import body
from dejarun._kinds.comparing import ABSENT, differing, spelled, without_addresses
from dejarun._redaction.redactor import neutral
from dejarun._values import Data

PROSE = "(free text)"

_FENCED = re.compile(r"```(?:json)?\s*(.*?)```", re.DOTALL)
_COMMENTARY = re.compile(r"reason|rationale|explanation|thought|thinking|justification|summary|comment", re.IGNORECASE)
_CODE = re.compile(r"^\s*(SELECT|INSERT|UPDATE|DELETE|WITH|CREATE|DROP|ALTER)\s|[={}|\\]|\w\(|\s--?[a-z]")
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]")  # scripts without spaces between words
_PROSE_WORDS, _PROSE_LENGTH = 6, 40
_LABEL_WORDS = 3
_MARKUP = re.compile(r"[*`\"\u201c\u201d]|^#+ ")
_CLOSING = ".!?\u3002\uff01\uff1f"
_OPENING_LABEL = re.compile(r"([A-Z][A-Z_]+)(?:[.!]|[ \t]+[-\u2013\u2014]|[ \t]*\n)\s*(?=\S+\s+\S)")
_COURTESY = re.compile(r"(all )?(done|finished|completed?|set)|sure|okay|thanks|thank you|hello|hi", re.IGNORECASE)
_LABELLED = re.compile(r": |\d")  # "Score: 7." and "12 dollars." are values, with or without a full stop
_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]{0,17})(\.[0-9]{1,9})?")


class Cleaner:
    """Takes out of one tape's values what is no difference: placeholders, the project's folder, volatile fields."""

    def __init__(self, tape: Tape, volatile: tuple[str, ...] = ()) -> None:
        project = tape.header.get("project")
        self._project = project if isinstance(project, str) and project.count("/") > 1 else None
        self._volatile = volatile

    def text(self, text: str) -> str:
        text = without_addresses(neutral(text))
        return text.replace(self._project, "<project>") if self._project else text

    def data(self, value: Data, owner: str = "", path: str = "") -> Data:
        """A clean copy of the arguments of the tool `owner`, or of a structured answer."""
        if isinstance(value, dict):
            fields = ((name, f"{path}.{name}" if path else name) for name in value)
            return {
                name: self.data(value[name], owner, at) for name, at in fields if not self._ignores(owner, at, name)
            }
        if isinstance(value, list):
            return [self.data(item, owner, path) for item in value]
        if isinstance(value, float) and value.is_integer():
            return int(value)
        return self.text(value) if isinstance(value, str) else value

    def _ignores(self, owner: str, path: str, name: str) -> bool:
        # A glob without a dot never sees the tool's name, so `*_id` and `get_*` cannot swallow a whole call.
        return any(
            fnmatchcase(f"{owner}.{path}", glob) or (not owner and fnmatchcase(path, glob))
            if "." in glob
            else fnmatchcase(name, glob)
            for glob in self._volatile
        )


def canonical(value: Data) -> str:
    """Equal for equal values. Unlike `==`, it tells 1 from true."""
    return json.dumps(value, sort_keys=True)


def structured(text: str) -> Data:
    """The JSON object or array that a text is, bare or in a code fence; else None."""
    text = text.strip()
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1]
    value = body(text) if text.startswith(("{", "[")) else None
    return value if isinstance(value, dict | list) else None


def label(text: str) -> str | None:
    """The word, label or number that an answer is, or opens with in capitals; else None.

    Case, markup and closing punctuation are no part of it. A short sentence, such as "All done.", is not a label.
    """
    text = _MARKUP.sub("", text).strip()
    if opening := _OPENING_LABEL.match(text):
        return opening[1].casefold()
    bare = text.rstrip(_CLOSING).strip()
    words = len(bare.split()) + len(_UNSPACED.findall(bare)) // 3
    is_label = words == 1 or (1 < words <= _LABEL_WORDS and (bare == text or _LABELLED.search(bare)))
    if not is_label or _COURTESY.fullmatch(bare) or "\n" in bare or len(bare) > _PROSE_LENGTH:
        return None
    return str(Decimal(bare).normalize() + 0) if _NUMBER.fullmatch(bare) else " ".join(bare.casefold().split())


def without_prose(value: Data, name: str = "") -> Data:
    """The value with `PROSE` in place of each piece of free text."""
    if isinstance(value, dict):
        return {key: without_prose(item, key) for key, item in value.items()}
    if isinstance(value, list):
        items = [without_prose(item, name) for item in value]
        return [PROSE] if items and all(item == PROSE for item in items) else items
    return PROSE if isinstance(value, str) and _is_prose(value, name) else value


def _is_prose(text: str, name: str) -> bool:
    words = len(text.split()) + len(_UNSPACED.findall(text)) // 2
    if words > 1 and _COMMENTARY.search(name):
        return True
    is_long = len(text) + 2 * len(_UNSPACED.findall(text)) >= _PROSE_LENGTH
    return words >= _PROSE_WORDS and is_long and not _CODE.search(text)


def has_facts(value: Data) -> bool:
    """Whether anything but free text is left in a result of `without_prose`."""
    if isinstance(value, dict | list):
        return any(map(has_facts, value.values() if isinstance(value, dict) else value))
    return bool(value != PROSE)


def changed_fields(a: Data, b: Data) -> str:
    """The names of the outermost fields that differ, for a summary."""
    names = {next((part for part in path if isinstance(part, str)), "value") for path, _, _ in differing(a, b)}
    return listed(sorted(names))


def listed(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def cut(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def brief(value: Data, width: int = 60) -> str:
    return "(absent)" if value is ABSENT else cut(json.dumps(value, ensure_ascii=False), width)


def contrast(a: Data, b: Data, width: int = 40) -> tuple[str, str]:
    """Two values in short. Long texts start just before the word where they part."""
    if isinstance(a, str) and isinstance(b, str) and max(len(a), len(b)) > width - 2:
        shared = next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
        earliest = max(0, shared - width // 3)
        if earliest > 3:
            start = a.find(" ", earliest, shared) + 1 or earliest
            a, b = "..." + a[start : start + width], "..." + b[start : start + width]
    return brief(a, width), brief(b, width)


def describe(a: Data, b: Data, most: int = 3) -> str:
    """The first differences between two values, as `path: old -> new`."""
    found = list(islice(differing(a, b), most + 1))
    parts = []
    for path, old, new in found[:most]:
        where = spelled(path).removeprefix(".")
        parts.append((f"{where}: " if where else "") + " -> ".join(contrast(old, new)))
    return "; ".join(parts + ["and more"] * (len(found) > most))
