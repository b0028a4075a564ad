"""One test's run. It holds the test's own code and its fixtures', and none of what pytest does between them."""

import inspect
import os
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from dejarun import _api
from dejarun._analysis import Tape
from dejarun._engine import context
from dejarun._engine.record.recorder import Recorder
from dejarun._engine.replay.findings import Aspect
from dejarun._engine.replay.matching import Entry
from dejarun._engine.replay.messages import Flag, live_summary
from dejarun._engine.replay.player import Player
from dejarun._errors import DejarunError, Divergence
from dejarun._fork import validate
from dejarun._pytest_plugin import first_use, names, outside_tests, wide_fixtures, wrapping
from dejarun._pytest_plugin.names import project_of
from dejarun._session import lifecycle, process_info
from dejarun._session.blocks import RecordBlock, ReplayBlock
from dejarun._session.output_paths import check_output
from dejarun._session.scratch import make_scratch, remove_scratch
from dejarun._session.summaries import recording_summary
from dejarun._tape import store
from dejarun._tape.header import is_request, read_header
from dejarun._tape.records import Fact

if TYPE_CHECKING:
    from dejarun._pytest_plugin.request_tapes import RequestTest
    from dejarun._pytest_plugin.updates import Update

_FACTS = "pytest"


def _changes_of(item: pytest.Item) -> dict[str, Any]:
    """The keywords of a test's markers, of which the nearest wins. `tape` is among them."""
    found: dict[str, Any] = {}
    for mark in reversed(list(item.iter_markers("dejarun"))):
        if len(mark.args) > 1:
            raise DejarunError("@pytest.mark.dejarun takes one tape, and then its changes as keywords.")
        found |= dict(zip(["tape"], mark.args, strict=False))
        found |= {f"{name}_" if name in ("from", "break") else name: value for name, value in mark.kwargs.items()}
    valid = [*inspect.signature(validate.resolve).parameters, "break_"]
    if unknown := sorted(found.keys() - valid):
        raise DejarunError(f"@pytest.mark.dejarun has no `{unknown[0]}`. Its keywords are {', '.join(valid)}.")
    return found


def _as_keyword(flag: Flag) -> str:
    """Spell a flag that a divergence advises as a keyword of the test's marker."""
    value = f"{{{flag.target!r}: VALUE}}" if flag.takes_a_value else repr([flag.target]) if flag.target else "True"
    return f"@pytest.mark.dejarun({flag.name}={value})"


