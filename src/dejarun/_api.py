"""The names that `dejarun` exports. What they need is imported when they are first used."""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from dejarun._engine import callers, context
from dejarun._errors import DejarunError, Divergence, say

if TYPE_CHECKING:
    from collections.abc import Mapping

    from dejarun._analysis import Tape
    from dejarun._analysis.diff import Diff
    from dejarun._debugger.stops import Stops
    from dejarun._engine.record.recorder import Recorder
    from dejarun._engine.replay.player import Player
    from dejarun._engine.replay.report import Report
    from dejarun._engine.run import Lane, Run
    from dejarun._tape.header import Header

F = TypeVar("F")


def boundary(function: F) -> F:
    """Record what a function returns, raises or yields, and never run it in a replay.

    It is for code that reaches the world in a way that dejarun does not capture. Calls are matched by name and
    arguments; a method's `self` counts by its class alone. Outside a run the function is simply called.
    """
    from dejarun._boundaries.functions import marked

    wrapped: F = marked.wrap(function)
    return wrapped


def tool(function: F | None = None, /, *, name: str | None = None) -> Any:
    """Make each call of a function a tool step. It is for a tool that was not found by the name that the model knows.

    Write `@tool`, or `@tool(name="that name")`. Outside a run the function is simply called.
    """
    from dejarun._boundaries.functions.tools import declared

    if function is None:
        return lambda function: declared.wrap(function, name=name)
    return declared.wrap(function, name=name)


def diff(a: Tape | str | os.PathLike[str], b: Tape | str | os.PathLike[str], level: str = "decision") -> Diff:
    """Compare two tapes at the level `exact`, `decision` or `outcome`. `str()` of the result is a report."""
    with context.passthrough():
        from dejarun import _settings
        from dejarun._analysis import Tape
        from dejarun._analysis.diff import compare

        first, second = (each if isinstance(each, Tape) else Tape(os.fspath(each)) for each in (a, b))
        return compare(first, second, level, _settings.load(_settings.find_project()).volatile)


def note(name: str, /, **values: object) -> None:
    """Put a step on the tape for people to read. A replay does not mind notes being added, changed or removed."""
    if (lane := context.here()) is not None:
        from dejarun._boundaries.functions import marked

        marked.note(lane, name, values)


def label(**labels: object) -> None:
    """Label the tape that is being recorded. Values are stored as text."""
    if (lane := context.here()) is not None:
        for key, value in labels.items():
            lane.run.declare("label", key, str(value))


def flag(why: str) -> None:
    """Count this run as failed, so that `--keep failures` keeps its tape. Outside a run it does nothing."""
    if (lane := context.here()) is not None and lane.n >= 0:
        lane.run.declare("flag", str(why), True)


def run_id() -> str | None:
    """The id of the tape that this run is being recorded to, or in a replay was. None outside a run."""
    lane = context.here()
    if lane is None or lane.n < 0:
        return None
    return str(lane.run.fact("run", "id", lambda: lane.run.id))


def install(*, each: str, keep: str = "all", sample: float = 0.0, labels: Mapping[str, object] | None = None) -> None:
    """Record one tape for each request, as `dejarun record --each` does. Call it before the service's other imports.

    It does nothing under `dejarun record`, in a replay, or if `DEJARUN_OFF` is set.

    Raises:
        DejarunError: There is no such target, an argument is wrong, or the store cannot be written.
    """
    from dejarun._session import lifecycle

    if not lifecycle.is_switched_off():
        from dejarun._service import starting

        starting.install(each, keep, sample, {key: str(value) for key, value in (labels or {}).items()})


def open(path: str | os.PathLike[str]) -> Tape:
    """Read a tape. This runs none of its code.

    Raises:
        TapeError: It is missing, foreign, too new or damaged.
    """
    with context.passthrough():
        from dejarun._analysis import Tape

        return Tape(os.fspath(path))


def record(path: str | os.PathLike[str]) -> RecordBlock:
    """Record a `with` block, and the threads and tasks that it starts. Others go on untouched.

    A tape that is already at `path` is replaced, with a word on standard error. Within another run the block is
    simply part of that run.

    Raises:
        DejarunError: On entry, if `path` cannot be written or holds something that is not a tape.
    """
    return RecordBlock(os.fspath(path))


