"""The project's fixtures of a wider scope than a function, and those of plugins, where marked tests need them.

Such a fixture belongs to no one test, so each part of it (set-up, and each teardown) is a short run of its own. If it
reached the world, these are kept as tapes in `fixtures/` beside the tests' tapes, named by a token that each test of
the same recording has in its header. If it did not, it simply runs again, sealed.

An unmarked test never gets a replayed fixture. A live one is put aside while marked tests use a replayed one.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pytest

from dejarun._boundaries.files import changes
from dejarun._boundaries.native import blocks
from dejarun._engine import context
from dejarun._engine.record.recorder import Recorder
from dejarun._engine.run import Run
from dejarun._engine.seam import Call, Lane
from dejarun._errors import USE_A_BOUNDARY, DejarunError, Divergence, TapeError
from dejarun._pytest_plugin import names
from dejarun._pytest_plugin.names import FOLDER, is_taped, project_of
from dejarun._seal import audit, bystanders
from dejarun._session.blocks import RecordBlock, ReplayBlock
from dejarun._session.scratch import make_scratch, remove_scratch
from dejarun._tape.header import read_header

TOKEN = "pytest_fixtures"  # a field of a test's header
_FACTS = "pytest"
_SUBFOLDER = "fixtures"


@dataclass
class Instance:
    """One value of a fixture, from its set-up to its teardown.

    Attributes:
        stem: How the names of its tapes begin.
        tapes: Where its tapes are written or read, but for the number of the part. None if it is live.
        is_recorded: It is live, and its tapes are being written.
        acts: Its recording reached the world.
        serves: It started a server of its own. Calls of that are on no tape, and reach nothing.
        is_shared: An unmarked test has used it, so its teardown is live.
        is_spoilt: It was refused something, so no other test may have it.
        made: The temporary folders that it asked pytest or `tempfile` for.
        folders: Those of the recorded tests that used it.
    """

    definition: Any
    request: Any
    stem: str
    tapes: Path | None = None
    parts: int = 0
    is_running: bool = False
    is_recorded: bool = False
    acts: bool = False
    serves: bool = False
    is_shared: bool = False
    is_spoilt: bool = False
    made: list[str] = field(default_factory=list)
    folders: set[Path] = field(default_factory=set)


def _stem(definition: Any, request: Any) -> str:
    """Not from node ids, which change with the root folder. A folder of tapes is of one test file anyway."""
    classes = [node.name for node in request.node.listchain() if isinstance(node, pytest.Class)]
    classes += [request.node.name] * (definition.scope == "function")
    same_name = request._pyfuncitem._fixtureinfo.name2fixturedefs.get(definition.argname, ())
    overrides = same_name.index(definition) if definition in same_name else 0
    digest = sha256(repr((classes, overrides, request.param_index)).encode()).hexdigest()[:8]
    return f"{re.sub(r'[^a-z0-9]+', '_', definition.argname.lower()).strip('_')[:60]}-{digest}"


def _folder_of(item: pytest.Item) -> Path:
    return item.path.parent / FOLDER / item.path.stem / _SUBFOLDER


def _token_on(tape: Path) -> str | None:
    with suppress(TapeError):  # its own test will say so
        token = read_header(str(tape)).get(TOKEN)
        return token if isinstance(token, str) and re.fullmatch(r"[0-9a-f]+", token) else None
    return None


def _tapes_for(item: pytest.Item | None, stem: str) -> Path | None:
    """The tapes of a fixture that were recorded together with a test's, if there are any."""
    if item is None or not is_taped(item) or not (token := _token_on(names.tape_of(item, project_of(item)))):
        return None
    tapes = _folder_of(item) / f"{stem}.{token}"
    return tapes if os.path.exists(f"{tapes}.0.tape") else None


