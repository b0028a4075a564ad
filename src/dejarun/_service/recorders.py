"""The two recorders of a service: one for the set-up of the process, in memory, and one for each request."""

import _thread
import itertools
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress

from dejarun._analysis import Tape
from dejarun._analysis.agent_streams import reports_its_calls
from dejarun._analysis.summary import usage_of
from dejarun._engine import context, source_digests
from dejarun._engine.paths import Paths
from dejarun._engine.record.crossing import LiveCrossing
from dejarun._engine.record.recorder import Recorder
from dejarun._engine.run import Run
from dejarun._errors import USE_A_BOUNDARY, DejarunError
from dejarun._kinds.http.kind import is_model
from dejarun._redaction.redactor import Redactor
from dejarun._service.request import Handling, trace_id
from dejarun._session import process_info, uncommitted
from dejarun._session.uncommitted_text import Uncommitted
from dejarun._settings import Settings
from dejarun._tape import generated, late_secrets
from dejarun._tape.header import Header
from dejarun._tape.pieces import Gathered
from dejarun._tape.reader import Recording
from dejarun._tape.records import CHILD_LANE, TOOLS, Answer, Begin, End, Fact, LaneStart, Record
from dejarun._tape.writer import Writer
from dejarun.ext import Call, Data, Lane

_INHERITED = ("file", "file.state", "file.installed")  # what set-up made of a path holds for each request
_MOST_RECORDS = 200_000
_THE_REQUEST = 1  # the id of its crossing


class _Log:
    """In place of a writer."""

    def __init__(self) -> None:
        self.records: list[Record] = []

    def append(self, record: Record, flush: bool = True) -> None:
        if len(self.records) >= _MOST_RECORDS:
            raise DejarunError(f"start-up has not ended after {_MOST_RECORDS} events. Serve from a function.")
        self.records.append(record)

    def defer(self, piece: Answer) -> bool:
        return False

    def hold(self, gathered: Gathered) -> None:
        for answer in gathered.take():
            self.append(answer)

    def paused(self, final: bool) -> nullcontext[None]:
        return nullcontext()

    def close(self) -> None:
        pass


