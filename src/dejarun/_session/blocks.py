"""The blocks that `record` and `replay` give. What only a replay needs is imported when one starts."""

from __future__ import annotations

import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self, cast

from dejarun import _settings
from dejarun._engine import callers, context
from dejarun._engine.order import idle
from dejarun._engine.record.recorder import Recorder
from dejarun._engine.run import Run
from dejarun._engine.seam import Lane
from dejarun._errors import DejarunError, Divergence, say
from dejarun._seal import bystanders, leftovers
from dejarun._session import lifecycle, process_info, signatures
from dejarun._session.output_paths import check_output
from dejarun._session.scratch import make_scratch, remove_scratch
from dejarun._session.summaries import recording_summary
from dejarun._tape import store
from dejarun._tape.header import Header

if TYPE_CHECKING:
    from dejarun._analysis import Tape
    from dejarun._debugger.stops import Stops
    from dejarun._engine.replay.player import Player
    from dejarun._engine.replay.report import Report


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
        with context.passthrough():
            from dejarun._boundaries.concurrency import preexisting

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
        with context.passthrough():
            if os.getpid() != self._pid:  # a forked child leaves the block too
                return
        try:
            code, exception = lifecycle.ending(error)
            lifecycle.finish_recording(recorder, exception, code)
        finally:
            context.enter(self._previous)
        with context.passthrough():
            signatures.sign(self._file, recorder.paths.project, recorder.settings)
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
        with context.passthrough():
            from dejarun._analysis import Tape

            return Tape(self._output or self.path)

    @property
    def report(self) -> Report:
        """What `dejarun replay --report` writes. It is final once the block has ended."""
        return self._player.report() | {"seal": {"files": "hook", "network": "hook"}}

    def _start(self) -> None:
        with context.passthrough():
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
        if on != self._is_sealing and "all" not in self._player.changes.live:
            self._is_sealing = on
            self._fenced.set(on)
            (bystanders.replays.append if on else bystanders.replays.remove)(self._player)

    def _fence_native_code(self) -> None:
        from dejarun._boundaries.native import blocks, unfenced
        from dejarun._engine.replay.likely_causes import NativeCalls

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
        from dejarun._analysis import Tape
        from dejarun._fork import validate

        if self._break is not None:
            from dejarun._debugger import targets

            self._break = targets.resolve(Tape(self.path), self._break, "break_")
        changes = validate.resolve(Tape(self.path), **self._changes)._asdict() if self._changes else {}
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
        try:
            if self._break is not None and error is not None:
                self._stops().uncaught(error)
            self.notice_native_code()
            lifecycle.finish_replay(self._player, *lifecycle.ending(error))
        finally:
            context.enter(self._previous)
            with context.passthrough():
                if self._is_sealing and threading.active_count() > 1:  # an older thread may just have been woken
                    idle.wait_for_rest(0.25)
            self.seal_the_rest(False)
            with context.passthrough():
                remove_scratch(self._shadow)
                if self._output:
                    signatures.sign(self._output, self._player.paths.project, self._player.settings)
        divergence = None if self._player.pauses.quit else self._player.findings.divergence
        if self._player.findings.problem is not None:
            raise self._player.findings.problem from None
        if divergence is not None and divergence is not error:
            raise divergence from (None if isinstance(error, Divergence) else error)