def replay(
    path: str | os.PathLike[str], *, output: str | os.PathLike[str] | None = None, **changes: Any
) -> ReplayBlock:
    """Run a `with` block against a tape. Its value's `report` says how that went, and `tape` is a fork's own tape.

    The CHANGES are keywords: `set={3: value, "tool:NAME": value}`, `live` and `allow` (a WHAT or several), `from_`,
    `model`, `param={...}`, `env={...}`, `default={"tool:NAME": value}`, `loose` and `reorder`. A fork is written to
    `output`, or else to the store. `break_` opens the debugger before that step, or with "error" at the failure.

    Raises:
        DejarunError: On entry, if the tape cannot be read or a change cannot be made.
        Divergence: Where the block leaves the tape, and again at its end, even if it was swallowed.
    """
    changes = {f"{name}_" if name in ("from", "break") else name: value for name, value in changes.items()}
    return ReplayBlock(os.fspath(path), changes, None if output is None else os.fspath(output))


class _Block(ABC):
    """Works with `with` and with `async with`, once."""

    project: str | None = None  # by default, that of the working folder

    def __init__(self, path: str) -> None:
        self.path = path
        self._used = False
        self._previous: Lane | None = None

    def __enter__(self) -> Self:
        if self._used:
            raise DejarunError("this block has been entered before. Call `record` or `replay` again.")
        self._used = True
        self._start()
        self._frame = callers.user_frame()
        callers.block_frames.append(self._frame)
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        callers.block_frames.remove(self._frame)
        self._frame = None
        self._finish(error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.__exit__(_type, error, _traceback)

    def _enter(self, run: Run) -> None:
        from dejarun._session import lifecycle

        with context.passthrough():
            from dejarun._boundaries.concurrency import preexisting
            from dejarun._seal import bystanders

            lifecycle.prepare(run)
            preexisting.guard(run)
        bystanders.excuse_caller()
        self._previous = context.enter(run.root)

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _finish(self, error: BaseException | None) -> None: ...


class RecordBlock(_Block):
    header: Mapping[str, Any] = {}  # more fields for the tape's
    is_quiet = False  # whoever made the block will say what was lost or not captured
    _recorder: Recorder | None = None

    def _start(self) -> None:
        if context.here() is not None:
            say(f"{self.path} is not written: this block is part of the run around it")
            return
        from dejarun import _settings
        from dejarun._session import lifecycle, process_info
        from dejarun._session.output_paths import check_output
        from dejarun._tape import store

        with context.passthrough():
            project = self.project or _settings.find_project()
            if check_output(self.path):
                say(f"replacing the tape {self.path}")
            seed = os.environ.get("PYTHONHASHSEED", "")
            header: Header = {"id": store.new_id(), "command": sys.orig_argv, "block": True, "labels": {}}
            header |= {"hash_seed": seed if seed.isdigit() else None, **process_info.revision(project)}
            header |= cast("Header", self.header)
            self._file = os.path.abspath(self.path)
            self._recorder = lifecycle.start_recording(self._file, project, header)
            self._pid = os.getpid()
        self._enter(self._recorder)

    def _finish(self, error: BaseException | None) -> None:
        if (recorder := self._recorder) is None:
            return
        from dejarun._session import lifecycle
        from dejarun._session.summaries import recording_summary

        with context.passthrough():
            if os.getpid() != self._pid:  # a forked child leaves the block too
                return
        try:
            code, exception = lifecycle.ending(error)
            lifecycle.finish_recording(recorder, exception, code)
        finally:
            context.enter(self._previous)
        with context.passthrough():
            lifecycle.sign(self._file, recorder.paths.project, recorder.settings)
        uncaptured = list(recorder.facts("uncaptured").values())
        if (recorder.problem or uncaptured) and not self.is_quiet:
            say(recording_summary(self.path, recorder.steps, recorder.problem, uncaptured))


class ReplayBlock(_Block):
    # It prepares for later blocks: its threads are there to serve them, and its output is not compared.
    is_set_up = False
    _player: Player
    _is_sealing = False

    def __init__(self, path: str, changes: dict[str, Any], output: str | None) -> None:
        super().__init__(path)
        self._break = changes.pop("break_", None)
        self._changes, self._output = changes, output

    @property
    def tape(self) -> Tape:
        """The tape that the replay wrote, once the block has ended; or else the one that it replayed."""
        return open(self._output or self.path)

    @property
    def report(self) -> Report:
        """What `dejarun replay --report` writes. It is final once the block has ended."""
        return self._player.report() | {"seal": {"files": "hook", "network": "hook"}}

    def _start(self) -> None:
        with context.passthrough():
            from dejarun import _settings
            from dejarun._seal import leftovers
            from dejarun._session import lifecycle
            from dejarun._session.scratch import make_scratch, remove_scratch

            self._shadow = make_scratch()
            try:
                self._start_player(self.project or _settings.find_project())
                leftovers.fence_at_finish(self._player, are_shared=self.is_set_up)
                lifecycle.prepare(self._player)
                self._fence_native_code()
                if self.is_set_up:
                    self._player.ignores_output, self._player.judges_ending = True, False
                if self._break is not None:
                    self._stops().plan(self._break)
            except BaseException:
                remove_scratch(self._shadow)
                raise
        self._enter(self._player)
        self.seal_the_rest(True)

    def seal_the_rest(self, on: bool) -> None:
        """Seal, or let go of, what may work for the block from outside its lanes."""
        with context.passthrough():
            from dejarun._seal import bystanders

        if on != self._is_sealing and "all" not in self._player.changes.live:
            self._is_sealing = on
            self._fenced.set(on)
            (bystanders.replays.append if on else bystanders.replays.remove)(self._player)

    def _fence_native_code(self) -> None:
        from dejarun._boundaries.native import blocks, unfenced
        from dejarun._engine.replay.likely_causes import NativeCalls
        from dejarun._session.scratch import make_scratch, remove_scratch

        player, self._fenced = self._player, blocks.FencedPeriod()
        is_fenced = blocks.raise_fence(player.paths.project, make_scratch, remove_scratch)
        if not is_fenced and context.process_lane() is None:  # else the run around it has seen to that
            unfenced.refuse_native_io(player, {"files": "hook", "network": "hook"})
        player.state(NativeCalls).collect = lambda: self._fenced.explain(player)

    def notice_native_code(self) -> None:
        """Diverge if native code was refused something, however the program dealt with its error."""
        from dejarun._engine.replay.findings import Observed

        if self._player.findings.divergence is None and self._fenced.refused() is not None:
            # `collect` adds the rest.
            self._player.findings.diverge(Observed("refused", "Native code reached for the world.", "native code"))
        while self._fenced.in_caches:
            self._player.drift("refused", "native code", f"native code was refused {self._fenced.in_caches.pop()}")

    def _start_player(self, project: str) -> None:
        from dejarun._fork import validate
        from dejarun._session import lifecycle, process_info
        from dejarun._session.output_paths import check_output
        from dejarun._tape import store

        if self._break is not None:
            from dejarun._debugger import targets

            self._break = targets.resolve(open(self.path), self._break, "break_")
        changes = validate.resolve(open(self.path), **self._changes)._asdict() if self._changes else {}
        self._player, _ = lifecycle.start_replay(self.path, project, self._shadow, changes)
        if self._output or self._player.changes.is_fork:
            run_id = store.new_id()
            if self._output and check_output(self._output):
                say(f"replacing the tape {self._output}")
            self._output = os.path.abspath(self._output or store.path_for(project, run_id))
            header: Header = {"id": run_id, "command": sys.orig_argv, "block": True, **process_info.revision(project)}
            lifecycle.write_replay(self._player, self._output, header)
            lifecycle.note_writing_tools(self._player)  # a test may read its tape before the end

    def _stops(self) -> Stops:
        from dejarun._debugger import start

        return start.stops_of(self._player)

    def _finish(self, error: BaseException | None) -> None:
        from dejarun._session import lifecycle
        from dejarun._session.scratch import remove_scratch

        try:
            if self._break is not None and error is not None:
                self._stops().uncaught(error)
            self.notice_native_code()
            lifecycle.finish_replay(self._player, *lifecycle.ending(error))
        finally:
            context.enter(self._previous)
            with context.passthrough():
                from threading import active_count

                from dejarun._engine.order import idle

                if self._is_sealing and active_count() > 1:  # an older thread may just have been woken
                    idle.wait_for_rest(0.25)
            self.seal_the_rest(False)
            with context.passthrough():
                remove_scratch(self._shadow)
                if self._output:
                    lifecycle.sign(self._output, self._player.paths.project, self._player.settings)
        divergence = None if self._player.pauses.quit else self._player.findings.divergence
        if self._player.findings.problem is not None:
            raise self._player.findings.problem from None
        if divergence is not None and divergence is not error:
            raise divergence from (None if isinstance(error, Divergence) else error)