class TapedTest:
    """A marked test, from its set-up to its teardown.

    Attributes:
        said: For the summary.
        has_teardown: Some of the project's code runs after the body.
        request: The replay of a service's request that the test is about, if it is.
    """

    def __init__(self, item: pytest.Item, token: str) -> None:
        """`token` names the tapes of the wider fixtures that are recorded in this process."""
        self._item, self._project, self._token = item, project_of(item), token
        self._changes = _changes_of(item)
        self._is_named = bool(named := self._changes.pop("tape", None))
        self.path = item.path.parent / named if named else names.tape_of(item, self._project)
        self.records = names.is_recorded(item)
        self.request: RequestTest | None = None
        self._update: Update | None = None
        self.is_readable = "dejarun_tape" in getattr(item, "fixturenames", ())
        self.said: list[str] = []
        self.has_teardown = self.is_running = self.is_reported = self.finished = False
        self._depth = 0
        self._undo = ExitStack()
        self._scratch = make_scratch()
        self._undo.callback(remove_scratch, self._scratch)
        self._written = os.path.join(self._scratch, "run.tape")
        try:
            self._start()
        except BaseException:
            self._undo.close()
            raise
        self.so_far = TapeSoFar(self.run, self._written, self._written if self.records else str(self.path))

    @property
    def shown(self) -> str:
        return os.path.relpath(self.path, self._item.config.invocation_params.dir)

    @property
    def lacks_its_changes(self) -> bool:
        """It is being recorded or updated, and its assertions are about a replay with other answers."""
        if self._update is not None and self.request is None:
            return self._update.lacks_its_changes
        return self.records and any(name in self._changes for name in ("set", "default", "model", "param"))

    def _new_block(self) -> RecordBlock | ReplayBlock:
        if names.REQUEST in getattr(self._item, "fixturenames", ()):
            return self._after_a_request()
        if self.records:
            block = RecordBlock(self._written)
            block.header = {"pytest_variables": sorted(filter(outside_tests.is_key, os.environ))}
            block.header["labels"] = {"test": self._item.nodeid}
            block.header[wide_fixtures.TOKEN] = self._token
            block.is_quiet = True
            return block
        if not self.path.exists():
            raise DejarunError(
                f"there is no tape {self.shown}. To make it, with live calls: {self._record_command()}\n"
                "  To make all that are missing: pytest --dejarun=missing"
            )
        # A program's tape is for `dejarun test` to update, which keeps its command.
        if names.is_updating(self._item.config) and read_header(self.path).get("block"):
            from dejarun._pytest_plugin.updates import Update

            if self._may_be_updated(update := Update(self._item, self.path, self._changes, self._scratch)):
                return ReplayBlock(str(self.path), update.changes | {"new_run": True}, self._written)
        is_new_run = self._changes.keys() - {"loose", "reorder", "break_"}
        return ReplayBlock(
            str(self.path), dict(self._changes), self._written if self.is_readable or is_new_run else None
        )

    def _may_be_updated(self, update: "Update | None") -> bool:
        if update is not None and update.obstacle:
            self.said.append(update.obstacle)
        else:
            self._update = update
        return self._update is not None

    def _after_a_request(self) -> ReplayBlock:
        """Replay the request that the marker names. The test's own code then runs on an empty tape, which seals it."""
        from dejarun._pytest_plugin.request_tapes import RequestTest

        self.request = RequestTest(self._item, self.path if self._is_named else None, self._changes, self._scratch)
        self._may_be_updated(self.request.update)
        empty = os.path.join(self._scratch, "empty.tape")
        lifecycle.start_recording(empty, self._project, {"id": store.new_id(), "block": True}).finish(0)
        return ReplayBlock(empty, {}, self._written if self.is_readable else None)

    def _start(self) -> None:
        outside_tests.clear_caches()
        self._block = self._new_block()
        self._block.project = self._project
        outer = context.here()
        self._block.__enter__()
        lane = context.enter(outer)
        self._seal_the_rest(False)
        assert lane is not None
        self._lane, self.run = lane, lane.run
        self.run.ignores_output = True  # what reaches stdout depends on pytest's capture mode
        if isinstance(self.run, Recorder):
            first_use.watch(self.run, self._item.nodeid)
        elif isinstance(self.run, Player):
            self._borrower = first_use.Borrower(self.run, self._item.config.rootpath)
            self.run.judges_ending = False  # the test's assertions do
            self.run.findings.spell_flag, self.run.findings.tape_name = _as_keyword, self.shown
            if self._is_named:
                self.run.findings.tolerances.append(_is_a_fixed_crash)
            for name in outside_tests.keys.names - os.environ.keys():  # an earlier test made the client, when recording
                self.run.facts("env").setdefault(name, outside_tests.STAND_IN)
            self._undo.callback(_reset_timezone)
            process_info.restore_timezone(self.run.recording.header)

    @property
    def is_all_live(self) -> bool:
        return isinstance(self.run, Player) and "all" in self.run.changes.live

    def _seal_the_rest(self, on: bool) -> None:
        """Between the project's own functions, pytest and its plugins work as ever."""
        if isinstance(self._block, ReplayBlock):
            self._block.seal_the_rest(on)
            self._block.notice_native_code()

    def _record_command(self) -> str:
        return f"pytest --dejarun=record {shlex.quote(names.typed_id(self._item))}"

    def note_folder(self, name: str, folder: Path) -> None:
        """One of pytest's temporary folders, which has another name in every run."""
        if isinstance(then := self.run.fact(_FACTS, name, lambda: str(folder)), str):
            self.run.paths.treat_as(str(folder), then)

    @contextmanager
    def inside(self) -> Iterator[None]:
        __tracebackhide__ = True
        self._depth += 1
        self._seal_the_rest(not self.finished)
        previous = context.enter(self._lane)
        try:
            yield
        except Divergence as divergence:  # pytest and its plugins are not ready for a BaseException
            raise pytest.fail.Exception(str(divergence), pytrace=False) from None
        finally:
            context.enter(previous)
            self._depth -= 1
            self._seal_the_rest(self._depth > 0)

    def wrap(self, function: Any) -> Callable[..., Any]:
        """A function of the same kind, which runs on the tape."""
        self.has_teardown |= inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        return wrapping.wrap(function, self.inside)

    def end_body(self) -> None:
        """Find now what the body left unused, so that the test fails, rather than its teardown."""
        if isinstance(self.run, Recorder):
            self.run.declare(_FACTS, "steps before teardown", self.run.steps)
        elif isinstance(self.run, Player) and self._update is not None and self.run.journal is not None:
            self.run.declare(_FACTS, "steps before teardown", self.run.journal.steps)
        elif isinstance(self.run, Player) and not self.run.changes.is_fork:
            self._borrower.excuse()
            for entry in self.run.index.steps[: self.run.facts(_FACTS).get("steps before teardown", 0)]:
                if entry.is_required and not entry.used and entry.begin.lane == 0:
                    with suppress(Divergence):
                        self.run.findings.differs("unused", entry, "The recording made this call. The test did not.")

    @property
    def divergence(self) -> str | None:
        if not isinstance(self.run, Player) or self.run.findings.divergence is None or self.run.pauses.quit:
            return None
        if self.run.findings.problem is not None:
            return f"dejarun: {self.run.findings.problem}"
        text = str(self.run.findings.divergence)
        if self.request is not None:
            found = self.run.report()["divergence"]
            what = f"{found['subject']} ({found['site']})" if found else text
            return f"dejarun refused {what}. {self.shown} answers only the request, and the test's own code is sealed."
        if is_request(self.run.recording.header):
            return f"{text}\n{self.shown} is a request's tape. To run that request, give the test `{names.REQUEST}`."
        first = "delete the tape, then " if self._is_named else ""
        lines = [text, *self._ways_to_update(self.run), f"  Record anew:   {first}{self._record_command()}"]
        seed = self.run.recording.header.get("hash_seed")
        if seed is None or seed != os.environ.get("PYTHONHASHSEED"):
            lines.append(
                f"Sets may be in another order. Run pytest with PYTHONHASHSEED={seed or '0, and record anew'}."
            )
        return "\n".join(lines)

    def _ways_to_update(self, player: Player) -> list[str]:
        from dejarun._experiments.suite import verdicts
        from dejarun._pytest_plugin import updates

        if (found := player.report()["divergence"]) is None or found["untried"]:
            return []
        of_a_program = None if player.recording.header.get("block") else self.shown
        return updates.advice(self._item, verdicts.diverged(found, False), of_a_program)

    def finish(self, outcome: str) -> None:
        """`outcome` is pytest's.

        Raises:
            DejarunError: The recording was lost, or an update was not made.
        """
        self.finished = True
        with self._undo:
            previous = context.enter(self._lane)
            try:
                with suppress(Divergence, DejarunError):  # see `divergence`
                    self._block.__exit__(None, None, None)
            finally:
                context.enter(previous)
            if isinstance(self.run, Recorder):
                self._keep(self.run, outcome)
            elif isinstance(self.run, Player):
                self._conclude_replay(self.run, outcome)

    def _conclude_replay(self, player: Player, outcome: str) -> None:
        if self.request is not None:
            self.said += self.request.said(outcome) if player.findings.divergence is None else []
        elif player.findings.live:
            self.said.append(live_summary(player.findings.live))
        if outcome == "failed" and player.changes.is_fork:
            self.said.append(f"the failed run is in {self._store()}")
        if self._update is not None and outcome == "passed" and player.findings.divergence is None:
            if self.request is None:
                self._update.take_block(player, self._written, self._borrower.is_in_order)
            self.said += filter(None, [self._update.conclude()])
        elif outcome == "passed" and self.request is None:
            self.said += [f"drift: {each['message']}" for each in player.report()["drift"]]

    def _store(self) -> str:
        return shutil.move(self._written, store.path_for(self._project, str(_api.open(self._written).id)))

    def _keep(self, recorder: Recorder, outcome: str) -> None:
        if recorder.problem:
            raise DejarunError(f"the tape {self.shown} was lost: {recorder.problem}")
        if outcome == "skipped":
            return
        try:
            if outcome == "failed" and self.path.exists():
                self.said.append(f"it failed, so {self.shown} is kept. The failed run is in {self._store()}")
                return
            self.path.parent.mkdir(parents=True, exist_ok=True)
            check_output(str(self.path))
            os.replace(shutil.move(self._written, f"{self.path}.{os.getpid()}.new"), self.path)
        except OSError as error:
            raise DejarunError(f"cannot write the tape {self.shown}: {error.strerror}") from error
        uncaptured = list(recorder.facts("uncaptured").values())
        self.said.append(recording_summary(self.shown, recorder.steps, None, uncaptured))