class WideFixtures:
    def __init__(self, session: pytest.Session) -> None:
        self.token = os.urandom(4).hex()
        mode = session.config.getoption("dejarun")
        self._records_all = mode == names.RECORD
        self._missing = {
            item for item in session.items if mode == names.MISSING and is_taped(item) and names.is_recorded(item)
        }
        marked: list[Any] = [item for item in session.items if is_taped(item) and hasattr(item, "_fixtureinfo")]
        self._needed = {each for item in marked for all in item._fixtureinfo.name2fixturedefs.values() for each in all}
        self._current: dict[Any, Instance] = {}
        self._recorded: list[Instance] = []
        self._aside: dict[Any, tuple[Instance, Any, list[Any]]] = {}
        self._folders: set[Path] = set()
        self._scratch: str | None = None
        audit.watch("tempfile.mkdtemp", self._on_temporary_folder)
        audit.watch("tempfile.mkstemp", self._on_temporary_file)

    def _records(self, item: pytest.Item) -> bool:
        return self._records_all or item in self._missing

    def begin(self, definition: Any, request: Any, item: pytest.Item, is_unsealed: bool) -> Instance | None:
        """Note that a fixture is being set up for `item`. None if that is to happen as it would without dejarun."""
        instance = self._current[definition] = Instance(definition, request, _stem(definition, request))
        if not self._records(item):
            instance.tapes = None if is_unsealed else _tapes_for(item, instance.stem)
            return instance if is_taped(item) and not is_unsealed else None
        if not (is_taped(item) or definition in self._needed):
            return None
        self._scratch, instance.is_recorded = self._scratch or make_scratch(), True
        instance.tapes = Path(self._scratch, str(len(self._recorded)))
        instance.acts = any(each.acts for each in self._active() if each.definition.argname in definition.argnames)
        instance.folders.update([_folder_of(item)] * (definition.scope == "function"))  # it ends before `after`
        self._recorded.append(instance)
        return instance

    def watch_folders(self, factory: Any) -> None:
        """A fixture's temporary folders are real in a replay too, and are numbered anew for each of its values."""
        bystanders.throwaway.add(str(factory.getbasetemp()))
        real = factory.mktemp

        def mktemp(*args: Any, **kwargs: Any) -> Any:
            if (instance := self._running()) is None:
                return real(*args, **kwargs)
            with context.passthrough():
                folder = real(*args, **kwargs)
            _add_folder(instance, str(folder))
            return folder

        factory.mktemp = mktemp

    def _running(self) -> Instance | None:
        return next((each for each in reversed(list(self._current.values())) if each.is_running), None)

    def _on_temporary_folder(self, path: str | bytes) -> None:
        if (instance := self._running()) is not None and not context.PASSTHROUGH.get() and _allow_temporary(path):
            _add_folder(instance, os.fsdecode(path))

    def _on_temporary_file(self, path: str | bytes) -> None:
        if self._running() is not None and context.here() is None and not context.PASSTHROUGH.get():
            _allow_temporary(path)

    def note_folders(self, run: Run) -> None:
        _note_folders(run, self._active())

    def _active(self) -> list[Instance]:
        return [each for each in self._current.values() if each.definition.cached_result is not None]

    def _used_by(self, item: Any) -> list[Instance]:
        used = getattr(getattr(item, "_request", None), "fixturenames", None) or getattr(item, "fixturenames", ())
        return [each for each in self._active() if each.definition.argname in used]

    def before(self, item: pytest.Item) -> None:
        """Put aside the live values that a marked test must not be given."""
        for instance in () if self._records(item) else self._used_by(item):
            if instance.tapes is None and _tapes_for(item, instance.stem) is not None:
                definition = instance.definition
                if definition.cached_result is None or definition.cached_result[0] is None:
                    definition.finish(instance.request)  # with no value, it has set something that two cannot share
                    continue
                self._aside[definition] = instance, definition.cached_result, definition._finalizers
                definition.cached_result, definition._finalizers = None, []

    def after(self, item: pytest.Item, following: pytest.Item | None) -> None:
        """End the replayed values that the next test cannot use, and bring back the live ones."""
        if self._records(item):
            self._folders.update([_folder_of(item)] * is_taped(item))
            for instance in self._used_by(item) if is_taped(item) else ():
                instance.folders.add(_folder_of(item))
        if self._records_all:
            return
        for instance in self._used_by(item):
            instance.is_shared |= not is_taped(item)
        try:
            for instance in reversed(self._active()):
                if instance.is_spoilt or not self._may_stay(instance, following):
                    instance.definition.finish(instance.request)
        finally:
            for definition in [each for each in self._aside if each.cached_result is None]:
                self._current[definition], definition.cached_result, definition._finalizers = self._aside.pop(
                    definition
                )

    def _may_stay(self, instance: Instance, following: pytest.Item | None) -> bool:
        """Whether a value may be kept for the next test. Recorded tests and replayed ones never share one."""
        if following is not None and is_taped(following) and instance.is_recorded != self._records(following):
            return instance not in self._used_by(following) and (instance.is_recorded or instance.tapes is None)
        return instance.is_recorded or instance.tapes is None or self._serves(instance, following)

    @staticmethod
    def _serves(instance: Instance, item: pytest.Item | None) -> bool:
        if item is None or instance.tapes is None or instance.request.node not in item.listchain():
            return False
        wanted = _tapes_for(item, instance.stem)
        return wanted is not None and wanted.name == instance.tapes.name

    @contextmanager
    def part(self, instance: Instance, item: pytest.Item) -> Iterator[None]:
        """Run the fixture's set-up, or one of its teardowns."""
        path, instance.parts = f"{instance.tapes}.{instance.parts}.tape", instance.parts + 1
        cure = f"pytest --dejarun=record {os.path.relpath(item.path, item.config.invocation_params.dir)}"
        name = instance.definition.argname
        __tracebackhide__ = instance.is_running = True
        try:
            if instance.is_recorded:
                with _recording(path, instance, item):
                    self._note_all_folders(instance, item)
                    yield
            elif instance.is_shared:
                yield
            elif instance.tapes is None or not os.path.exists(path):
                why = f"a marked test needs the fixture `{name}`, which has no tape of that. To make one: {cure}"
                with _sealed(instance, item, why):
                    yield
            else:
                block = ReplayBlock(path, {}, None)
                block.project, block.is_set_up = project_of(item), True
                try:
                    with block:
                        self._note_all_folders(instance, item)
                        yield
                except (Divergence, DejarunError) as error:
                    message = f"In the fixture `{name}`: {error}\n  Record anew:   {cure}"
                    raise pytest.fail.Exception(message, pytrace=False) from None
        finally:
            instance.is_running = False

    def _note_all_folders(self, instance: Instance, item: pytest.Item) -> None:
        if (lane := context.here()) is not None:
            _note_folders(lane.run, [instance, *self._active()])
            if base := getattr(getattr(item.config, "_tmp_path_factory", None), "_basetemp", None):
                lane.run.paths.treat_as(str(base), str(lane.run.fact(_FACTS, "basetemp", lambda: str(base))))

    def finish(self) -> None:
        """Keep the tapes that recorded tests need, and remove those that no test's tape names any more."""
        for instance in self._recorded:
            for folder in instance.folders if instance.acts else ():
                folder.mkdir(parents=True, exist_ok=True)
                for n in range(instance.parts):
                    with suppress(FileNotFoundError):
                        shutil.copyfile(f"{instance.tapes}.{n}.tape", folder / f"{instance.stem}.{self.token}.{n}.tape")
        for folder in self._folders:
            kept = list(folder.glob("*-*.*.*.tape"))  # before the tests' tapes, which other workers write first
            named = {_token_on(tape) for tape in folder.parent.glob("*.tape")} if kept else set()
            for tape in kept:
                if tape.name.split(".")[-3] not in named:
                    tape.unlink(missing_ok=True)
        if self._scratch is not None:
            remove_scratch(self._scratch)


