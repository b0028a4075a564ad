"""Descriptors that were open before the run: a file or log handler made at import, or the `3>>ledger` of a shell.

What the run writes to one is taped and compared like any other write, and a replay does not deliver it. The file
objects are changed in place while a run lasts, and act as ever for code that is in no run.
"""

from __future__ import annotations

import _thread
import fcntl
import io
import os
import stat
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, TypeVar

from dejarun._boundaries.files import on_behalf
from dejarun._boundaries.files.handles import left_open
from dejarun._boundaries.files.patching import with_files
from dejarun._boundaries.files.state import Files
from dejarun._boundaries.subprocess.child import number_of
from dejarun._engine import context
from dejarun._engine.run import Run
from dejarun._errors import or_a_boundary
from dejarun._patching.patch import live_objects
from dejarun._seal import audit, bystanders
from dejarun._system import link_to
from dejarun.ext import Call, Crossing, Data, Divergence, Lane, NotOnTape

T = TypeVar("T")
_Identity = tuple[int, int]
_FACTS = "file.older"
_BUFFERS = (io.BufferedWriter, io.BufferedRandom)
_fstat = os.fstat
_searched: set[tuple[int, _Identity]] = set()  # descriptors whose file objects have been looked for
_found: list[weakref.ref[Any]] = []
_watched: dict[int, ExitStack] = {}  # the id of a file object -> what keeps it alive, and restores it
_changing = _thread.RLock()
_running: list[Older] = []
_has_replayed = False  # then work that a replay left behind may write at any time, and the objects stay changed


class _Descriptor(NamedTuple):
    identity: _Identity
    name: str
    answers: bool  # a pipe or device, whose other end may be expected to react


def _identity(status: os.stat_result) -> _Identity:
    return status.st_dev, status.st_ino


def _open_now() -> dict[int, tuple[os.stat_result, int]]:
    """Each descriptor's status, and its mode of access."""
    found = {}
    for fd, status in bystanders.open_descriptors().items():
        with suppress(OSError):
            found[fd] = status, fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
    return found


def _path_of(fd: int) -> str:
    return os.path.realpath(link_to(fd))


def _writable() -> dict[int, os.stat_result]:
    """The descriptors that lead out of the process, other than to its standard streams or to a terminal."""
    descriptors = _open_now()
    own = {_identity(status) for fd, (status, _) in descriptors.items() if fd <= 2}
    own |= {_identity(s) for s, mode in descriptors.values() if mode == os.O_RDONLY and stat.S_ISFIFO(s.st_mode)}
    return {
        fd: status
        for fd, (status, mode) in descriptors.items()
        if mode != os.O_RDONLY
        and stat.S_IFMT(status.st_mode)
        and _identity(status) not in own
        and not audit.is_harmless_device(_path_of(fd))
    }


def inherited() -> list[int]:
    """The descriptors that the process was started with, and can write to."""
    return [fd for fd in _writable() if os.get_inheritable(fd)]