def _is_a_fixed_crash(aspect: Aspect, entry: Entry) -> bool:
    """Whether a tool that raised in the recording now gives another result, as it does once the crash is fixed."""
    return aspect == "result" and any(answer.error for answer, _ in entry.answers)


def _reset_timezone() -> None:
    if "TZ" in os.environ:
        os.putenv("TZ", os.environ["TZ"])
    else:
        os.unsetenv("TZ")
    time.tzset()


class TapeSoFar:
    """Has the attributes of a `Tape`, read afresh each time. It is also a path, for `dejarun.diff`."""

    def __init__(self, run: object, path: str, recorded: str) -> None:
        self._recorder = run.journal if isinstance(run, Player) else run
        self._path, self._recorded = path, recorded

    def __fspath__(self) -> str:
        if isinstance(self._recorder, Recorder):
            self._recorder.write(Fact(_FACTS, "read", True), flush=True)
        return self._path

    @property
    def recorded(self) -> Tape:
        """The whole tape that is being replayed; while recording, the run so far."""
        self.__fspath__()
        return _api.open(self._recorded)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        tape = _api.open(self)
        tape.outcome = tape.outcome._replace(failed=False)  # it has no end yet, and that is no failure
        with context.passthrough():
            return getattr(tape, name)

    def __repr__(self) -> str:
        return "<this test's tape so far>"