@contextmanager
def _sealed(instance: Instance, item: pytest.Item, why: str) -> Iterator[None]:
    """A refusal fails the fixture, even if it swallows the error."""
    __tracebackhide__ = True
    blocks.raise_fence(project_of(item), make_scratch, remove_scratch)
    tempfile.gettempdir()  # the first call writes a file, to try the folder
    (period := blocks.FencedPeriod()).set(True)
    refusals: list[bystanders.Refused] = []
    try:
        with bystanders.untaped(why, refusals):
            yield
    finally:
        period.set(False)
        refused = period.refused()
        instance.is_spoilt |= bool(refusals or refused)
        if refusals:
            raise pytest.fail.Exception(str(refusals[0]), pytrace=False) from None
        if refused is not None:
            cure = f"Keep the store under `tmp_path_factory`, or {USE_A_BOUNDARY} and record again."
            pytest.fail(f"dejarun refused {refused[0]}, made by native code in a fixture. {cure}", pytrace=False)


def _allow_temporary(path: str | bytes) -> bool:
    """Let a fixture use a new name in the system's temporary folder. False for a name anywhere else."""
    with context.passthrough():
        real = os.path.realpath(os.fsdecode(path))
        if os.path.dirname(real) != os.path.realpath(tempfile.gettempdir()) or os.path.lexists(real):
            return False
    bystanders.throwaway.add(real)
    blocks.tell_what_is_spared()
    return True