def disconnect(fd: int, scratch: str) -> None:
    """Make a descriptor lead nowhere, even for native code. A file that can be read too is replaced by a copy."""
    is_file = False
    with suppress(OSError):
        is_file = stat.S_ISREG(_fstat(fd).st_mode) and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
    stand_in = os.open(os.path.join(scratch, f"descriptor-{fd}"), os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
    if is_file:
        size = 0
        while piece := os.pread(fd, 1 << 20, size):
            size += os.write(stand_in, piece)
        os.lseek(stand_in, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
    if stand_in != fd:
        os.dup2(stand_in, fd)
        os.close(stand_in)
    os.set_inheritable(fd, True)


def guard_process(run: Run, fds: list[int], stay_real: bool = True) -> None:
    """Tape the writes to the inherited `fds`, for a run that takes up the process."""
    if run.replaying:  # the recording's are there again, if their numbers are free
        taken = _open_now()
        missing = [fd for fd in run.facts(_FACTS).get("inherited", ()) if fd in range(3, 1024) and fd not in taken]
        for fd in [*missing, *(() if stay_real else fds)]:
            disconnect(fd, run.shadow)
        fds = [*fds, *missing]
    if fds:
        run.declare(_FACTS, "inherited", fds)
        run.state(Older).begin({fd: _Descriptor(_identity(_fstat(fd)), f"/dev/fd/{fd}", False) for fd in fds})


def guard_block(run: Run) -> None:
    found = {}
    for fd, status in _writable().items():
        identity, is_file, path = _identity(status), stat.S_ISREG(status.st_mode), _path_of(fd)
        name = left_open.get(identity) or run.paths.portable(path)
        is_nameless = is_file and not status.st_nlink and identity not in left_open
        if not (is_nameless or stat.S_ISSOCK(status.st_mode) or bystanders.is_throwaway(path)):
            found[fd] = _Descriptor(identity, "a pipe" if stat.S_ISFIFO(status.st_mode) else name, not is_file)
    older = run.state(Older)
    older.begin(found)
    for file in _objects_on(found):
        older.watch(file)


def _objects_on(descriptors: dict[int, _Descriptor]) -> list[Any]:
    """The file objects of each layer. Searching the heap is slow, so it is done only when the descriptors change."""
    global _searched, _found
    files = [reference() for reference in _found]
    wanted = {(fd, each.identity) for fd, each in descriptors.items()}
    if wanted and (not wanted <= _searched or any(number_of(file) is None for file in files)):
        kinds = (io.FileIO, io.TextIOWrapper, *_BUFFERS)
        files = [each for each in live_objects() if issubclass(type(each), kinds) and number_of(each) in descriptors]
        _searched, _found = wanted, [*map(weakref.ref, files)]
    return [file for file in files if number_of(file) in descriptors]


def watch(file: Any) -> None:
    """Show the runs each write to a file object, at once, until the last of them has ended."""
    if id(file) in _watched:
        return
    _watched[id(file)] = undo = ExitStack()
    if isinstance(file, io.TextIOWrapper):
        with suppress(OSError, ValueError):
            undo.callback(file.reconfigure, write_through=file.write_through)
            file.reconfigure(write_through=True)
        watch(file.buffer)
    elif isinstance(file, _BUFFERS):
        with suppress(OSError, ValueError, RuntimeError):
            file.flush()
        _override(file, "write", _flushing(file), undo)
        watch(file.raw)
    elif isinstance(file, io.FileIO):
        for op in ("write", "truncate"):
            _override(file, op, _diverted(file, op), undo)


def _override(file: Any, name: str, method: Callable[..., Any], undo: ExitStack) -> None:
    if (earlier := vars(file).get(name)) is None:
        undo.callback(vars(file).pop, name, None)
    else:
        undo.callback(setattr, file, name, earlier)
    setattr(file, name, method)


def _flushing(buffer: Any) -> Callable[[Any], Any]:
    """Make a `write` that flushes, since a buffer must not mix what a run wrote with what others did."""
    real = buffer.write

    def write(data: Any, /) -> Any:
        written = real(data)
        buffer.flush()
        if (lane := context.here()) is not None and (divergence := getattr(lane.run, "divergence", None)):
            raise divergence
        return written

    return write


def _diverted(raw: Any, op: str) -> Callable[..., Any]:
    """Tape a raw file's method. It raises no refusal: a buffer would keep the data, and deliver it after the replay."""
    real, fd = getattr(raw, op), raw.fileno()

    def diverted(value: Any = None, /) -> Any:
        if (lane := context.here()) is None:
            return _as_if_done(op, value) if _is_kept_from_a_bystander(fd) else real(value)
        try:
            return with_files(lane, change, fd, op, value, lambda: real(value))
        except (Divergence, bystanders.Refused):
            return _as_if_done(op, value)

    return diverted


def _as_if_done(op: str, value: Any) -> Any:
    return memoryview(value).nbytes if op == "write" else value


def _is_kept_from_a_bystander(fd: int) -> bool:
    """Whether a write by code that is in no run is to be left out. Only a library's own files are still written."""
    if not bystanders.is_sealed():
        return False
    if on_behalf.find("") is on_behalf.Caller.LOG:
        return True
    if is_the_projects := bystanders.is_sealed(libraries_too=False):
        bystanders.refuse(f"an attempt to write to {context.call_through(lambda: _path_of(fd))}")
    return is_the_projects


def change(lane: Lane, files: Files, fd: int, op: str, value: Any, really: Callable[[], T]) -> T:
    """Write to a descriptor that the run did not open, or truncate it."""
    older = lane.run.set_up().state(Older)
    if (descriptor := older.find(fd)) is None:
        return really()
    caller = on_behalf.find(descriptor.name)
    if descriptor.answers and on_behalf.is_program(caller):
        cure = or_a_boundary("open it inside the block")
        lane.run.uncaptured(f"a write to {descriptor.name} from before the block", cure)
        return really()
    result = _as_if_done(op, value)
    crossing = older.crossing(lane, files, descriptor.name) if on_behalf.is_program(caller) else None
    if files.is_real:
        with context.passthrough():
            result = really()
    if crossing is not None and (op != "write" or result):
        crossing.send(op, bytes(value)[:result] if op == "write" else value, lambda: None)
    return result  # type: ignore[no-any-return]


class Older:
    """The descriptors that one run found open."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.descriptors: dict[int, _Descriptor] = {}
        self._files: list[Any] = []
        self._crossings: dict[str, Crossing | None] = {}
        self._is_compared = not run.replaying or bool(run.facts(_FACTS).get("taped"))

    def begin(self, descriptors: dict[int, _Descriptor]) -> None:
        self.descriptors = descriptors
        self.run.declare(_FACTS, "taped", True)
        with _changing:
            _running.append(self)
        self.run.at_finish(self._finish)

    def find(self, fd: int) -> _Descriptor | None:
        if (found := self.descriptors.get(fd)) is not None:
            with suppress(OSError):
                return found if _identity(_fstat(fd)) == found.identity else None
        return None

    def crossing(self, lane: Lane, files: Files, name: str) -> Crossing | None:
        """Give the one step that holds all that goes to a file. None on a tape from before such writes were taped."""
        if name not in self._crossings:
            request: dict[str, Data] = {"op": "write", "path": name, "flags": ["append", "older"]}
            call = Call("file", f"append to {name}", request, True, not self._is_compared, files.is_real)
            try:
                crossing = lane.begin(call)
                crossing.answer("result", lambda: None, last=True)
                self._crossings[name] = crossing
            except NotOnTape:
                self._crossings[name] = None
        return self._crossings[name]

    def watch(self, file: Any) -> None:
        with context.passthrough(), _changing:
            watch(file)
        self._files.append(file)

    def _finish(self) -> None:
        global _has_replayed
        _has_replayed |= self.run.replaying
        for file in self._files:  # a method that was looked up before the run began does not flush
            with suppress(OSError, ValueError, RuntimeError):
                file.flush()
        self._files.clear()
        self._crossings.clear()
        with context.passthrough(), _changing:
            _running.remove(self)
            while _watched and not (_running or _has_replayed):
                with suppress(OSError, ValueError):  # it has been closed
                    _watched.popitem()[1].close()
