"""The watcher's process, and what it does alike in a recording and in a replay.

It is a clone of the program's process, made before the filter. It tells the program what it saw through a file of
JSON lines, and the two share a few numbers in memory.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import ctypes
import gc
import json
import mmap
import os
import posix
import select
import struct
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from dejarun._engine import context
from dejarun._engine.culprits import Frame, with_maker
from dejarun._engine.paths import PACKAGE, STDLIB
from dejarun._native import kernel
from dejarun._native.kernel import Notice, Syscall
from dejarun._native.places import Places
from dejarun._native.stacks import Layout, Stacks, Thread

# The numbers that are shared. The watcher writes the first two, and the program the others.
TOLD, BROKEN, TOOLS_BEGUN, LIVE_TOOLS, FORKED, ENDED, FENCED, AWAITED = range(8)
_AT_SYMLINK_NOFOLLOW = 0x100
_ANY_CHILD = 0x40000000  # `__WALL`: a clone is no ordinary child
# Code of the standard library and of dejarun that calls whatever it is given, or a database written in C.
_CALLS_OTHERS = (
    "/concurrent/", "/threading.py", "/asyncio/events.py", "/dbm/", "/shelve.py", "/functools.py", "/contextlib.py",
    "/function_kinds.py", "/threads.py", "/loops.py",
)  # fmt: skip
_FUNCTION_BOUNDARIES = f"{PACKAGE}/_boundaries/functions/marked.py"
_MOST_SUCCESSORS = 8
_RESOLVERS = ("/var/run/nscd/", "/run/nscd/", "/run/systemd/", "/var/lib/sss/")
_exit, _read, _write = os._exit, posix.read, posix.write


class Caller(NamedTuple):
    """The Python thread for which native code made a call. With none, it was a worker that nobody waits for."""

    thread: Thread | None


class FileCall(NamedTuple):
    """`paths` are absolute, and otherwise as they were given. `flags` are those of an `open`."""

    op: str
    paths: list[str]
    flags: int
    follows: bool

    @property
    def writes(self) -> bool:
        return bool(self.flags & kernel.CHANGES_A_FILE) if self.op == "open" else self.op not in ("stat", "readlink")


@lru_cache(maxsize=4096)
def _is_pythons(file: str) -> bool:
    """Whether a system call that is made directly under code of this file is the interpreter's own."""
    is_standard = file.startswith((STDLIB + "/", "<frozen ")) and "-packages/" not in file
    return (is_standard or file.startswith(PACKAGE + "/")) and not any(part in file for part in _CALLS_OTHERS)


def _let_go_on(_: Notice) -> None:
    pass