def _add_folder(instance: Instance, folder: str) -> None:
    instance.made.append(folder)
    if (lane := context.here()) is not None:
        _note_folders(lane.run, [instance])


def _note_folders(run: Run, instances: list[Instance]) -> None:
    for instance in instances:
        for n, folder in enumerate(instance.made):
            key = f"{instance.stem} {n}"
            if not run.replaying:
                run.declare(_FACTS, key, folder)
            elif isinstance(then := run.facts(_FACTS).get(key), str):
                run.paths.treat_as(folder, then)


@contextmanager
def _recording(path: str, instance: Instance, item: pytest.Item) -> Iterator[None]:
    __tracebackhide__ = True
    block = RecordBlock(path)
    block.project, block.is_quiet = project_of(item), True
    block.header = {"labels": {"fixture": instance.definition.argname}}
    with block:
        if (lane := context.here()) is None or not isinstance(recorder := lane.run, Recorder):
            yield
            return

        def watch_call(lane: Lane, call: Call) -> None:
            instance.serves |= "bind" in call.request
            with context.passthrough():
                instance.acts = instance.acts or _reaches_the_world(call, recorder)

        recorder.before_calls.append(watch_call)
        recorder.ignores_output = True
        yield
    instance.acts |= bool(recorder.facts("uncaptured")) and not instance.serves
    if recorder.problem:
        pytest.fail(f"dejarun: the tape of `{instance.definition.argname}` was lost: {recorder.problem}", pytrace=False)


def _reaches_the_world(call: Call, recorder: Recorder) -> bool:
    """Whether a replay could not simply make this call again."""
    request = call.request
    if call.kind in ("file", "db") and isinstance(path := request.get("path", request.get("database")), str):
        is_throwaway = bystanders.is_throwaway(os.path.join(recorder.paths.project, path))
        if call.kind == "db":
            return not (is_throwaway or path in ("", ":memory:"))
        return not is_throwaway and (request.get("op") in ("write", "update", *changes.HANDLERS) or "flags" in request)
    if call.kind == "socket" and ("bind" in request or "serve" in request):
        return False
    if call.kind in ("http", "socket", "connect"):
        with suppress(ValueError):
            place = urlsplit(request.get("url") or request.get("origin") or f"//{request.get('address')}")
            return not bystanders.is_own_listener((place.hostname, place.port))
    return call.numbered and call.kind != "note"
