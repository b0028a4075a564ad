"""The hook's work in the program's own process: start the run, and finish it however the program ends."""

from __future__ import annotations

import _thread
import fcntl
import gc
import json
import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from dejarun._boundaries import native
from dejarun._boundaries.files import older
from dejarun._boundaries.native import unfenced
from dejarun._engine import context
from dejarun._engine.paths import Paths
from dejarun._engine.run import Run
from dejarun._errors import DejarunError, Divergence, say
from dejarun._patching.import_hook import when_imported
from dejarun._seal import audit
from dejarun._session import lifecycle, process_info
from dejarun._tape.header import Header, is_request
from dejarun._tape.revision import UNCOMMITTED

if TYPE_CHECKING:
    from dejarun._debugger.stops import Stops
    from dejarun._engine.record.recorder import Recorder
    from dejarun._launch.child.own_imports import Witness
    from dejarun._launch.child.preloaded import Preloaded
    from dejarun._launch.protocol import Diverged, Plan, Recorded, RecordedCode, Replayed, Started
    from dejarun._tape.reader import Recording

_getpid, _write = os.getpid, os.write  # the boundaries are about to replace them
_PR_SET_PDEATHSIG = 1
_LOW_DESCRIPTORS = 7  # 3 to 9, which a shell can name
_HIGH_DESCRIPTOR = 200  # out of the way of the numbers that the program expects to get
of_a_request: _Replay | None = None  # if the tape is one request's


def start(plan: Plan) -> _Process:
    """The hook has switched the cycle collector off. It is on again when this returns."""
    script = sys.argv[0]
    if script not in ("", "-", "-c", "-m") and not os.path.exists(script):
        raise DejarunError(f"cannot start {script}: no such file")
    if "unattended" in plan:
        _end_with_parent()
    if "fork_server" in plan:
        from dejarun._launch.child import fork_server

        gc.enable()
        plan, preloaded = fork_server.serve(plan)
        _end_with_parent()
        return _Replay(plan, preloaded)
    process = _Recording(plan) if plan["mode"] == "record" else _Replay(plan)
    gc.freeze()
    gc.unfreeze()  # it is all in the oldest generation now, and was never walked
    gc.enable()
    return process


def _end_with_parent() -> None:
    """An unattended replay may be making live calls, and must not outlive a launcher that was killed."""
    if sys.platform != "linux":
        _thread.start_new_thread(_outlast_no_parent, (os.getppid, os.getppid(), time.sleep, os._exit))
        return
    with suppress(ImportError, OSError, AttributeError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_long(9))


def _outlast_no_parent(
    parent_now: Callable[[], int], parent: int, sleep: Callable[[float], None], end: Callable[[int], None]
) -> None:
    """Where the kernel cannot be asked to do it. The functions are given, since the boundaries will replace them."""
    while parent_now() == parent:
        sleep(0.1)
    end(137)


def _interpreter(plan: Plan) -> dict[str, object]:
    """The fields of `vouching.Interpreter`."""
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return {
        "executable": sys.executable,
        "base": getattr(sys, "_base_executable", sys.executable),
        "packages": [folder for folder in sys.path if folder.endswith("-packages")],
        "python_path": [os.path.abspath(each) for each in given if each and each not in plan["launcher_path"]],
    }


def _header(plan: Plan) -> Header:
    """The launcher's fields of a new tape's header. `apart` says that dejarun was not installed beside the program."""
    apart = os.path.realpath(plan["launcher_prefix"]) != os.path.realpath(sys.prefix)
    return plan["header"] | {"apart": True} if apart else plan["header"]


def _fit_to_the_copy(code: RecordedCode, recording: Recording, paths: Paths) -> None:
    """Have a replay take a copy of the recorded code for the very same."""
    recording.facts.get("source", {}).update(code["digests"])
    for name in code["distributions"]:
        recording.facts.get("package", {}).pop(name, None)
    if code["recorded_top"] != paths.recorded_project:  # it may have run code from beside the project
        paths.treat_as(code["copy"], code["recorded_top"])


