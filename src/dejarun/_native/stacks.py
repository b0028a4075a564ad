"""Reads the Python stacks of the program from the watcher's process, which needs no GIL and cannot disturb it.

This depends on the layout of CPython's private structures, and was checked against 3.11, 3.12, 3.13 and 3.14:
`Include/cpython/pystate.h`, and `pycore_frame.h`, `pycore_context.h` and `pycore_hamt.h` in `Include/internal`.
Most offsets are found by looking for known values, and `Layout` proves them all on its own stack.
"""

from __future__ import annotations

import _thread
import contextvars
import ctypes
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from dejarun._engine import context
from dejarun._engine.culprits import Frame
from dejarun._native.kernel import Memory

_DEEPEST = 200  # frames, and threads
_MOST_READINGS = 200
_OLD = sys.version_info < (3, 12)
_CODE, _PREVIOUS, _INSTRUCTION = (4, 6, 7) if _OLD else (0, 1, 7)  # words of a frame
_HOLDS_FRAME = sys.version_info >= (3, 13)  # before that, a thread's state leads to its frame through a `_PyCFrame`
_NEXT, _INTERPRETER, _TOP = 1, 2, 9 if _HOLDS_FRAME else 7  # words of a thread's state
_ASCII_HEAD, _COMPACT_HEAD = sys.getsizeof("") - 1, sys.getsizeof("\xe9") - 2


