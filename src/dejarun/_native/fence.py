"""The watcher of a process that outlives its replays, as one with blocks or marked tests does.

Landlock cannot be lifted, and a block may use a store that is open already, which must never be half a copy. So this
watcher makes no copies. While a replay runs it refuses what native code would change or send, and otherwise it lets
every call go on.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import errno
import gc
import json
import os
import posix
import re
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NoReturn

from dejarun._engine import callers
from dejarun._engine.culprits import Frame
from dejarun._engine.paths import is_within
from dejarun._native import kernel
from dejarun._native.kernel import Notice, Syscall
from dejarun._native.watcher import FENCED, Caller, FileCall, Watcher

_REFUSED = -errno.EACCES
_SCRATCH = re.compile(r"/dejarun-[0-9a-f]{16}/|/__pycache__(/|$)")
_OWN_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(dev|proc/self)/fd/[12]")
_VERBS = {"open": "write to", "mkdir": "make the folder", "symlink": "make the link", "attributes": "change"}
_START_TIMEOUT = 30.0  # seconds


def _being_imported(stack: list[Frame]) -> list[str]:
    """The files of the modules whose top level is running, innermost first."""
    main = getattr(sys.modules["__main__"], "__file__", None)
    return [os.path.realpath(file) for file, function, _ in stack if function == "<module>" and file != main]


class Fence(Watcher):
    replays = False  # as in a recording, the program must go on if the watcher fails

    def raise_(self, on_all_threads: bool, spared: list[int], before_the_filter: Callable[[], object]) -> None:
        """As `start`, for a process that may have other threads. Writes to the descriptors `spared` are not watched."""
        self.calls = kernel.effects()
        self._children: set[int] = set()  # that may go on
        ours, theirs = _socket.socketpair()
        with closing(ours), closing(theirs):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)
                if (child := posix.fork()) == 0:
                    self._wait_for_listener(theirs)
            theirs.close()
            with suppress(ChildProcessError):
                posix.waitpid(child, 0)
            ours.settimeout(_START_TIMEOUT)
            with suppress(OSError):
                kernel.let_read_memory(int.from_bytes(ours.recv(4)))
            ours.send(b"?")
            if not ours.recv(1):
                raise OSError("this system does not let one process read another's memory")
            before_the_filter()
            listener = kernel.listen_for_effects(spared, ours.fileno(), on_all_threads)
            try:
                ours.sendmsg([b"!"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.to_bytes(4, sys.byteorder))])
            finally:
                posix.close(listener)

    def _wait_for_listener(self, line: _socket.socket) -> NoReturn:
        try:
            gc.disable()
            sys.settrace(None)
            sys.setprofile(None)
            setattr(threading.Thread, "start", lambda _: None)  # noqa: B010 - a library's fork handler may call it
            _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
            if posix.fork() == 0:
                posix.setsid()
                line.settimeout(_START_TIMEOUT)
                line.send(posix.getpid().to_bytes(4))
                line.recv(1)
                self.memory.read(id(self), 8)
                line.send(b"!")
                handed = line.recvmsg(1, _socket.CMSG_SPACE(4))[1][0][2]
                self._guard(kernel.Listener(int.from_bytes(handed[:4], sys.byteorder), self.latest_notice))
        finally:
            posix._exit(0)

    def _decide(self, notice: Notice) -> int | None:
        return super()._decide(notice) if self.shared[FENCED] else None

    def _culprit(self, thread: int) -> Caller | None:
        """The native caller, unless it is a library's own Python thread, as that of a notebook's history is."""
        caller = self.native_caller(thread)
        if caller is None or caller.thread is None or caller.thread.id != thread:
            return caller
        files = (file for file in caller.thread.files() if not file.startswith("<"))
        return caller if any(callers.owner_of(os.path.abspath(file)) == callers.USER for file in files) else None

    def _refuse(self, notice: Notice, what: str, path: str = "") -> int | None:
        if (caller := self._culprit(notice.thread)) is None or self._may_import(caller, path):
            return None
        self.tell(caller, "cache" if self.places.is_a_cache(path) else "fenced", what)
        return _REFUSED

    def _may_import(self, caller: Caller, path: str = "") -> bool:
        """While pytest collects, only what an import of the project's asks for is refused, and not for unmarked tests.

        Args:
            path: The file that would be changed, or the name that `/proc` gives an older socket.
        """
        if not (shared := self._told_of("imports")):
            return False
        if path.startswith("socket:") or self.places.is_a_cache(path):
            return True
        if path and any(is_within(path, allowed) for allowed in self._told_of("imports may write")):
            return True
        stack = caller.thread.frames() if caller.thread else []
        modules = _being_imported(stack)
        if path and not modules and (main := self.stacks.find(self.pid)):  # a store's worker, which an import waits for
            modules = _being_imported(main.frames())
        is_the_projects = modules and callers.owner_of(modules[0]) == callers.USER
        is_judged_in_python = any("/psycopg" in frame.file or "/postgres/" in frame.file for frame in stack[:1])
        return not is_the_projects or is_judged_in_python or any(module in shared for module in modules)

    def _is_harmless(self, path: str) -> bool:
        is_a_device = path.startswith(("/dev/", "/proc/")) and not self.places.is_state(path)
        if is_a_device or _SCRATCH.search(path) or (path.endswith(".lock") and self.places.is_a_cache(path)):
            return True
        return any(is_within(path, folder) for folder in self._told_of("throwaway"))

    def _told_of(self, name: str) -> list[str]:
        """A list that the program keeps up to date."""
        with open(os.path.join(self.folder, name), "rb") as file:
            return list(json.load(file))

    def on_file(self, notice: Notice, shape: Syscall, call: FileCall) -> int | None:
        if not call.writes or call.flags & os.O_TMPFILE == os.O_TMPFILE:
            return None
        if call.op == "mkdir" and self._told_of("imports"):  # an import may make a folder, as it may in Python
            return None
        for given in call.paths:
            parent, name = os.path.split(given.rstrip("/"))
            path = os.path.realpath(given) if call.follows else os.path.join(os.path.realpath(parent), name)
            is_idle = os.path.lexists(path) if call.op == "mkdir" else call.op == "remove" and not os.path.lexists(path)
            if not (is_idle or _OWN_DESCRIPTOR.fullmatch(given) or self._is_harmless(path)):
                return self._refuse(notice, f"an attempt to {_VERBS.get(call.op, call.op)} {path}", path)
        return None

    def on_other(self, notice: Notice, shape: Syscall) -> int | None:
        if shape.op == "execute":
            return self._refuse(notice, "a new program")
        if shape.op == "attributes" and notice.args[shape.paths[0][1]]:
            try:
                return self.on_file(notice, shape, self.file_call(notice, shape))
            except (FileNotFoundError, NotADirectoryError):
                return None
        if shape.op != "write" and shape.op != "attributes" and not self.serves_a_boundary(notice.thread):
            has_address = shape.op != "sendto" or notice.args[4]
            what = self.address(notice, shape) if has_address else None
            if what is not None:
                return None if what == "a DNS look-up" else self._refuse(notice, what)
        return None if shape.op == "connect" else self._on_descriptor(notice)

    def _on_descriptor(self, notice: Notice) -> int | None:
        """Judge a use of a descriptor, which a store or a client may have opened long before the replay."""
        try:
            target = self.path_of(notice.thread, notice.args[0] & 0xFFFFFFFF)
            streams = [self.path_of(notice.thread, fd) for fd in (1, 2)]
        except OSError:
            return None
        if target.startswith("socket:"):
            is_connected = self.is_tcp(notice) or (target in self._told_of("connections") and target not in streams)
            if not is_connected or self.serves_a_boundary(notice.thread):
                return None
            answer = self._refuse(notice, "a use of a connection from before the replay", target)
            if answer is not None:
                self._end_reading(notice.args[0] & 0xFFFFFFFF)
            return answer
        if not target.startswith("/") or target.endswith(" (deleted)") or target in streams:
            return None
        return None if self._is_harmless(target) else self._refuse(notice, f"an attempt to write to {target}", target)

    def _end_reading(self, fd: int) -> None:
        """Shut a socket for reading, or libpq would wait for ever for the reply to what it could not send."""
        with suppress(OSError), closing(_socket.socket(fileno=kernel.copy_descriptor(self.pid, fd))) as sock:
            sock.shutdown(_socket.SHUT_RD)

    def on_child(self, notice: Notice, shape: Syscall) -> int | None:
        if shape.op != "execute" or notice.thread in self._children:
            return None
        with open(f"/proc/{notice.thread}/stat", "rb") as status:
            parent = int(status.read().rpartition(b")")[2].split()[1])
        if parent == self.pid and (caller := self._waiting_caller()) and caller.thread and not self._may_import(caller):
            self.tell(caller, "fenced", "a new process")
            return _REFUSED
        self._children.add(notice.thread)
        return None
