"""Reads the history that a request resends only once, or reading a conversation would take quadratic time."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from dejarun._providers.parts import DECODER, Json, Prompt, mapping

_KEYS = ("messages", "contents", "input")
_INPUTS = (
    "function_call_output", "custom_tool_call_output", "computer_call_output", "local_shell_call_output",
    "shell_call_output", "apply_patch_call_output", "user_input", "function_result",
)  # fmt: skip
_OPENING = re.compile(rb'"(?:%b)"\s*:\s*\[' % "|".join(_KEYS).encode())
_BETWEEN = re.compile(r"[\s,:]*")
_KEPT = 16
_UNSETTLED = 4  # clients move their cache marks among the last few messages


class _Start(NamedTuple):
    """The first items of a history, as sent and as read. Each request added one of the `pieces`."""

    format: str
    pieces: tuple[bytes, ...]
    messages: list[Json]

    def end_in(self, sent: bytes, at: int) -> int | None:
        """Where it ends, if it stands at that place."""
        for piece in self.pieces:
            if not sent.startswith(piece, at):
                return None
            at += len(piece)
        return at


class _Misplaced(Exception):
    """What was cut out of a request is not the start of its history."""


class Histories:
    """Remembers how the latest conversations started. A known start is neither decoded nor copied again."""

    def __init__(self) -> None:
        self._starts: list[_Start] = []

    def read(self, sent: bytes, format: str, reader: Callable[[Json], Prompt]) -> Prompt:
        """What `reader` makes of the JSON object in `sent`.

        Raises:
            ValueError: That is no JSON object.
        """
        starts = [start for start in self._starts if start.format == format]
        for opening in _OPENING.finditer(sent) if starts else ():
            for known in starts:
                if (end := known.end_in(sent, opening.end())) is not None:
                    before, after = (part.decode(errors="replace") for part in (sent[: opening.end()], sent[end:]))
                    with suppress(_Misplaced, ValueError):
                        return self._read_rest(before + after, known, len(before), reader)
        return self._read_rest(sent.decode(errors="replace"), _Start(format, (), []), None, reader)

    def _read_rest(self, text: str, known: _Start, cut: int | None, reader: Callable[[Json], Prompt]) -> Prompt:
        """Read a request from which `known` was taken out at the place `cut`."""
        body: Json = {}
        settled, key_of_history = 0, None
        at = _skip(text, text.index("{") + 1)
        while not text.startswith("}", at):
            key, at = DECODER.raw_decode(text, at)
            at = _skip(text, at)
            if key in _KEYS and key_of_history is None and text.startswith("[", at):
                key_of_history, begin = key, at + 1
                if cut not in (None, begin):
                    raise _Misplaced
                body[key], ends, at = _items(text, begin)
                places = reversed(range(len(ends) - _UNSETTLED))
                settled = next((place + 1 for place in places if _ends_turn(mapping(body[key][place]))), 0)
                start = text[begin : ends[settled - 1]] if settled else ""
            else:
                body[key], at = DECODER.raw_decode(text, at)
            at = _skip(text, at)
        if cut is not None and key_of_history is None:
            raise _Misplaced
        prompt = reader(body)
        prompt.messages[prompt.instructions : prompt.instructions] = known.messages
        if key_of_history and settled:
            added = reader(body | {key_of_history: body[key_of_history][:settled]})
            messages = known.messages + added.messages[added.instructions :]
            longer = _Start(known.format, (*known.pieces, start.encode()), messages)
            self._starts = [longer, *(other for other in self._starts if other is not known)][:_KEPT]
        return prompt


def _skip(text: str, at: int) -> int:
    gap = _BETWEEN.match(text, at)
    return gap.end() if gap else at


def _items(text: str, at: int) -> tuple[list[object], list[int], int]:
    """The rest of an array: its items, where each ends, and where it ends."""
    items, ends = [], []
    while not text.startswith("]", at := _skip(text, at)):
        item, at = DECODER.raw_decode(text, at)
        items.append(item)
        ends.append(at)
    return items, ends, at + 1


def _ends_turn(item: Json) -> bool:
    """Whether what follows is read without regard to this item."""
    return item.get("role") in ("user", "tool") or item.get("type") in _INPUTS
