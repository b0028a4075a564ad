"""What the program prints, and the order in which its threads do. The stream itself stays the real one."""

import _thread
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from dejarun._boundaries.concurrency.locks import OrderedLock
from dejarun._engine.context import here
from dejarun._engine.run import Run
from dejarun._patching.patch import replace


class _Printing:
    def __init__(self, run: Run) -> None:
        self.lock = OrderedLock(_thread.RLock())
        if (terminal := _is_terminal()) != run.fact("machine", "stdout is a terminal", _is_terminal):
            run.edited(f"stdout is {'a' if terminal else 'no'} terminal now")


def _is_terminal() -> bool:
    return sys.__stdout__ is not None and not sys.__stdout__.closed and sys.__stdout__.isatty()


def install(module: ModuleType) -> None:
    if sys.__stdout__ is not None and not sys.__stdout__.closed:
        tap(sys.__stdout__)
    real = os.write
    to_stdout = _in_order(_noted(lambda data: real(1, data)))
    replace(os, "write", lambda descriptor, data, /: to_stdout(data) if descriptor == 1 else real(descriptor, data))


def tap(stream: Any) -> None:
    """Watch a file object that writes to standard output."""
    binary = getattr(stream, "buffer", stream)
    binary.write = _in_order(_noted(binary.write))
    if binary is not stream:
        # Text reaches the buffer at once, where it is noted. The buffer holds it back as the text layer would have.
        stream.reconfigure(write_through=True)
        stream.write = _in_order(stream.write)


def _noted(write: Callable[[Any], int]) -> Callable[[Any], int]:
    def noted_write(data: Any, /) -> int:
        written = write(data)
        if (lane := here()) is not None:
            lane.run.output(bytes(data)[:written])
        return written

    return noted_write


def _in_order(write: Callable[[Any], int]) -> Callable[[Any], int]:
    def ordered_write(data: Any, /) -> int:
        if (lane := here()) is None:
            return write(data)
        with lane.run.state(_Printing).lock:
            return write(data)

    return ordered_write
