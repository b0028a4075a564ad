"""Puts text from a tape on a terminal: inert, fitted to its width, and in colour where that is wanted."""

import os
import re
import shutil
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from typing import TextIO

# A piece of text and its style, or a piece of plain text.
Span = tuple[str, str] | str
Line = Sequence[Span]

# Control characters, and those that reorder or break a line.
_ACTIVE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_STYLES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "magenta": "35", "cyan": "36"}
_ASCII = str.maketrans("→←●│└·…", "><*|`-~")


def inert(line: str) -> str:
    """One line with everything that a terminal would act on spelled out."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], line)


def _columns(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def _pairs(line: Line) -> Iterator[tuple[str, str]]:
    return ((inert(span), "") if isinstance(span, str) else (inert(span[0]), span[1]) for span in line)


def width_of(line: Line) -> int:
    return sum(len(text) if text.isascii() else sum(map(_columns, text)) for text, _ in _pairs(line))


def fit(line: Line, width: int) -> Line:
    """The line, cut to at most `width` columns."""
    if width_of(line) <= width:
        return line
    kept: list[Span] = []
    for text, style in _pairs(line):
        for at, character in enumerate(text):
            if (width := width - _columns(character)) < 1:
                return [*kept, (text[:at], style), ("…", "dim")]
        kept.append((text, style))
    return kept


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


class Terminal:
    """A stream that people read. In a pipe, lines are fitted to `COLUMNS`, or else to 120 columns."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._encoding = stream.encoding or "utf-8"
        self._is_tty = stream.isatty()
        self._colour = wants_colour(stream)
        sized = self._is_tty or "COLUMNS" in os.environ
        self.width = max(shutil.get_terminal_size((120, 24)).columns if sized else 120, 40)

    def write(self, line: Line) -> None:
        text = "".join(f"\x1b[{_STYLES[s]}m{t}\x1b[0m" if s and t and self._colour else t for t, s in _pairs(line))
        if not self._encoding.lower().startswith("utf"):
            text = text.translate(_ASCII)
        self._stream.write(text.rstrip(" ").encode(self._encoding, "backslashreplace").decode(self._encoding) + "\n")

    def wrapped(self, text: str, indent: int, style: str = "") -> Iterator[Line]:
        """All of a text. A pipe gets its lines whole, so that they can be searched."""
        for line in text.replace("\r\n", "\n").removesuffix("\n").split("\n"):
            pieces = [line]
            if self._is_tty and self.width - indent < len(line) < 20_000:
                hanging = " " * min(len(line) - len(line.lstrip(" ")), 16)
                pieces = textwrap.wrap(line, self.width - indent, subsequent_indent=hanging, break_on_hyphens=False)
            for piece in pieces:
                yield [" " * indent, (piece, style)]