def _own_words(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


class Layout:
    """Where things are in this interpreter, counted in words. Raises `ValueError` if it is not as expected."""

    def __init__(self, memory: Memory) -> None:
        api = ctypes.PyDLL(None)
        api.PyThreadState_Get.restype = api.PyInterpreterState_ThreadHead.restype = ctypes.c_void_p
        state = api.PyThreadState_Get()
        variables = contextvars.Context()
        variables.run(context.PASSTHROUGH.set, True)
        words = variables.run(_own_words, state, 30)
        self.thread_id, self.context = words.index(_thread.get_native_id()), words.index(id(variables))
        first = api.PyInterpreterState_ThreadHead(ctypes.c_void_p(words[_INTERPRETER]))
        interpreter = (ctypes.c_uint64 * 2048).from_address(words[_INTERPRETER])
        self.first_thread = words[_INTERPRETER] + 8 * next(n for n in range(2048) if interpreter[n] == first)
        code = Layout.__init__.__code__
        words = _own_words(id(code), type(code).__basicsize__ // 8)
        self.file, self.lines = words.index(id(code.co_filename)), words.index(id(code.co_linetable))
        self.name = words.index(id(code.co_qualname))
        self.first_line = struct.unpack("24i", ctypes.string_at(id(code), 96)).index(code.co_firstlineno, 16)
        self.bitmap_node = _own_words(_own_words(_own_words(id(variables), 4)[3], 3)[2], 2)[1]

        stacks = Stacks(memory, self)
        thread = stacks.find(_thread.get_native_id())
        if thread is None or not thread.is_passing_through(id(variables)):
            raise ValueError("this interpreter keeps its threads in an unknown way")
        # No Python function may be called for this, since its frame would be gone by the time that it is read.
        top = ctypes.c_uint64.from_address(state + 8 * _TOP).value
        top = top if _HOLDS_FRAME else ctypes.c_uint64.from_address(top + 8 * _OLD).value
        seen, here = thread.frames(top), (code.co_filename, code.co_qualname, sys._getframe().f_lineno)
        if seen[:1] != [here]:
            raise ValueError("this interpreter keeps its frames in an unknown way")


class Stacks:
    def __init__(self, memory: Memory, layout: Layout) -> None:
        self.memory, self.layout = memory, layout
        self._states: dict[int, int] = {}  # by the thread's id

    def words(self, address: int, count: int) -> tuple[int, ...]:
        return struct.unpack(f"{count}Q", self.memory.read(address, 8 * count).ljust(8 * count, b"\0"))

    def string(self, address: int) -> str:
        data = self.memory.read(address, 256)
        length, state = struct.unpack_from("q8xB", data, 16)
        width, is_ascii = state >> 2 & 7, state & 0x40
        start, size = _ASCII_HEAD if is_ascii else _COMPACT_HEAD, min(max(length, 0), 4096) * width
        data = data[start : start + size] if start + size <= len(data) else self.memory.read(address + start, size)
        return data.decode({2: "utf-16-le", 4: "utf-32-le"}.get(width, "latin-1"), "replace")

    def threads(self) -> Iterator[Thread]:
        """The newest first."""
        address = self.words(self.layout.first_thread, 1)[0]
        for _ in range(_DEEPEST * 50):
            if not address:
                return
            words = self.words(address, 30)
            yield Thread(self, words, address)
            address = words[_NEXT]

    def find(self, thread_id: int) -> Thread | None:
        """None for a thread that is not Python's."""
        if address := self._states.get(thread_id):
            words = self.words(address, 30)
            if words[self.layout.thread_id] == thread_id:
                return Thread(self, words, address)
        # In CPython 3.11 a thread that has yet to run has the id of the one that started it, which is older.
        if not (found := [thread for thread in self.threads() if thread.id == thread_id]):
            return None
        self._states[thread_id] = found[-1].address
        return found[-1]

    def readings(self, thread_id: int) -> Iterator[list[Frame]]:
        """Read the frames of a thread that may be running, again and again, until it is seen to be at rest.

        A reading during which the thread moves on often lacks its outer frames.
        """
        alike, previous = 0, None
        for _ in range(_MOST_READINGS):
            with suppress(OSError, ValueError, struct.error):
                if (thread := self.find(thread_id)) is None or alike == 2:
                    return
                yield (frames := thread.frames())
                alike, previous = alike + 1 if frames == previous and len(frames) > 1 else 0, frames


class Thread(NamedTuple):
    """A Python thread. Unless it is waiting for the watcher, it moves on as it is read, which may raise `OSError`."""

    stacks: Stacks
    state: tuple[int, ...]
    address: int  # of its state

    @property
    def id(self) -> int:
        return self.state[self.stacks.layout.thread_id]

    def is_passing_through(self, variables: int | None = None) -> bool:
        """Whether it is in `passthrough`: the value of `context.PASSTHROUGH` in its current context."""
        return self.has_set(context.PASSTHROUGH, variables)

    def has_set(self, variable: contextvars.ContextVar[bool], variables: int | None = None) -> bool:
        words, layout = self.stacks.words, self.stacks.layout
        if not (variables := variables or self.state[layout.context]):
            return False
        nodes = [words(words(variables, 4)[3], 3)[2]]
        for _ in range(_DEEPEST):
            if not nodes:
                break
            head = words(node := nodes.pop(), 3)
            if head[1] != layout.bitmap_node:  # an array of 32 nodes
                nodes += filter(None, words(node + 16, 32))
                continue
            pairs = words(node + 32, min(head[2], 64))
            for key, value in zip(pairs[::2], pairs[1::2], strict=False):
                if key == id(variable):
                    return value == id(True)
                if not key:
                    nodes.append(value)
        return False

    def _codes(self, top: int = 0) -> Iterator[tuple[int, tuple[int, ...], int]]:
        """For each frame, innermost first: its code's address, the head of that, and the instruction's address."""
        words = self.stacks.words
        frame = top or (self.state[_TOP] if _HOLDS_FRAME else words(self.state[_TOP], 2)[_OLD])
        for _ in range(_DEEPEST):
            if not frame:
                return
            fields = words(frame, 8)
            if address := fields[_CODE] & ~3:  # the low bits are tags since 3.14
                head = words(address, _CODE_HEAD // 8)
                if head[1] == id(_CODE_TYPE):
                    yield address, head, fields[_INSTRUCTION]
            frame = fields[_PREVIOUS]

    def files(self) -> Iterator[str]:
        """Of its frames, innermost first."""
        return (self.stacks.string(head[self.stacks.layout.file]) for _, head, _ in self._codes())

    def innermost_file(self) -> str | None:
        return next(self.files(), None)

    def frames(self, top: int = 0) -> list[Frame]:
        """Innermost first, from the frame at the address `top` if that is given."""
        stacks, layout, found = self.stacks, self.stacks.layout, []
        for address, head, instruction in self._codes(top):
            file, line = stacks.string(head[layout.file]), 0
            if not file.startswith("<"):
                size = stacks.words(head[layout.lines], 3)[2]
                table = stacks.memory.read(head[layout.lines] + bytes.__basicsize__ - 1, min(size, 1 << 20))
                first = head[layout.first_line // 2] >> 32 * (layout.first_line % 2) & 0x7FFFFFFF
                offset = instruction - address - _CODE_HEAD
                lines = _own_words.__code__.replace(co_linetable=table, co_firstlineno=first).co_lines()
                line = next((number for _, end, number in lines if offset < end), None) or first
            found.append(Frame(file, stacks.string(head[layout.name]), line))
        return found


_CODE_TYPE = type(_own_words.__code__)
_CODE_HEAD = _CODE_TYPE.__basicsize__  # the instructions follow