class Watcher(ABC):
    """The watcher. Make it in the program's process, and call `start` while that has no other thread."""

    replays: bool

    def __init__(self, folder: str, places: Places) -> None:
        self.folder, self.places = folder, places
        page = memoryview(mmap.mmap(-1, 4096))  # the program and the watcher both see it
        self.shared, self.latest_notice = page[:64].cast("q"), page[64:144]
        self.pid = posix.getpid()
        self.memory = kernel.Memory(self.pid)
        self.stacks = Stacks(self.memory, Layout(self.memory))
        self.calls = kernel.watched(self.replays)
        self._told: set[object] = set()
        self._traced: dict[object, list[Frame]] = {}  # reading other threads' stacks is slow

    # Starting

    def start(self, before_the_filter: Callable[[], object]) -> None:
        """Clone the watcher, and put the filter on this thread. After an `OSError` there is no filter."""
        (from_program, to_watcher), (from_watcher, to_program) = os.pipe(), os.pipe()
        listener = None
        try:
            if (child := kernel.clone()) == 0:
                self._become(from_program, to_program)
            if not self.replays:
                os.waitpid(child, _ANY_CHILD)

            def hear() -> int:
                if not select.select([from_watcher], [], [], 30)[0]:
                    raise OSError("the watcher did not start")
                return int.from_bytes(_read(from_watcher, 4))

            def say(number: int) -> None:
                _write(to_watcher, number.to_bytes(4, signed=True))

            if not (watcher := hear()):
                raise OSError("no process could be started")
            with suppress(OSError):
                kernel.let_read_memory(watcher)
            say(1)
            if not hear():
                raise OSError("this system does not let one process read another's memory")
            try:
                before_the_filter()
                listener = kernel.listen(self.calls)
            finally:
                say(-1 if listener is None else listener)
                hear()
        finally:
            for fd in (from_program, to_watcher, from_watcher, to_program, listener):
                if fd is not None:
                    os.close(fd)

    def _become(self, from_program: int, to_program: int) -> NoReturn:
        """A replay's watcher is one process. A recording's has a keeper, and is an orphan, so that the program cannot
        end it along with its children. Until the listener exists, they all share the program's descriptors."""

        def say(number: int) -> None:
            _write(to_program, number.to_bytes(4))

        def hear() -> int:
            ready = select.select([from_program], [], [], 30)[0]
            return int.from_bytes(_read(from_program, 4), signed=True) if ready else _exit(0)

        try:
            gc.disable()
            sys.settrace(None)
            sys.setprofile(None)
            context.PASSTHROUGH.set(True)
            _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
            try:
                if not self.replays and kernel.clone():
                    _exit(0)
                os.setsid()
            except OSError:
                say(0)
                raise
            say(posix.getpid())
            hear()
            try:
                self.memory.read(id(self), 8)
            except OSError:
                say(0)
                raise
            say(1)
            fd = hear()
            kernel.stop_sharing_descriptors()
            say(1)
            if fd >= 0:
                self._guard(kernel.Listener(fd, self.latest_notice))
        finally:
            _exit(0)

    def _guard(self, listener: kernel.Listener) -> None:
        """Serve the listener. If a recording's watcher dies, let all calls go on: with no listener they fail."""
        self.listener = listener
        with suppress(Exception):
            os.closerange(0, listener.fd)
            # A Python that was built without `close_range`, as conda's is, tries every number of the range.
            os.closerange(listener.fd + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
            kernel.name_process(b"native-watcher" if self.replays else b"native-keeper")  # so one name never ends both
            os.chdir("/")
            listener.prefer_one_core()
        if self.replays:
            return self._serve(self._decide)
        decide: Callable[[Notice], int | None] = self._decide
        for _ in range(_MOST_SUCCESSORS):
            with suppress(Exception):
                if (child := kernel.clone()) == 0:
                    try:
                        with suppress(OSError):
                            kernel.name_process(b"native-watcher")
                        self._serve(decide)
                        _exit(0)
                    finally:
                        _exit(1)
                if os.waitpid(child, _ANY_CHILD)[1] == 0:
                    return
            self.shared[BROKEN], decide = 1, _let_go_on
            with suppress(OSError):
                listener.answer(listener.latest(), None)
        self._serve(_let_go_on)

    def _serve(self, decide: Callable[[Notice], int | None]) -> None:
        """Answer calls until no process has the filter any more."""
        waiting = select.poll()
        waiting.register(self.listener.fd, select.POLLIN)
        while waiting.poll()[0][1] & select.POLLIN:
            with suppress(OSError):  # the caller was interrupted, or has gone
                notice = self.listener.receive()
                self.listener.answer(notice, decide(notice))

    # One call

    def _decide(self, notice: Notice) -> int | None:
        if self.shared[ENDED] and not self.replays:  # a daemon or a finalizer goes on
            return None
        shape = self.calls[notice.number]
        try:
            if not kernel.is_thread_of(self.pid, notice.thread):
                return self.on_child(notice, shape)
            if not shape.paths or shape.op in ("execute", "attributes"):
                return self.on_other(notice, shape)
            try:
                call = self.file_call(notice, shape)
            except (FileNotFoundError, NotADirectoryError):  # the kernel will find the same fault
                return None
            return self.on_file(notice, shape, call)
        except Exception as error:
            if getattr(error, "errno", None) not in (3, 14):  # the program has ended, or passed a bad address
                self.shared[BROKEN] = 1
                with suppress(OSError):
                    self.tell(None, "broken", repr(error))
            return -13 if self.replays else None

    def file_call(self, notice: Notice, shape: Syscall) -> FileCall:
        args, op = notice.args, shape.op
        flags = 0 if shape.flags is None else args[shape.flags]
        if op == "openat2":
            op, flags = "open", self.stacks.words(flags, 1)[0]
        elif op == "creat":
            op, flags = "open", os.O_CREAT | os.O_WRONLY | os.O_TRUNC
        if op == "open":
            follows = not flags & os.O_NOFOLLOW
        else:
            follows = op in ("stat", "truncate") and not flags & _AT_SYMLINK_NOFOLLOW
        paths = []
        for folder, at in shape.paths:
            if not (path := self.memory.text(args[at])):
                raise FileNotFoundError
            if not path.startswith("/"):
                fd = kernel.AT_FDCWD if folder is None else ctypes.c_int(args[folder]).value
                path = f"{self.path_of(notice.thread, fd)}/{path}"
                if not path.startswith("/"):
                    raise NotADirectoryError
            paths.append(path)
        return FileCall("stat" if op == "lstat" else op, paths, flags & 0x7FFFFFFF if op == "open" else 0, follows)

    @staticmethod
    def path_of(thread: int, fd: int) -> str:
        return os.readlink(f"/proc/{thread}/" + ("cwd" if fd == kernel.AT_FDCWD else f"fd/{fd}"))

    def native_caller(self, thread_id: int) -> Caller | None:
        """None if the call is Python's own, or is made in `passthrough`."""
        for _ in range(3):  # threads may end as they are listed
            with suppress(OSError, struct.error):
                thread = self.stacks.find(thread_id)
                if thread is not None and (file := thread.innermost_file()) is not None:
                    return None if _is_pythons(file) or thread.is_passing_through() else Caller(thread)
                if thread_id == self.pid:  # the interpreter is opening the script, or is being torn down
                    return Caller(None) if self.shared[ENDED] else None
                break
        return self._waiting_caller()

    def _waiting_caller(self) -> Caller | None:
        """Find whom a native worker serves: a Python thread in native code too, and not in Python's own wait."""
        is_live, found = self.shared[AWAITED] > 0, None
        with suppress(OSError, struct.error):
            for thread in self.stacks.threads():
                with suppress(OSError, struct.error):
                    file = thread.innermost_file()
                    if file is None or _is_pythons(file) or file.startswith((STDLIB + "/threading", STDLIB + "/conc")):
                        continue
                    if thread.is_passing_through():
                        is_live |= _FUNCTION_BOUNDARIES in thread.files()
                    elif found is None:
                        found = thread
        return None if is_live and found is None else Caller(found)

    def address(self, notice: Notice, shape: Syscall) -> str | None:
        """What a socket is being addressed to, in words. None for what only asks the system about itself."""
        pointer, size = notice.args[1:3] if shape.op == "connect" else notice.args[4:6]
        if shape.op == "sendmsg":  # the first two fields of its header
            pointer, size = self.stacks.words(notice.args[1], 2)
            if not pointer:
                return None
        data = self.memory.read(pointer, min(size & 0xFFFFFFFF, 128)).ljust(24, b"\0")
        family, port = int.from_bytes(data[:2], sys.byteorder), int.from_bytes(data[2:4])
        if family == _socket.AF_UNIX:
            name = os.fsdecode(b"@" + data[3:].rstrip(b"\0") if data[2] == 0 else data[2:].partition(b"\0")[0])
            return None if name.startswith(_RESOLVERS) else f"a connection to {name}"
        if family not in (_socket.AF_INET, _socket.AF_INET6):
            return None
        if port == 53:
            return "a DNS look-up"
        if shape.op == "connect" and not self.is_tcp(notice):
            return None if port in (0, 80, 443) else "a datagram socket"  # `getaddrinfo` sorts its results so
        host = _socket.inet_ntop(family, data[4:8] if family == _socket.AF_INET else data[8:24])
        return f"a {'connection' if shape.op == 'connect' else 'datagram'} to {host}:{port}"

    @staticmethod
    def is_tcp(notice: Notice) -> bool:
        with suppress(OSError):
            fd = notice.args[0] & 0xFFFFFFFF
            return os.getxattr(f"/proc/{notice.thread}/fd/{fd}", "system.sockprotoname").startswith(b"TCP")
        return True

    @staticmethod
    def serves_a_boundary(thread: int) -> bool:
        """Whether this is a worker of gRPC, ZeroMQ or Kafka. Each use of those is seen at their Python surface."""
        with suppress(OSError), open(f"/proc/{thread}/comm", "rb") as name:
            return name.read().startswith((b"event_engine", b"grpc", b"ZMQbg", b"rdk:"))
        return False

    def tell(self, caller: Caller | None, event: str, what: str, **fields: Any) -> None:
        """Tell the program, once for each thread and tool call."""
        thread = caller and caller.thread
        key = (self.shared[TOOLS_BEGUN], thread and thread.id, event, what)
        if event in ("used", "live", "refused"):
            if key in self._told:
                return
            self._told.add(key)
        frames: list[Frame] = []
        if thread:
            with suppress(OSError, ValueError, struct.error):
                frames = thread.frames()
                if event in ("uncaptured", "uncopied", "refused"):
                    if (place := (what, *frames)) not in self._traced:
                        self._traced[place] = with_maker(frames, self._frames_of_each_thread())
                    frames = self._traced[place]
        message = {"event": event, "what": what, "thread": thread and thread.id, "frames": frames, **fields}
        with open(os.path.join(self.folder, "events"), "ab") as file:
            file.write(json.dumps(message).encode() + b"\n")
            file.flush()
            self.shared[TOLD] = file.tell()

    def events(self, start: int, end: int) -> list[dict[str, Any]]:
        """In the program: read what was told between two values of `TOLD`."""
        with open(os.path.join(self.folder, "events"), "rb") as file:
            lines = os.pread(file.fileno(), end - start, start).splitlines()
        return [event | {"frames": [Frame(*frame) for frame in event["frames"]]} for event in map(json.loads, lines)]

    def publish(self, name: str, data: object) -> None:
        """In the program: replace one of the files that the watcher reads."""
        with open(draft := os.path.join(self.folder, f"{name}.new"), "w") as file:
            json.dump(data, file)
        os.replace(draft, os.path.join(self.folder, name))

    def _frames_of_each_thread(self) -> Iterator[list[Frame]]:
        for thread in self.stacks.threads():
            yield from self.stacks.readings(thread.id)

    @abstractmethod
    def on_file(self, notice: Notice, shape: Syscall, call: FileCall) -> int | None:
        """Gives the call's result, which is negative for an error, or None to let the call go on."""

    @abstractmethod
    def on_other(self, notice: Notice, shape: Syscall) -> int | None:
        """As `on_file`, for sockets, programs and a file's attributes."""

    @abstractmethod
    def on_child(self, notice: Notice, shape: Syscall) -> int | None:
        """As `on_file`, for any call of another process that has inherited the filter."""
