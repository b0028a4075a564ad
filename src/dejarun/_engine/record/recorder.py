"""Makes every call live, and writes down what came back and in what order. It holds nothing back."""

from __future__ import annotations

import _thread
import itertools
import sys
from collections import deque
from collections.abc import Callable
from time import time_ns
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from dejarun._engine import callers, context, source_digests
from dejarun._engine.record import held_values
from dejarun._engine.record.crossing import LiveCrossing, LiveLoop, LiveSetUp
from dejarun._engine.run import Run
from dejarun._engine.seam import Call, Codec, Lane
from dejarun._errors import USE_A_BOUNDARY, DejarunError, say
from dejarun._kinds import KINDS
from dejarun._tape.records import Answer, Begin, End, Fact, LaneStart, Output, Record, Turn, Values
from dejarun._values import Data, values

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from dejarun._engine.paths import Paths
    from dejarun._redaction.redactor import Redactor
    from dejarun._settings import Settings
    from dejarun._tape.late_secrets import Sweeper
    from dejarun._tape.pieces import Gathered
    from dejarun._tape.reader import Recording
    from dejarun._tape.writer import Writer

T = TypeVar("T")
_VALUES_IN_A_BATCH = 4096
_LONGEST_UNFLUSHED = 100_000  # microseconds, for records that are not worth a write of their own
_LINES_FLUSHED = 100  # in that time
_KEY_SIZES = range(8, 513)  # of the random draws that a secret may be made from


