"""The line on standard error that tells how far a long command has come."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from dejarun._errors import say

_IN_A_TERMINAL, _IN_A_LOG = 0.1, 15  # seconds between two lines


@contextmanager
def progress() -> Iterator[Callable[[str | Callable[[], str]], None]]:
    """Gives a function to call with the latest text, or with a function that makes it if that is costly.

    A terminal has one line, which is rewritten and at the end erased. A log gets a new line now and then.
    """
    is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    due = monotonic() + (0 if is_terminal else _IN_A_LOG)

    def rewrite(text: str) -> None:
        print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)

    def show(text: str | Callable[[], str]) -> None:
        nonlocal due
        if monotonic() >= due:
            due = monotonic() + (_IN_A_TERMINAL if is_terminal else _IN_A_LOG)
            (rewrite if is_terminal else say)(text() if callable(text) else text)

    try:
        yield show
    finally:
        if is_terminal:
            rewrite("")