class SetUpRecorder(Recorder):
    """Records set-up in memory. It carries on in a forked worker, which has inherited all that was set up."""

    def __init__(self, paths: Paths, settings: Settings, redactor: Redactor, warn: Callable[[str], None]) -> None:
        self._log, self._warn = _Log(), warn
        super().__init__(self._log, paths, settings, redactor)  # type: ignore[arg-type]
        self._crossings = itertools.count(-1, -1)
        self._environment = dict(os.environ)
        self._compressed: tuple[int, list[bytes]] = (0, [])
        self._content = b""  # of those frames
        self._is_stale = False
        self.late: tuple[bytes, ...] = ()  # its secrets that only a request showed to be such
        self._first_late = 0  # the redactor's serial before those
        self._drawn: set[bytes] = set()  # those among them that its draws may have made
        self._modules = {"source": 0, "package": 0}
        self.uncommitted: Uncommitted | None = None
        self._sources_seen = 0  # how many there were when the uncommitted ones were last added
        self._lock = _thread.RLock()
        context.enter(context.enter(None))  # its handler for forks must come before ours
        os.register_at_fork(after_in_child=self._carry_on)

    def _carry_on(self) -> None:
        self.generation = context.generation
        self._lock, self._batching, self.lock = _thread.RLock(), _thread.RLock(), _thread.RLock()
        self.episodes.clear()

    def uncaptured(self, what: str, cure: str = USE_A_BOUNDARY) -> None:
        super().uncaptured(what, cure)
        self._warn(f"start-up is not all captured, so no tape will replay. {self.site()}: {what}\n  Cure: {cure}")

    def share(self, table: str, key: str, value: Data) -> None:
        """Add to set-up what a request read of the process: a library may remember it for all later ones."""
        is_everyones = table == "machine" or (table == "env" and self._environment.get(key) == value)
        if is_everyones and key not in self.facts(table) and len(self.facts(table)) < 1000:
            self.declare(table, key, value)

    def snapshot(self) -> tuple[int, list[bytes], Redactor]:
        """How many records are ready for a new tape, those records compressed, and a redactor that has read them."""
        with self._lock:
            if self._modules["source"] == 0:  # the script, and what was imported before us
                self._modules["source"] = len(sys.modules)
                for path, content in source_digests.loaded():
                    self.source(self.paths.portable(path), content)
            self._add_uncommitted()
            if not self.episodes:
                self._write_values(self._log)  # type: ignore[arg-type]
                count = len(self._log.records)
                if (count != self._compressed[0] or self._is_stale) and not self.episodes:
                    self.redactor.traces.sent |= self._drawn
                    frames, self._content = late_secrets.compress(
                        self._log.records[:count], self.redactor, self._swept, self._locate
                    )
                    self._compressed, self._is_stale = (count, frames), False
            return (*self._compressed, self.redactor.copy())

    def _add_uncommitted(self) -> None:
        if self.uncommitted is not None and self._sources_seen != len(self.facts("source")):
            self._sources_seen = len(self.facts("source"))
            uncommitted.remember(self.paths.project, self.uncommitted.put_on(self))

    def _sweep(self, writer: Writer, final: bool) -> None:
        """Do nothing: `snapshot` sweeps."""

    def sweeper(self) -> late_secrets.Sweeper:
        """One for a closed tape, which takes off it what is now known of the set-up."""
        redactor = self.redactor.copy()
        redactor.traces.sent, redactor.traces.joined = set(self._drawn), self.redactor.traces.joined[:]
        sweeper = late_secrets.Sweeper(redactor, (self._first_late, 0), self._locate)
        sweeper.is_for_set_up = True
        return sweeper

    def learn_late(self, secrets: set[bytes], of_draws: set[bytes]) -> None:
        """Learn secrets that a request has revealed. Any that the set-up holds is kept off all later tapes."""
        traces = self.redactor.traces
        self._first_late = self._first_late if self.late else self.redactor.mark[0]
        self._drawn |= of_draws
        drawn = {each for each in secrets if generated.may_be_drawn(each, traces.drawn, traces.chosen)}
        drawn |= of_draws | set(filter(traces.may_hold, secrets))
        newest = late_secrets.texts(self._log.records[self._compressed[0] :])
        for secret in drawn | late_secrets.held([self._content, *newest], secrets):
            self.redactor._secrets.learn(secret, lasting=True)
            if secret not in self.late:
                self.late, self._is_stale = (*self.late, secret), True

    def since(self, count: int) -> list[Record]:
        with self._lock:
            if self._modules["package"] != len(sys.modules):
                for name, version in process_info.imported_packages().items():
                    self.declare("package", name, version)
                self._modules["package"] = len(sys.modules)
            self._add_uncommitted()
            self._write_values(self._log)  # type: ignore[arg-type]
            return self._log.records[count:]


