"""Records each request, and decides which tapes are kept. A fault here costs a tape, and never a request."""

from __future__ import annotations

import atexit
import os
import sys
import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from dejarun import _settings
from dejarun._engine import context, startup
from dejarun._engine.paths import Paths
from dejarun._engine.run import Run
from dejarun._engine.seam import Call
from dejarun._errors import DejarunError, say
from dejarun._service import find_target, shared
from dejarun._service.background_work import OpenRuns
from dejarun._service.closed_tapes import ClosedTapes
from dejarun._service.recorders import RequestRecorder, SetUpRecorder
from dejarun._service.request import Handling
from dejarun._service.target import Attached, Target
from dejarun._session import installed_code, lifecycle, signatures
from dejarun._session.uncommitted import Listing
from dejarun._session.uncommitted_text import Uncommitted
from dejarun._tape import store, summaries
from dejarun._tape.header import Header

_MOST_WARNINGS = 100
_UNSTORABLE = "pass plain data, or an object that is a global of the module, or name a function further in"
running: Service | None = None


class Options(NamedTuple):
    """`header` has the fields that are the same on every tape: `command`, `labels`, `hash_seed` and the revision."""

    each: str
    keep: str
    sample: float
    project: str
    store: str
    header: Header
    uncommitted: Listing | None


def start(options: Options) -> None:
    global running
    if running is None:
        running = Service(options)
    elif running.options.each != options.each:
        raise DejarunError(f"this process already records each {running.options.each}, and can have only one target.")


def _is_on_uvloop() -> bool:
    uvloop = sys.modules.get("uvloop")
    return uvloop is not None and isinstance(sys.modules["asyncio"]._get_running_loop(), uvloop.Loop)