class Recorder(Run):
    def __init__(self, writer: Writer | None, paths: Paths, settings: Settings, redactor: Redactor) -> None:
        super().__init__(paths, settings, redactor)
        self.problem: str | None = None
        self.steps = 0
        self.end: tuple[int, str] | None = None  # of the tape, once it is closed
        self.owner: Run = self  # whose lanes and loops the tape describes: a replay's, if this is its journal
        self._writer: Writer | None = writer
        self._watcher = held_values.Watcher(self)
        self._flushed = self.now()
        self._lines = (0, 0)  # a period of time, and how many lines were printed in it
        self._lanes = itertools.count(1)
        self._crossings = itertools.count(1)
        self._facts: dict[str, dict[str, Data]] = {}
        self._values: deque[tuple[int | None, str, list[Data]]] = deque()  # a lane may go on adding to its list
        self._batching = _thread.RLock()
        self._in_a_wait: dict[int, str] = {}
        self.is_sealed = False  # its process may write to the tape, and make no other file
        self._swept = redactor.mark if writer is not None else (0, 0)
        self._sweeper: Sweeper | None = None
        self._may_have_hooks = False

    @staticmethod
    def now() -> int:
        return time_ns() // 1000

    def write(self, record: Record | Gathered, flush: bool = False) -> None:
        """Append a record. Whatever goes wrong costs the tape, and never reaches the program."""
        if (writer := self._writer) is None or context.forked(self):
            return
        token = context.PASSTHROUGH.set(True)
        try:
            if held_values.held:
                self._watcher.look(record)
            now = self.now()
            if flush or now - self._flushed > _LONGEST_UNFLUSHED:
                flush, self._flushed = True, now
                self._write_values(writer)
            writer.append(record, flush)
            if self.redactor.mark != self._swept:
                self._sweep(writer, final=False)
        except Exception as error:
            self.abandon_tape(error)
        finally:
            context.PASSTHROUGH.reset(token)

    def write_piece(self, piece: Answer) -> None:
        """As `write`, for a piece of a body. It is not even encoded until something is to be flushed."""
        writer = self._writer
        if writer is None or piece.time - self._flushed > _LONGEST_UNFLUSHED or not writer.defer(piece):
            self.write(piece)

    def write_gathered(self, gathered: Gathered, is_full: bool) -> None:
        """Keep a place on the tape for items that are being gathered, or write them if there are enough."""
        if (writer := self._writer) is None or context.forked(self):
            gathered.items.clear()
        elif is_full:
            self.write(gathered)
        else:
            try:
                writer.hold(gathered)
            except Exception as error:
                self.abandon_tape(error)

    def _sweep(self, writer: Writer, final: bool) -> None:
        """Take off the tape what has turned out to be a secret since it was written. Call it in `passthrough`."""
        if self._sweeper is None:
            from dejarun._tape.late_secrets import Sweeper

            self._sweeper = self._sweeper or Sweeper(self.redactor, self._swept, self._locate)
        sweeper = self._sweeper
        if (final or sweeper.is_due()) and self._write_values(writer):
            try:
                sweeper.sweep(writer, self.is_sealed, final)
            except Exception as error:
                self.warn(f"{writer.file} may hold a secret that was written before it was known as one: {error}")
                raise
            self._swept = sweeper.mark
            if sweeper.found:
                self._found_late(sweeper.found)

    def _locate(self, secret: bytes) -> tuple[str, Data] | None:
        from dejarun._engine import own_secrets

        return own_secrets.locate(self, secret)

    def _found_late(self, secrets: set[bytes]) -> None:
        """These were on the tape before they were known."""

    def warn(self, message: str) -> None:
        say(message)

    def _write_values(self, writer: Writer) -> bool:
        # Never waits: a finalizer may be here with the writer's lock held, which the other thread needs.
        if not self._batching.acquire(blocking=self.finished):
            return False
        try:
            batches: dict[tuple[int | None, str], list[Data]] = {}
            while self._values:
                lane, key, unwritten = self._values.popleft()
                while taken := unwritten[:]:
                    del unwritten[: len(taken)]
                    batches.setdefault((lane, key), []).extend(taken)
            for (lane, key), batch in batches.items():
                writer.append(Values(lane, key, batch), False)
        finally:
            self._batching.release()
        return True

    def keep_value(self, lane: int | None, key: str, value: Data) -> None:
        if self._writer is None:
            return
        self._values.append((lane, key, [value]))
        if type(value) is bytes and len(value) in _KEY_SIZES:
            self.redactor.traces.drawn += value
        if len(self._values) >= _VALUES_IN_A_BATCH:
            self._write_batch()

    def _write_batch(self) -> None:
        try:
            with context.passthrough():
                if (writer := self._writer) is not None:
                    self._write_values(writer)
        except Exception as error:
            self.abandon_tape(error)

    def abandon_tape(self, error: BaseException) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            plain = isinstance(error, OSError | DejarunError)
            self.problem = str(error) if plain else f"{type(error).__name__}: {error} (at {self.site()})"
            try:
                with context.passthrough():
                    writer.close()
            except Exception:  # the first problem is the one to tell
                pass

    def finish(self, exit_code: int | None = None) -> None:
        if self.finished:
            return
        super().finish()
        self._note_sources()
        for lane, key in list(self._in_a_wait.items()):
            self.declare("waiting", str(lane), key)
        self.write(Fact("outcome", "closed", True), flush=True)
        if exit_code is not None:
            self.write(End(exit_code, self.now()), flush=True)
        if (writer := self._writer) is not None:
            try:
                with context.passthrough():
                    with writer.paused(final=True):  # the end of a stream may show a secret
                        pass
                    if self.redactor.mark != self._swept:
                        self._sweep(writer, final=True)
                    writer.close()
                self.end = writer.end
            except Exception as error:
                self.abandon_tape(error)
            self._writer = None

    def _note_sources(self) -> None:
        for path, content in source_digests.loaded():
            if self.paths.portable(path) not in self.facts("source"):
                self.source(self.paths.portable(path), content)
            if self._may_have_hooks and context.process_lane() is None and not self.is_request:  # a block
                with context.passthrough():
                    from dejarun._engine import unrun_code

                    unrun_code.note_hooks(self, path)

    def number_lane(self, parent: Lane, label: str, ordinal: int) -> int:
        if self.owner is not self:
            return self.owner.number_lane(parent, label, ordinal)
        n = next(self._lanes)
        self.write(LaneStart(n, parent.n, label, ordinal))
        return n

    def new_id(self) -> int:
        """An id for a crossing."""
        return next(self._crossings)

    def keep_child_steps(self, process: int, tape: Recording) -> None:
        from dejarun._engine.record import child_steps

        child_steps.copy(self, process, tape, tape.records)

    def begin_set_up(self, lane: Lane, call: Call) -> LiveCrossing:
        return LiveSetUp(self, lane, self.begin(lane, call._replace(numbered=False)).begun)

    def begin(self, lane: Lane, call: Call) -> LiveCrossing:
        return LiveCrossing(self, lane, self.write_intent(lane, call))

    def write_intent(self, lane: Lane, call: Call) -> Begin:
        """Put a call on the tape, before it is made."""
        numbered = call.numbered and not callers.importing()
        self.steps += numbered
        self._may_have_hooks |= KINDS[call.kind].takes_hooks
        site, now = callers.site(self.paths), self.now()
        begin = Begin(self.new_id(), lane.n, call.kind, call.name, call.request, site, now, numbered, lane.inside)
        self.write(begin, flush=numbered)
        return begin

    def value(self, lane: Lane, source: str, live: Callable[[], T], codec: Codec[T], clock: bool) -> T:
        result = live() if clock else context.call_through(live)
        caller = callers.caller(2)
        try:
            value = result if clock else codec.dump(result)
            self.keep_value(None if caller.importing else lane.n, f"{source} {caller.key}", value)
        except Exception as error:
            self.abandon_tape(error)
        return result

    def number(self, lane: Lane, source: str, native: Callable[[], T], clock: bool) -> T:
        result = native()
        if self._writer is None or context.thread.collecting:
            return result
        caller = callers.caller(2)
        if caller.importing:
            self.keep_value(None, f"{source} {caller.key}", result)
            return result
        if (unwritten := lane.numbers[source].get(caller.key)) is None:
            unwritten = lane.numbers[source][caller.key] = []
        unwritten.append(result)
        if not 1 < (count := len(unwritten)) < _VALUES_IN_A_BATCH:
            self._values.append((lane.n, f"{source} {caller.key}", unwritten))
            if count + len(self._values) >= _VALUES_IN_A_BATCH:
                self._write_batch()
        return result

    def turn(self, lane: Lane, key: str, live: Callable[[], T], forced: Callable[[T], T]) -> T:
        self._in_a_wait[lane.n] = key
        try:
            result = live()
        except BaseException as error:
            self.write(Turn(lane.n, key, {"error": values.dump_error(error)}))
            raise
        finally:
            self._in_a_wait.pop(lane.n, None)
        self.write(Turn(lane.n, key, result))
        return result

    def new_loop_order(self, lane: Lane, loop: AbstractEventLoop) -> LiveLoop:
        return LiveLoop(self, lane, loop)

    def fact(self, table: str, key: str, live: Callable[[], Data]) -> Data:
        known = self.facts(table)
        if key not in known:
            with context.passthrough():
                self.declare(table, key, live())
        return known[key]

    def facts(self, table: str) -> dict[str, Data]:
        return self._facts.setdefault(table, {})

    def declare(self, table: str, key: str, value: Data) -> None:
        known: dict[str, Any] = self.facts(table)
        if key not in known or known[key] != value:
            known[key] = value
            self.write(Fact(table, key, value), flush=table in ("label", "flag", "uncaptured"))

    def source(self, path: str, content: bytes) -> None:
        self.declare("source", path, source_digests.digest(content))

    def output(self, data: bytes) -> None:
        if self.ignores_output:
            return
        with context.passthrough():
            for watcher in self.output_watchers:
                watcher(data)
        # A signal may end the process at any moment, so each line goes to the tape at once, unless they flood.
        period, lines = self._lines
        now, whole = self.now() // _LONGEST_UNFLUSHED, b"\n" in data
        self._lines = now, (lines if now == period else 0) + whole
        self.write(Output(data), flush=whole and self._lines[1] <= _LINES_FLUSHED)

    def uncaptured(self, what: str, cure: str = USE_A_BOUNDARY) -> None:
        lane = context.enclosing_lane()
        tools = [lane.scope] if lane is not None and lane.scope is not None and lane.inside is not None else []
        with context.passthrough():
            from dejarun._engine import culprits

            culprits.report(self, what, cure, culprits.stack(), tools)

    def refuse(self, message: str) -> NoReturn:
        raise DejarunError(f"{message} (in a recording, at {sys._getframe(1).f_code.co_name}: this is a bug)")
