"""What a library loads on first use and keeps in memory, such as a tokenizer's table.

Only the first test that needs it has the load on its tape, and in a replay another test may come first. So a recording
marks such steps, and names the earlier tests that had them. A replay borrows them from those tests' tapes.
"""

import sys
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import FrameType
from typing import Any

from dejarun._engine import callers, context
from dejarun._engine.order.order import Order
from dejarun._engine.record.recorder import Recorder
from dejarun._engine.replay.matching import Entry
from dejarun._engine.replay.player import Player
from dejarun._engine.replay.tape_index import TapeIndex
from dejarun._engine.seam import Call, Crossing, Lane
from dejarun._errors import TapeError
from dejarun._pytest_plugin.names import FOLDER
from dejarun._tape.header import read_header
from dejarun._tape.reader import Recording, read
from dejarun._tape.records import FIRST_USES

_EARLIER = ("pytest", "earlier first uses")  # the ids of tests
_CACHE = type(cache(len))
_recorded: list[str] = []  # the tests of this process whose tapes have such steps
_filled: set[str] = set()  # the modules that a replay has filled in this process


def _only_loads(call: Call) -> bool:
    is_load = call.kind == "file" or (call.kind == "http" and call.request["method"] in ("GET", "HEAD"))
    return is_load and not callers.importing()


def _size(value: object) -> int:
    if type(value) is _CACHE:
        return value.cache_info().currsize
    return len(value) if issubclass(type(value), dict | list | set) else int(value is not None)  # type: ignore[arg-type]


def _stores(frame: FrameType | None) -> list[tuple[dict[str, Any], str, int]]:
    """Where the library functions that are under way could keep a result, and how much each place holds now."""
    found = []
    while frame is not None and (owner := callers.owner(frame)) != callers.USER:
        if owner == callers.LIBRARY:
            names, code = frame.f_globals, frame.f_code
            found += [(names, name, _size(names[name])) for name in (code.co_name, *code.co_names) if name in names]
        frame = frame.f_back
    return found


def watch(recorder: Recorder, test: str) -> None:
    """Mark the loads after which a module of the library that made them holds more than it did."""
    loads = {}

    def watch_call(lane: Lane, call: Call, crossing: Crossing) -> None:
        if _only_loads(call) and context.current_task() is None:
            loads[crossing.id] = _stores(sys._getframe(1))

    def mark() -> None:
        for id, stores in list(loads.items()):
            if filled := {names["__name__"] for names, name, size in stores if _size(names.get(name)) > size}:
                recorder.declare(FIRST_USES, str(id), sorted(filled))
        if _recorded:
            recorder.declare(*_EARLIER, list(_recorded))
        if recorder.facts(FIRST_USES):
            _recorded.append(test)

    recorder.after_beginning.append(watch_call)
    recorder.at_finish(mark)


class _Lender:
    """The first uses on the tape of an earlier test."""

    def __init__(self, player: Player, recording: Recording) -> None:
        self._player, self._steps = player, recording.facts.get(FIRST_USES, {})
        self._index = TapeIndex(recording, Order(player.stalls), player.settings, player.comparer)
        self._lent: set[str] = set()

    def lend(self, call: Call, calling: set[str]) -> Entry | None:
        for entry in self._index.matcher.alike(call):
            modules = set(self._steps.get(str(entry.begin.id), ()))
            if modules & calling and not (entry.used and entry.begin.numbered):
                entry.used, entry.is_required = True, False
                entry.packed = [(answer, None) for answer, _ in entry.answers]
                packages = {module.partition(".")[0] for module in modules}
                self._player.ambient.borrow(self._index.values, packages - self._lent)
                self._lent |= packages
                _filled.update(modules)
                return entry
        return None


class Borrower:
    """Lets a test's replay make the first uses that earlier tests made, and leave out those that are made already.

    Attributes:
        is_in_order: It has done neither.
    """

    def __init__(self, player: Player, root: Path) -> None:
        """`root` is the folder that the ids of tests start from."""
        self._root, self.is_in_order = root.resolve(), True
        self._player, self._own = player, player.recording.facts.get(FIRST_USES, {})
        self._earlier = tuple(player.facts(_EARLIER[0]).get(_EARLIER[1], ()))
        if self._earlier:
            player.policy.borrow = self._borrow
        player.at_finish(self._note_filled)

    def excuse(self) -> None:
        """Pass over the first uses that the test has not made, if an earlier replay has."""
        for entry in self._player.index.unused_steps():
            if (modules := self._own.get(str(entry.begin.id))) and _filled.issuperset(modules):
                self._player.matcher.skip(entry)
                self.is_in_order = False

    def _note_filled(self) -> None:
        self.excuse()
        for entry in self._player.index.steps:
            if entry.used:
                _filled.update(self._own.get(str(entry.begin.id), ()))
        # A test that is recorded later in this process finds these loaded, and has to borrow them too.
        test = self._player.recording.header.get("labels", {}).get("test")
        lenders = [*self._earlier, *([test] if test and self._own else [])]
        _recorded.extend(each for each in lenders if each not in _recorded)

    @cached_property
    def _lenders(self) -> list[_Lender]:
        files = {(self._root / test.partition("::")[0]).resolve() for test in self._earlier}
        tapes = _tapes_by_test(*sorted(f.parent / FOLDER / f.stem for f in files if f.is_relative_to(self._root)))
        recordings = (_read(tapes[test]) for test in self._earlier if test in tapes)
        return [_Lender(self._player, recording) for recording in recordings if recording is not None]

    def _borrow(self, call: Call) -> Entry | None:
        if not _only_loads(call) or not (calling := {names["__name__"] for names, _, _ in _stores(sys._getframe(1))}):
            return None
        with context.passthrough():
            if self._player.matcher.alike(call):  # its own tape has the last word
                return None
            entry = next(filter(None, (lender.lend(call, calling) for lender in self._lenders)), None)
        self.is_in_order &= entry is None
        return entry


@cache
def _tapes_by_test(*folders: Path) -> dict[str, str]:
    found = {}
    for path in (str(path) for folder in folders for path in folder.glob("*.tape")):
        with suppress(TapeError):  # its own test will say so
            found[read_header(path).get("labels", {}).get("test", "")] = path
    return found


@cache
def _read(path: str) -> Recording | None:
    try:
        return read(path)
    except TapeError:
        return None