class Service:
    def __init__(self, options: Options) -> None:
        self.options = options
        self._target = Target.parse(options.each)
        self._said: set[str] = set()
        self._header: Header = {}
        self._begin_afresh()
        os.register_at_fork(after_in_child=self._begin_afresh)
        atexit.register(self.close)
        with context.passthrough():
            settings = _settings.load(options.project)
            self._installed = installed_code.adopt(self._target.module, options.project)
            self._set_up = SetUpRecorder(Paths(options.project), settings, lifecycle.new_redactor(settings), self.warn)
            if options.uncommitted:
                self._set_up.uncommitted = Uncommitted(options.project, options.uncommitted)
            signatures.signing_key(options.project, settings)
            lifecycle.prepare(self._set_up)
            shared.install()
        startup.of_service = self._set_up
        find_target.watch(self._target, self._attach)

    def _begin_afresh(self) -> None:
        self._counts: Counter[str] = Counter()
        self._open_runs = OpenRuns()
        self._closed = ClosedTapes(self.options.store, self.options.project)
        self._rows = summaries.Appender(self.options.store)

    def _attach(self, module: ModuleType) -> None:
        with context.passthrough():
            Attached(self, self._target, module)
            paths, is_script = self._set_up.paths, module.__name__ == "__main__"
            folders = [paths.portable(os.path.abspath(folder)) for folder in sys.path]
            file = paths.portable(os.path.abspath(module.__file__ or ""))
            self._each: dict[str, Any] = {
                "target": str(self._target),
                "file": file,
                "script": is_script and (module.__package__ or True),
                "path": [folder for folder in dict.fromkeys(folders) if not os.path.isabs(folder)],
                "argv": list(sys.argv),
            }
            for distribution in filter(installed_code.Distribution.is_in_use, self._installed):
                self._each.setdefault("installed", {}).update(dict.fromkeys(distribution.packages, distribution.folder))
                self.options.header.update(distribution.revision(self.options.header))
                for path, content in distribution.data_files():  # reads of installed files are on no tape
                    self._set_up.source(path, content)
            self._header = {}

    def warn(self, message: str) -> None:
        if message not in self._said and len(self._said) < _MOST_WARNINGS:
            self._said.add(message)
            with context.passthrough(), suppress(Exception):
                say(self._set_up.redactor.copy().data(message))

    def note_lifespan(self) -> Run:
        self._set_up.declare("service", "lifespan", True)
        return self._set_up

    def _lost(self, why: object, what: str = "tapes lost") -> None:
        self._counts[what] += 1
        cause = why.strerror if isinstance(why, OSError) and why.strerror else str(why)
        where = f" in {self.options.store}" * isinstance(why, OSError)
        self.warn(f"{what}: {cause.rstrip('.')}{where}. Requests are served as ever. Further cases are only counted.")

    def open(self, describe: Callable[[], Call]) -> Handling | None:
        self._counts["requests"] += 1
        try:
            with context.passthrough():
                call, run_id = describe(), store.new_id()
                if not self._header:
                    fields = self.options.header | {"each": self._each | {"uvloop": _is_on_uvloop()}}
                    self._header = lifecycle.new_header(self._set_up.paths, fields)
                header = self._header | {"id": run_id, "started": lifecycle.now()}
                run = self._create(os.path.join(self.options.store, run_id + store.SUFFIX), header)
            handling = Handling(run, call, self._on_end)
            for what in call.request.get("unstorable", ()):
                run.declare("uncaptured", what, {"site": None, "what": what, "cure": _UNSTORABLE})
                self.warn(f"these tapes will not replay, because of {what}\n  Cure: {_UNSTORABLE}")
            return handling
        except Exception as error:
            self._lost(error)
            return None

    def _create(self, path: str, header: Header) -> RequestRecorder:
        try:
            return RequestRecorder(self._set_up, path, header, self.warn)
        except FileNotFoundError:
            store.make(self.options.store)
            return RequestRecorder(self._set_up, path, header, self.warn)

    def _on_end(self, handling: Handling, error: BaseException | None) -> None:
        try:
            with context.passthrough():
                ending = lifecycle.ending(error)
                run = handling.run
                assert isinstance(run, RequestRecorder)
                run.note_trace()
                self._open_runs.then(run, partial(self._finish, run, handling, *ending))
        except Exception as problem:
            self._lost(problem)

    def _finish(self, run: RequestRecorder, handling: Handling, code: int, exception: dict[str, str] | None) -> None:
        try:
            lifecycle.declare_exception(run, exception)
            if handling.status is not None:
                run.declare("outcome", "status", handling.status)
            failed = bool(code or exception or (handling.status or 0) >= 500 or run.facts("flag") or run.is_capped)
            is_sampled = zlib.crc32(run.id.encode()) < self.options.sample * 2**32
            late = self._set_up.late
            if is_kept := (failed or is_sampled or self.options.keep == "all"):
                run.catch_up()
            else:
                run.discard()
            run.finish(code)
            for note in list(run.redactor.traces.notes):
                self.warn(note)
            if is_kept:
                path = os.path.join(self.options.store, run.id + store.SUFFIX)
                signatures.sign(path, self.options.project, run.settings, partial(self._lost, what="tapes not signed"))
                self._closed.add(run.id, is_behind=late != self._set_up.late)
            self._closed.keep_up(self._set_up)
            self._counts["failed"] += failed
            self._counts["tapes kept"] += is_kept and run.problem is None
            if run.problem is not None:
                self._lost(run.problem, "tapes cut short")
            row = run.summary(handling, self.options.header["labels"], code, failed, is_kept)
        except Exception as error:
            run.abandon_tape(error)
            run.finished = True
            return self._lost(error)
        run.release()
        try:
            self._rows.append(row)
        except (OSError, ValueError) as error:
            self._lost(error, "summaries lost")

    def close(self) -> None:
        with context.passthrough(), suppress(Exception):
            self._open_runs.finish()
            self._closed.wait()
            if self._counts:
                counts = ", ".join(f"{what}: {n}" for what, n in self._counts.items() if n)
                say(f"process {os.getpid()} is ending. {counts}")
                self._counts.clear()
