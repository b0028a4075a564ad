"""Standard input, a line to a step. A replay never reads its own."""

from __future__ import annotations

import builtins
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

from dejarun._engine import context
from dejarun._patching.patch import read_into
from dejarun.ext import PLAIN, Call, Lane, NotOnTape, here, patch_method

_LINES_AS_STEPS = 1000  # past these it is data, not a conversation, and goes in blocks
_prompt = ContextVar("prompt", default="")  # of the `input` call that is reading


def _read(lane: Lane, name: str, live: Callable[[], Any], prompt: str = "") -> Any:
    prompt = prompt or _prompt.get()

    def answer() -> Any:
        typed = live()
        if prompt and isinstance(typed, str | bytes):
            lane.run.redactor.learn_answer(prompt, typed)
        return typed

    if lane.run.imported:
        with context.passthrough():
            return live()
    return lane.cross(Call("input", name, {"from": name, "extra": {"prompt": prompt}}), answer, PLAIN)


def _is_terminal(lane: Lane, descriptor: int) -> bool:
    return bool(lane.run.fact("machine", f"descriptor {descriptor} is a terminal", lambda: os.isatty(descriptor)))


def install(module: ModuleType) -> None:
    if module.__name__ == "getpass":
        patch_method(module, "getpass")(_getpass)
    elif module.__name__ == "select":
        patch_method(module, "select")(_select)
    elif sys.__stdin__ is not None and not sys.__stdin__.closed:
        tap(sys.__stdin__)
        patch_method(builtins, "input")(_input)
        patch_method(os, "read")(_read_descriptor)


def tap(stream: Any) -> None:
    """Tape a file object that reads standard input."""
    binary = getattr(stream, "buffer", stream)
    raw = getattr(binary, "raw", binary)
    read, read_all, is_terminal = raw.read, raw.readall, raw.isatty
    real_seek, can_seek = raw.seek, raw.seekable
    ahead = bytearray()
    lines = 0

    def next_line(most: int) -> bytes | None:
        nonlocal lines
        if not ahead:
            if (block := read(most)) is None:
                return None
            ahead.extend(block)
        lines += most > 1  # a debugger reads its commands a byte at a time
        size = min(most, (ahead.find(b"\n") + 1 if lines <= _LINES_AS_STEPS else 0) or len(ahead))
        line = bytes(ahead[:size])
        del ahead[:size]
        return line

    def rest() -> bytes:
        everything = bytes(ahead) + (read_all() or b"")
        ahead.clear()
        return everything

    def read_some(size: int | None = -1) -> bytes | None:
        live: Callable[[], bytes | None] = rest if size is None or size < 0 else lambda: next_line(size)
        return live() if (lane := here()) is None else _read(lane, "stdin", live)

    def move(offset: int, whence: int) -> int:
        position: int = real_seek(offset - len(ahead) if whence == os.SEEK_CUR else offset, whence)
        ahead.clear()
        return position

    def seek(offset: int, whence: int = os.SEEK_SET, /) -> int:
        if (lane := here()) is not None:
            with suppress(NotOnTape):
                call = Call("machine", "seek", {"op": "seek", "about": [offset, whence]}, numbered=False, optional=True)
                return lane.cross(call, lambda: move(offset, whence), PLAIN)  # type: ignore[no-any-return]
        return move(offset, whence)

    def seekable() -> bool:
        can, lane = can_seek(), here()
        return bool(can if lane is None else lane.run.fact("machine", "descriptor 0 can seek", lambda: can))

    raw.read, raw.readinto, raw.readall = read_some, partial(read_into, read_some), read_some
    raw.seek, raw.tell, raw.seekable = seek, lambda: seek(0, os.SEEK_CUR), seekable
    raw.isatty = lambda: is_terminal() if (lane := here()) is None else _is_terminal(lane, 0)


def _read_descriptor(lane: Lane, real: Any, descriptor: int, size: int, /) -> Any:
    return real(descriptor, size) if descriptor != 0 else _read(lane, "stdin", lambda: real(0, size))


def _input(lane: Lane, real: Any, prompt: object = "", /) -> Any:
    """Tape `input`, which on a terminal bypasses the streams, for line editing."""
    if (stdin := sys.stdin) is not sys.__stdin__ or stdin is None:
        return real(prompt)
    if sys.stdout is sys.__stdout__ and _is_terminal(lane, 0) and _is_terminal(lane, 1):
        return _from_terminal(lane, str(prompt), real)
    print(prompt, end="", flush=True)
    asking = _prompt.set(str(prompt))
    try:
        line = stdin.readline()
    finally:
        _prompt.reset(asking)
    if not line:
        raise EOFError("EOF when reading a line")
    return line.removesuffix("\n")


def _from_terminal(lane: Lane, prompt: str, ask: Callable[[str], str]) -> str:
    asked: list[str] = []
    answer: str = _read(lane, "terminal", lambda: asked.append(prompt) or ask(prompt), prompt)  # type: ignore[func-returns-value]
    if not asked:  # show what the terminal showed
        sys.stdout.flush()
        with context.passthrough():
            os.write(1, f"{prompt}{answer}\n".encode(errors="replace"))
    return answer


def _getpass(lane: Lane, real: Any, prompt: str = "Password: ", *args: Any, **kwargs: Any) -> Any:
    def ask() -> dict[str, str]:
        secret = real(prompt, *args, **kwargs)
        lane.run.redactor.learn("password", secret)
        return {"password": secret}

    return _read(lane, "password", ask, prompt)["password"]


def _select(lane: Lane, real: Any, readers: Any, writers: Any, errors: Any, timeout: float | None = None, /) -> Any:
    """Tape a wait for standard input alone, which is the usual way to ask with a time-out."""
    if writers or errors or list(readers := list(readers)) not in ([0], [sys.__stdin__]):
        return real(readers, writers, errors, timeout)
    ready = lane.run.turn(lane, "stdin ready", lambda: bool(real(readers, [], [], timeout)[0]), lambda was: was)
    return readers if ready else [], [], []