class _Process(ABC):
    """A run that takes up the whole process."""

    def __init__(self, plan: Plan) -> None:
        self._pid = _getpid()
        self._inherited = older.inherited()
        self._exception: BaseException | None = None
        self._finishing = _thread.allocate_lock()
        self._pipe = os.open(plan["pipe"], os.O_WRONLY)
        with suppress(OSError):
            low, self._pipe = self._pipe, fcntl.fcntl(self._pipe, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)
            os.close(low)
        self._pipe_path: str = plan["pipe"]
        self._started: Started = {"pid": self._pid, "interpreter": _interpreter(plan)}
        self._pipe_stat = os.fstat(self._pipe)
        self._uncommitted = None
        if listed := plan.get("uncommitted"):
            from dejarun._session.uncommitted_text import Uncommitted

            self._uncommitted = Uncommitted(plan["project"], listed)

    def _add_uncommitted(self, recorder: Recorder | None) -> list[str]:
        """Put the uncommitted code on a tape that is about to close. Returns its marks."""
        if self._uncommitted is not None and recorder is not None:
            try:
                with context.passthrough():
                    return self._uncommitted.put_on(recorder)
            except Exception as error:
                recorder.abandon_tape(error)
        return []

    def _enter(self, run: Run) -> None:
        self._run = run
        audit.watch("sys.excepthook", self._on_uncaught)
        self._wrap_exits()
        self._tell("started", **self._started)
        if of_a_request is None:
            context.enter_process(run.root)

    def _tell(self, event: str, **fields: object) -> None:
        with context.passthrough(), suppress(OSError):
            data = json.dumps({"event": event, **fields}).encode() + b"\n"
            if not self._holds_pipe():
                self._pipe = os.open(self._pipe_path, os.O_WRONLY | os.O_NONBLOCK)
                os.set_blocking(self._pipe, True)
            while data:
                data = data[_write(self._pipe, data) :]

    def _holds_pipe(self) -> bool:
        """A program may close descriptors that it did not open."""
        try:
            return os.path.samestat(os.fstat(self._pipe), self._pipe_stat)
        except OSError:
            return False

    def _on_uncaught(self, _hook: object, _type: object, exception: BaseException, _traceback: object) -> None:
        self._exception = exception

    def _wrap_exits(self) -> None:
        real_exit = os._exit

        def _exit(status: int) -> None:
            try:
                self.finish(flush=False)
            finally:
                real_exit(status)

        def wrap_exec(real: Callable[..., None]) -> Callable[..., None]:
            def replace_process(path: Any, *args: Any, **kwargs: Any) -> None:
                with context.passthrough():  # `execvp` tries each folder of PATH in turn
                    starts = isinstance(path, int) or (os.path.isfile(path) and os.access(path, os.X_OK))
                if not starts:
                    with context.passthrough():
                        os.stat(path)
                    raise PermissionError(13, os.strerror(13), path)
                if _getpid() == self._pid and not self._run.finished:
                    self._run.uncaptured(f"the process replaces itself with {path}", "start it with `subprocess`")
                    self.finish(flush=False)
                native.unwatched(lambda: real(path, *args, **kwargs))

            return replace_process

        os._exit = _exit  # type: ignore[assignment]
        os.execv, os.execve = wrap_exec(os.execv), wrap_exec(os.execve)  # type: ignore[assignment]

    def finish(self, flush: bool = True) -> None:
        """End the run and tell the launcher. Only the first call counts, and none in a forked child."""
        if _getpid() != self._pid or not self._finishing.acquire(blocking=False):
            return
        if flush:
            with suppress(Exception, Divergence):
                sys.stdout.flush()
        main = sys.modules.get("__main__")
        if sys.argv[:1] == ["-m"] and getattr(main, "__spec__", None) is None and self._exception is None:
            self._tell("trouble", message="the program did not start: Python found no such module")
        self._close(lifecycle.describe(self._exception))

    @abstractmethod
    def _close(self, exception: dict[str, str] | None) -> None:
        """Finish the run, and tell the launcher how it went."""


