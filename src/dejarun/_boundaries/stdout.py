"""What the program prints, and the order in which its threads do. The stream itself stays the real one."""

from __future__ import annotations

import _thread
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from dejarun._boundaries.locks import OrderedLock
from dejarun._engine.context import here
from dejarun._engine.run import Run


class _Printing:
    def __init__(self, run: Run) -> None:
        self.lock = OrderedLock(_thread.RLock())
        if (terminal := _is_terminal()) != run.fact("machine", "stdout is a terminal", _is_terminal):
            run.edited(f"stdout is {'a' if terminal else 'no'} terminal now")


def _is_terminal() -> bool:
    return sys.__stdout__ is not None and not sys.__stdout__.closed and sys.__stdout__.isatty()


def install(module: ModuleType) -> None:
    stream: Any = sys.__stdout__
    if stream is None or stream.closed:
        return
    write_text, write_bytes = stream.write, stream.buffer.write
    # Text reaches the buffer at once, where it is noted. The buffer then holds it back as the text layer would have.
    if not stream.write_through:
        stream.reconfigure(write_through=True)

    def write_noted(data: Any) -> int:
        written: int = write_bytes(data)
        if (lane := here()) is not None:
            lane.run.output(bytes(data))
        return written

    stream.write, stream.buffer.write = _in_order(write_text), _in_order(write_noted)


def _in_order(write: Callable[[Any], int]) -> Callable[[Any], int]:
    def ordered_write(data: Any, /) -> int:
        if (lane := here()) is None:
            return write(data)
        with lane.run.state(_Printing).lock:
            return write(data)

    return ordered_write