class RequestRecorder(Recorder):
    """Records one request. `digest` has the records from which its summary is made."""

    def __init__(self, set_up: SetUpRecorder, path: str, header: Header, warn: Callable[[str], None]) -> None:
        self._copied, frames, redactor = set_up.snapshot()
        writer = Writer.create(path, header, redactor, start=frames)
        super().__init__(writer, set_up.paths, set_up.settings, redactor)
        self.id, self.started, self.is_request = header["id"], set_up.started, True
        self.began, self._began = header["started"], self.now()
        self.digest: list[Record] = []
        self.is_capped = False
        self._set_up, self._warn, self._path = set_up, warn, path
        self._facts = {table: dict(set_up.facts(table)) for table in _INHERITED}
        self._digested_ids: set[int] = set()
        self._last_step: Begin | None = None
        self._cap = writer.size + int(set_up.settings.max_run_mb * (1 << 20))

    def summary(self, handling: Handling, labels: dict[str, str], code: int, failed: bool, kept: bool) -> Data:
        """Make the row that a request leaves, whether or not its tape is kept."""
        exception, tape = self.facts("outcome").get("exception"), self._digested(code)
        said = {
            "name": handling.name,
            "labels": {key: self.redactor.named(key, value) for key, value in (labels | self.facts("label")).items()},
            "exception": exception and exception["type"],
            "flags": list(self.facts("flag")),
            "problem": self.problem,
        }
        return {
            "id": self.id,
            "started": self.began,
            "seconds": (self.now() - self._began) / 1e6,
            "failed": failed,
            "kept": kept,
            "exit_code": code,
            "status": handling.status,
            "steps": self.steps + sum(step.id is None for step in tape.steps),  # those are on no record
            **self.redactor.data(said),
            **usage_of(tape),
        }

    def _digested(self, code: int) -> Tape:
        """The run's model and tool steps, with all that decides which further steps are derived from them."""
        offered = [Fact(TOOLS, *pair) for pair in (self._set_up.facts(TOOLS) | self.facts(TOOLS)).items()]
        last = [self._last_step] if self._last_step and self._last_step.id not in self._digested_ids else []
        return Tape(Recording("", {"format": 1}, [*offered, *self.digest, *last, End(code, 0)]))

    def warn(self, message: str) -> None:
        self._warn(message)

    def _found_late(self, secrets: set[bytes]) -> None:
        assert self._sweeper is not None
        self._set_up.learn_late(secrets, self._sweeper.of_set_up)

    def set_up(self) -> Run:
        return self._set_up

    def begin(self, lane: Lane, call: Call) -> LiveCrossing:
        self.note_trace()
        return super().begin(lane, call)

    def note_trace(self) -> None:
        if "opentelemetry.trace" in sys.modules and "trace_id" not in self.facts("label"):
            with context.passthrough():
                found = trace_id()
            if found:
                self.declare("label", "trace_id", found)

    def write(self, record: Record | Gathered, flush: bool = False) -> None:
        is_a_receipt = type(record) is Answer and record.id == _THE_REQUEST and record.value is None
        super().write(record, flush and not is_a_receipt)
        if (writer := self._writer) is None:
            return
        if type(record) is Answer:
            if record.id in self._digested_ids:
                self.digest.append(record)
        elif type(record) is Begin:
            self._last_step = record if record.numbered else self._last_step
            if record.kind == "tool" or is_model(record.kind, record.request) or reports_its_calls(record):
                self._digested_ids.add(record.id)
                self.digest.append(record)
        elif type(record) is LaneStart and record.label == CHILD_LANE:
            self.digest.append(record)
        if writer.size > self._cap and not self.is_capped:
            self.is_capped = True
            self.digest.clear()
            super().write(Fact("outcome", "capped", self.settings.max_run_mb), flush=True)
            self.abandon_tape(DejarunError(f"a run outgrew max_run_mb = {self.settings.max_run_mb:g}"))

    def write_piece(self, piece: Answer) -> None:
        self.write(piece)  # the digest and the cap must see each

    def declare(self, table: str, key: str, value: Data) -> None:
        super().declare(table, key, value)
        self._set_up.share(table, key, value)

    def uncaptured(self, what: str, cure: str = USE_A_BOUNDARY) -> None:
        before = set(self.facts("uncaptured"))
        super().uncaptured(what, cure)
        for key in self.facts("uncaptured").keys() - before:
            each = self.facts("uncaptured")[key]
            site = f"{each['site']}: " if each["site"] else ""
            self._warn(f"not captured, so a replay may stop there. {site}{what}\n  Cure: {each['cure']}")

    def catch_up(self) -> None:
        """Add what has been set up since this run began. Its own reading of a fact is the one that holds."""
        for secret in self._set_up.late:
            self.redactor._secrets.learn(secret, lasting=True)
        for record in self._set_up.since(self._copied):
            if not (type(record) is Fact and record.key in self.facts(record.table)):
                Recorder.write(self, record)
        if self._set_up.problem is not None:
            self.abandon_tape(DejarunError(f"start-up could not be recorded: {self._set_up.problem}"))

    def discard(self) -> None:
        if (writer := self._writer) is not None:
            self._writer = None
            with suppress(OSError):
                writer.abandon()
        with suppress(OSError):
            os.unlink(self._path)

    def release(self) -> None:
        """Free what the run holds. It is part of many cycles, and this leaves the collector little to do."""
        self._state, self._facts, self.digest, self.unfinished = {}, {}, [], []
        self._last_step = None

    def _note_sources(self) -> None:
        """Do nothing: the sources are in the set-up."""
