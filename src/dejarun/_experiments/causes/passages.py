"""Cuts a text or a JSON value into passages, and writes it again without some of them."""

import json
import re
from collections.abc import Callable, Set
from contextlib import suppress
from functools import partial
from typing import Any

from dejarun._analysis.labels import compact

BLANK = "(omitted)"  # providers refuse an empty text
_LONG = 200  # characters: a longer line is cut into sentences
_SENTENCE = re.compile(r".+?(?:[.!?][\"')\]]*(?=\s)|[\u3002\uff01\uff1f]|\\n|$)\s*", re.DOTALL)
_RUN_OF_WORDS = re.compile(r".{1,400}(?:\s+|$)|\S+\s*", re.DOTALL)
_STYLES: list[dict[str, Any]] = [
    style | {"ensure_ascii": is_ascii}
    for is_ascii in (False, True)
    for style in ({}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4})
]
_GONE = object()

# Takes a passage's text and its place in a JSON value, and gives its number.
Add = Callable[[str, str], int]
# Gives a value without the passages of these numbers: the very object, if none of them is in it.
Writer = Callable[[Set[int]], Any]


def cut(value: Any, add: Add) -> Writer:
    """Add the passages of a value. What is written has its type, and JSON in a text stays JSON."""
    if isinstance(value, str):
        write, data = _text(value, "", add), _parsed(value)
        nothing = json.dumps(type(data)()) if data else BLANK
    else:
        write, nothing = _members(value, "", add), type(value)()
    return lambda blanked: nothing if (left := write(blanked)) is _GONE else left


def _parsed(text: str) -> Any:
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return None


def _text(text: str, field: str, add: Add) -> Writer:
    if data := _parsed(text):
        style = next((each for each in _STYLES if json.dumps(data, **each) == text.strip()), _STYLES[0])
        inner = _members(data, field, add)

        def write(blanked: Set[int]) -> Any:
            left = inner(blanked)
            return text if left is data else left if left is _GONE else json.dumps(left, **style)

        return write
    lines = re.findall(r"\S[^\n]*\s*", text)
    is_alone = len(lines) == 1 and not field
    pieces = [piece for line in lines for piece in (_sentences(line) if is_alone or len(line) > _LONG else [line])]
    return partial(_joined, text, {add(piece.strip(), field): piece for piece in pieces})


def _sentences(line: str) -> list[str]:
    return [piece for sentence in _SENTENCE.findall(line) for piece in _RUN_OF_WORDS.findall(sentence)]


def _joined(text: str, pieces: dict[int, str], blanked: Set[int]) -> Any:
    if blanked.isdisjoint(pieces):
        return text
    kept: list[str] = []
    for number, piece in pieces.items():
        if number not in blanked:
            kept.append(piece)
        elif kept and piece.count("\n") > kept[-1].count("\n"):  # it ended a line or a paragraph, which still ends
            kept[-1] = kept[-1].rstrip() + piece[len(piece.rstrip()) :]
    return "".join(kept).rstrip() or _GONE


def _members(value: dict[str, Any] | list[Any], field: str, add: Add) -> Writer:
    writers: dict[Any, Writer] = {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        inner = f"{field}[{key}]" if isinstance(key, int) else f"{field}.{key}" if field else key
        if item and isinstance(item, dict | list) and len(inner) < _LONG:  # a deeper value is one passage
            writers[key] = _members(item, inner, add)
        elif isinstance(item, str) and (len(item.split()) > 1 or len(item) > _LONG or _parsed(item)):
            writers[key] = _text(item, inner, add)
        else:  # a number or a word says little without its name
            named = compact(item) if isinstance(key, int) else f"{compact(key)}: {compact(item)}"
            writers[key] = partial(_unless_blanked, add(named, inner), item)

    def write(blanked: Set[int]) -> Any:
        left = {key: item for key, writer in writers.items() if (item := writer(blanked)) is not _GONE}
        if len(left) == len(value) and all(item is value[key] for key, item in left.items()):
            return value
        return (left if isinstance(value, dict) else list(left.values())) or _GONE

    return write


def _unless_blanked(number: int, value: Any, blanked: Set[int]) -> Any:
    return _GONE if number in blanked else value