class _Recording(_Process):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        if plan["earlier"]:
            os.rename(plan["tape"], plan["earlier"])
            say(f"replacing the tape {plan['name']}")
        header = _header(plan) | {"hash_seed": plan["hash_seed"]}
        self._recorder = lifecycle.start_recording(plan["tape"], plan["project"], header)
        self._recorder.redactor.traces.tell = lambda told: self._tell("secrets", **told)
        watch = native.Watch(self._recorder, plan["scratch"])
        older.guard_process(self._recorder, self._inherited)
        lifecycle.prepare(self._recorder)
        watch.begin()
        self._enter(self._recorder)

    def _close(self, exception: dict[str, str] | None) -> None:
        marks = self._add_uncommitted(self._recorder)
        lifecycle.finish_recording(self._recorder, exception)
        uncaptured = list(self._recorder.facts("uncaptured").values())
        steps, problem, end = self._recorder.steps, self._recorder.problem, self._recorder.end
        closed: Recorded = {"steps": steps, "problem": problem, "end": end, "uncaptured": uncaptured, "marks": marks}
        self._tell("recorded", **closed)


class _Replay(_Process):
    def __init__(self, plan: Plan, preloaded: Preloaded | None = None) -> None:
        super().__init__(plan)
        self._preloaded = preloaded
        self._witness: Witness | None = None
        # Their numbers are kept for the descriptors that the recording inherited.
        held = [os.open(os.devnull, os.O_RDONLY) for _ in range(_LOW_DESCRIPTORS)]
        shadow = os.path.join(plan["scratch"], "shadow")
        os.mkdir(shadow)
        adjust = None
        if code := plan.get("recorded_code"):
            from dejarun._launch.at_recorded import redirecting

            redirecting.imports(code)
            adjust = partial(_fit_to_the_copy, code)
        player, recording = lifecycle.start_replay(plan["tape"], plan["project"], shadow, plan["wanted"], adjust)
        self._player, provenance = player, player.findings.provenance
        provenance.is_as_recorded = code is not None
        exit_code = recording.end.exit_code if recording.end and not player.imported else None
        process_info.restore_timezone(recording.header)
        if is_request(recording.header):
            global of_a_request
            of_a_request, self._is_trusted = self, plan.get("trusted", False)
            self._each = plan["each"]
            if (was := recording.header["each"]["target"]) != self._each["target"]:
                player.edited(f"the entry (it was {was})")
        for why in process_info.launch_changes(recording.header, player, plan["hash_seed"]):
            player.edited(why)
        player.findings.on_divergence = self._on_divergence
        if fork := plan.get("fork"):
            lifecycle.write_replay(player, fork, _header(plan), plan["spare"])
            for path, fact in recording.facts.get(UNCOMMITTED, {}).items() if code else ():
                player.declare(UNCOMMITTED, path, fact)
            player.redactor.traces.tell = lambda told: self._tell("secrets", **told)
        if preloaded is not None:
            preloaded.begin(player, self._tell)
        player.pauses.tell = self._tell
        for fd in held:
            os.close(fd)
        named = player.changes.named
        may_write = any(what in ("file", "all") or what.startswith("tool:") for what in named)
        older.guard_process(player, self._inherited, stay_real=may_write)
        watch = native.Watch(player, plan["scratch"])
        fences = self._seal(plan)
        # The kernel's fence refuses `sendmsg`, which asyncio would use on its own socket pairs.
        when_imported("asyncio.selector_events", lambda module: setattr(module, "_HAS_SENDMSG", False))
        ended_by = player.facts("outcome").get("signal")
        lifecycle.prepare(player)
        if plan["break_at"] is not None and plan["expressions"]:
            with context.passthrough():
                from dejarun._debugger import evaluating
            self._stops().plan(plan["break_at"], opener=evaluating.opener(player, plan["expressions"]))
        elif plan["break_at"] is not None:
            self._stops().plan(plan["break_at"], plan["carried"])
        watch.begin()
        if watch.is_watching and player.goes_live and "all" not in player.changes.live:
            fences = dict.fromkeys(fences, "kernel")  # it asks the watcher about each call
        unfenced.refuse_native_io(player, fences)
        player.findings.is_fenced = "hook" not in fences.values() or "all" in player.changes.live
        self._started |= {"seal": fences, "exit_code": exit_code, "signal": ended_by, "report": player.report()}
        self._started["other_software"] = provenance.other_software
        self._started["commit"] = provenance.commit
        if preloaded is not None:
            preloaded.hidden.hide()
        elif plan.get("learn"):
            from dejarun._launch.child import own_imports

            self._witness = own_imports.Witness(player)
        self._enter(player)

    def replay_request(self) -> NoReturn:
        """The process ends here and now, since an app's shutting down is on no tape."""
        from dejarun._service.replaying import Replay

        error: BaseException | None
        try:
            (replay := Replay(self._player, self._is_trusted, self._each)).run()
            error = replay.error
        except DejarunError as trouble:
            self._tell("trouble", message=str(trouble))
            os._exit(125)
        except BaseException as raised:
            error = raised
        if error is not None and not isinstance(error, SystemExit):
            with suppress(RuntimeError):
                self._on_uncaught(None, None, error, None)
                sys.__excepthook__(type(error), error, error.__traceback__)
        self.finish()
        os._exit(lifecycle.ending(error)[0])

    def _stops(self) -> Stops:
        with context.passthrough():
            from dejarun._debugger import start

        return start.stops_of(self._player)

    def _seal(self, plan: Plan) -> dict[str, str]:
        def raise_fences() -> dict[str, str]:
            return audit.seal_process(self._player, plan["scratch"], self._player.changes.may_write)

        if plan["debugpy"] is None:
            return raise_fences()
        lifecycle.prepare(self._player)
        from dejarun._debugger import editors, take_breakpoints

        fences = editors.serve(self._player, plan["debugpy"], raise_fences)
        take_breakpoints()
        return fences

    def _on_divergence(self, divergence: Divergence) -> None:
        debugging = self._player.stalls.is_paused() or (sys.gettrace() is not None and "bdb" in sys.modules)
        debugging |= "pydevd" in sys.modules
        report = self._player.report()
        if self._player.findings.problem is not None:
            self._tell("trouble", message=str(self._player.findings.problem))
        diverged: Diverged = {"report": report, "text": str(divergence), "debugging": debugging}
        self._tell("diverged", **diverged)
        # From here on, tracebacks are only echoes of the divergence.
        threading.excepthook = sys.unraisablehook = _ignore
        if logging := sys.modules.get("logging"):
            with context.passthrough():
                for name in ("asyncio", "concurrent.futures"):
                    logging.getLogger(name).disabled = True
        with context.passthrough(), suppress(Exception):  # the launcher may have to kill us
            sys.stdout.flush()

    def _on_uncaught(self, _hook: object, _type: object, exception: BaseException, _traceback: object) -> None:
        self._exception = exception
        if self._player.policy.on_step is not None:
            self._stops().uncaught(exception)
        if self._player.findings.divergence is not None:
            raise RuntimeError  # from an audit hook, this keeps the traceback from being printed

    def _close(self, exception: dict[str, str] | None) -> None:
        # The real exit code is not known until this process has gone, so the launcher compares it.
        marks = self._add_uncommitted(self._player.journal)
        lifecycle.finish_replay(self._player, None, exception)
        lost = self._player.journal.problem if self._player.journal else None
        with context.passthrough():
            from dejarun._engine.replay import messages
        report, was_reordered = self._player.report(), self._player.changes.reorder is not None
        text = messages.of_report(report, self._player.findings.is_fenced, was_reordered)
        closed: Replayed = {"report": report, "text": text, "lost": lost, "marks": marks}
        closed["could_go_back"] = self._player.findings.provenance.could_go_back(list(self._player.findings.edits))
        if self._witness is not None:
            from dejarun._launch.child import fork_server

            closed["learned"] = fork_server.learned(self._witness)
        if self._preloaded is not None:
            self._preloaded.end(self._player, self._tell)
        self._tell("replayed", **closed)


def _ignore(_: object) -> None:
    pass
