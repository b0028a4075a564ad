"""The system calls that are watched, and the seccomp listener that reports them. See `man 2 seccomp_unotify`."""

import ctypes
import errno
import os
import struct
from typing import NamedTuple

from dejarun._seal import kernel

# The kernel ignores the folder's descriptor beside an absolute path. This one makes the filter let the call pass.
UNWATCHED = 0x7E57AB1E
AT_FDCWD = -100
_AT_EMPTY_PATH = 0x1000
_RECEIVE, _SEND, _ADD_FD, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_NEW_LISTENER, _WAIT_KILLABLE = 1 << 3, 1 << 5
_ALL_THREADS = 1 << 0 | 1 << 4
_PR_SET_NAME, _PR_SET_NO_NEW_PRIVS, _PR_SET_PTRACER = 15, 38, 0x59616D61
_PIDFD_OPEN, _PIDFD_GETFD = 434, 438  # the same on every architecture
_CLONE_FILES = 0x400
_PAGE = 4096


class Syscall(NamedTuple):
    """The shape of one system call. All numbers are positions among its arguments.

    Attributes:
        op: What it does, in a word.
        paths: Each path, with the descriptor of the folder that it is relative to, if the call has one.
        flags: Where the flags of an `open` are, or those that may say not to follow a link.
        result: Where a buffer for the result is, and its size in bytes.
    """

    op: str
    paths: tuple[tuple[int | None, int], ...] = ()
    flags: int | None = None
    result: tuple[int, int] | None = None


_X86 = os.uname().machine == "x86_64"
_PLAIN, _AT, _TWO, _TWO_AT = ((None, 0),), ((0, 1),), ((None, 0), (None, 1)), ((0, 1), (2, 3))
# The numbers on x86_64 and on aarch64, which lacks the older forms.
_NUMBERED = [
    (2, None, Syscall("open", _PLAIN, 1)),
    (85, None, Syscall("creat", _PLAIN)),
    (257, 56, Syscall("open", _AT, 2)),
    (437, 437, Syscall("openat2", _AT, 2)),
    (4, None, Syscall("stat", _PLAIN, None, (1, 144))),
    (6, None, Syscall("lstat", _PLAIN, None, (1, 144))),
    (262, 79, Syscall("stat", _AT, 3, (2, 144 if _X86 else 128))),
    (332, 291, Syscall("stat", _AT, 2, (4, 256))),
    (137, 43, Syscall("stat", _PLAIN, None, (1, 120))),
    (21, None, Syscall("stat", _PLAIN)),
    (269, 48, Syscall("stat", _AT)),
    (439, 439, Syscall("stat", _AT, 3)),
    (89, None, Syscall("readlink", _PLAIN)),
    (267, 78, Syscall("readlink", _AT)),
    (76, 45, Syscall("truncate", _PLAIN)),
    (83, None, Syscall("mkdir", _PLAIN)),
    (258, 34, Syscall("mkdir", _AT)),
    (84, None, Syscall("remove", _PLAIN)),
    (87, None, Syscall("remove", _PLAIN)),
    (263, 35, Syscall("remove", _AT)),
    (82, None, Syscall("rename", _TWO)),
    (264, 38, Syscall("rename", _TWO_AT)),
    (316, 276, Syscall("rename", _TWO_AT)),
    (86, None, Syscall("link", _TWO)),
    (265, 37, Syscall("link", _TWO_AT)),
    (88, None, Syscall("symlink", ((None, 1),))),
    (266, 36, Syscall("symlink", ((1, 2),))),
    (42, 203, Syscall("connect")),
    (44, 206, Syscall("sendto")),
    (59, 221, Syscall("execute", _PLAIN)),
    *((number, None, Syscall("attributes", _PLAIN)) for number in (90, 132, 235)),  # the mode, and the times
    *((*pair, Syscall("attributes", _AT)) for pair in ((268, 53), (280, 88))),
]
# Only a replay asks about these: the seal refuses them, and the watcher says so.
_NUMBERED_IN_A_REPLAY = [
    (46, 211, Syscall("sendmsg")),
    (307, 269, Syscall("sendmsg")),
    (50, 201, Syscall("listen")),
    (322, 281, Syscall("execute", _AT)),
    *((number, None, Syscall("attributes", _PLAIN)) for number in (92, 94, 188, 189, 197, 198)),
    *((None, number, Syscall("attributes", _PLAIN)) for number in (5, 6, 14, 15)),
    *((*pair, Syscall("attributes", _AT)) for pair in ((260, 54), (261, None), (452, 452))),
    *((*pair, Syscall("attributes")) for pair in ((91, 52), (93, 55), (190, 7), (199, 16))),
]
# Only the fence of blocks asks about these: each form of `write`, and `sendfile`, `ftruncate` and `fallocate`.
_WRITING = (1, 18, 20, 296, 328, 40, 77, 285) if _X86 else (64, 68, 66, 70, 287, 71, 46, 47)
_CLONE, _SECCOMP, _TGKILL, _READ, _WRITE = (56, 317, 234, 310, 311) if _X86 else (220, 277, 131, 270, 271)

_libc = ctypes.PyDLL(None, use_errno=True)  # keeps the GIL, as a `clone` must
_syscall = _libc.syscall
_syscall.restype, _syscall.argtypes = ctypes.c_long, [ctypes.c_long] * 7
_IOCTL, _PRCTL, _UNSHARE = (16, 157, 272) if _X86 else (29, 167, 97)


def call(number: int, *args: int) -> int:
    """Make a system call. Raises `OSError`."""
    result: int = _syscall(number, *args, *(0,) * (6 - len(args)))
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


class Buffer:
    """Memory whose address can be passed to a system call."""

    def __init__(self, content: bytes | int) -> None:
        self.data = ctypes.create_string_buffer(content)
        self.address = ctypes.addressof(self.data)


def watched(replay: bool) -> dict[int, Syscall]:
    rows = [*_NUMBERED, *(_NUMBERED_IN_A_REPLAY if replay else ())]
    return {number: shape for x86, arm, shape in rows if (number := x86 if _X86 else arm) is not None}


_Instruction = tuple[int, int, int, int]
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _ANSWER = 0x20, 0x15, 0x45, 0x06
_ALLOW, _ASK = (_ANSWER, 0, 0, 0x7FFF0000), (_ANSWER, 0, 0, kernel.ASK_THE_WATCHER)
CHANGES_A_FILE = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC  # of the flags of `open`


def _argument(n: int, high: bool = False) -> _Instruction:
    return _LOAD, 0, 0, 16 + 8 * n + 4 * high


def _program(exceptions: dict[int, list[_Instruction]], first: list[_Instruction]) -> bytes:
    """A BPF program that asks the watcher about each of these calls, unless the call's own instructions allow it."""
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, 0xC000003E if _X86 else 0xC00000B7), _ALLOW, (_LOAD, 0, 0, 0)]
    program += first
    for number, block in exceptions.items():
        program += [(_IF_EQUAL, 0, len(block) + 1, number), *block, _ASK]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, _ALLOW])


def listen(calls: dict[int, Syscall]) -> int:
    """Put a filter on this thread and on all that it starts, for good. Returns the descriptor of its listener."""
    first = []
    if any(shape.op == "sendmsg" for shape in calls.values()):  # a replay. A ring makes calls that no filter sees
        first = [(_IF_EQUAL, 0, 1, kernel.IO_URING_SETUP), (_ANSWER, 0, 0, 0x00050000 | errno.ENOSYS)]
    exceptions = {}
    for number, shape in calls.items():
        block = []
        if shape.paths == _AT and shape.op in ("open", "stat"):
            block += [_argument(0), (_IF_EQUAL, 0, 1, UNWATCHED), _ALLOW]
        if shape.op == "stat" and shape.flags is not None:  # this is how the C library spells `fstat`
            block += [_argument(shape.flags), (_IF_ANY_BIT, 0, 1, _AT_EMPTY_PATH), _ALLOW]
        if shape.op == "sendto":  # with no address, it is a `send` on a connection
            block += [_argument(4), (_IF_EQUAL, 0, 3, 0), _argument(4, high=True), (_IF_EQUAL, 0, 1, 0), _ALLOW]
        exceptions[number] = block
    return _install(_program(exceptions, first), _NEW_LISTENER)


def copy_descriptor(pid: int, fd: int) -> int:
    """A descriptor of this process for what another has open."""
    process = call(_PIDFD_OPEN, pid, 0)
    try:
        return call(_PIDFD_GETFD, process, fd, 0)
    finally:
        os.close(process)


def effects() -> dict[int, Syscall]:
    """The calls by which a process changes or sends something."""
    idle = ("stat", "lstat", "readlink", "listen")
    calls = {
        number: shape
        for number, shape in watched(replay=True).items()
        if shape.op not in idle and (shape.paths or shape.op != "attributes")
    }
    return calls | dict.fromkeys(_WRITING, Syscall("write"))


def listen_for_effects(spared: list[int], handing_over: int, on_all_threads: bool) -> int:
    """As `listen`, for `effects`. Opening a file to read it, and writing to a descriptor in `spared`, simply pass.

    Args:
        handing_over: The socket on which the listener will be sent to the watcher, which cannot answer before that.
    """
    exceptions = {}
    for number, shape in effects().items():
        block = []
        if shape.op == "open" and shape.flags is not None:
            block = [_argument(shape.flags), (_IF_ANY_BIT, 1, 0, CHANGES_A_FILE), _ALLOW]
        elif shape.op in ("write", "sendmsg"):
            fds = spared[:32] if shape.op == "write" else [handing_over]
            block = [_argument(0), *(each for fd in fds for each in ((_IF_EQUAL, 0, 1, fd), _ALLOW))]
        exceptions[number] = block
    return _install(_program(exceptions, []), _NEW_LISTENER | (_ALL_THREADS if on_all_threads else 0))


def _install(code: bytes, flags: int) -> int:
    program = Buffer(code)
    header = Buffer(struct.pack("HP", len(code) // 8, program.address))

    def install() -> int:
        try:
            return call(_SECCOMP, 1, flags | _WAIT_KILLABLE, header.address)
        except OSError:  # before Linux 5.19
            return call(_SECCOMP, 1, flags, header.address)

    try:
        return install()
    except PermissionError:  # only root may do without this
        call(_PRCTL, _PR_SET_NO_NEW_PRIVS, 1)
        return install()


def clone() -> int:
    """As `fork`, but the child shares our descriptors, runs no fork handlers, and is invisible to `wait`."""
    return call(_CLONE, _CLONE_FILES)


def stop_sharing_descriptors() -> None:
    call(_UNSHARE, _CLONE_FILES)


def let_read_memory(pid: int) -> None:
    """Yama, where it is in force, would allow that only to our ancestors. Elsewhere this raises `OSError`."""
    call(_PRCTL, _PR_SET_PTRACER, pid)


def name_process(name: bytes) -> None:
    text = Buffer(name)
    call(_PRCTL, _PR_SET_NAME, text.address)


def is_thread_of(pid: int, thread: int) -> bool:
    try:
        return call(_TGKILL, pid, thread, 0) == 0
    except OSError:
        return False


class Memory:
    """Another process's memory."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._local = Buffer(_PAGE)
        self._vectors = (ctypes.c_uint64 * 4)()
        self._address = ctypes.addressof(self._vectors)

    def _move(self, number: int, local: Buffer, address: int, size: int) -> int:
        self._vectors[:] = [local.address, size, address, size]
        return call(number, self._pid, self._address, 1, self._address + 16, 1)

    def read(self, address: int, size: int) -> bytes:
        """May give less, where the memory ends."""
        local = self._local if size <= _PAGE else Buffer(size)
        return local.data[: self._move(_READ, local, address, size)]  # type: ignore[return-value]

    def text(self, address: int) -> str:
        """A string that ends with a zero."""
        data = self.read(address, 256)
        return os.fsdecode((data if b"\0" in data else self.read(address, _PAGE)).partition(b"\0")[0])

    def write(self, address: int, data: bytes) -> None:
        self._move(_WRITE, Buffer(data), address, len(data))


class Notice(NamedTuple):
    """A system call that waits for an answer."""

    id: int
    thread: int
    number: int
    args: tuple[int, ...]


class Listener:
    def __init__(self, fd: int, latest: memoryview) -> None:
        """`latest` is 80 bytes that take each notice. They are shared, so that a successor can answer the last."""
        self.fd, self._latest = fd, latest
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(latest))
        self._answer = Buffer(24)

    def prefer_one_core(self) -> None:
        """Makes an answer several times faster. Before Linux 6.6 this raises `OSError`."""
        call(_IOCTL, self.fd, _SET_FLAGS, 1)

    def receive(self) -> Notice:
        """Raises `OSError` if the call was interrupted meanwhile."""
        self._latest[:] = bytes(80)
        call(_IOCTL, self.fd, _RECEIVE, self._address)
        return self.latest()

    def latest(self) -> Notice:
        id, thread, _, number, _, _, *args = struct.unpack("QIIiIQ6Q", self._latest)
        return Notice(id, thread, number, tuple(args))

    def answer(self, notice: Notice, result: int | None) -> None:
        """With None the call goes on as it was made. A negative result is an error's number."""
        fields = (0, 0, 1) if result is None else (max(result, 0), min(result, 0), 0)
        struct.pack_into("QqiI", self._answer.data, 0, notice.id, *fields)
        call(_IOCTL, self.fd, _SEND, self._answer.address)

    def give(self, notice: Notice, fd: int, flags: int) -> int:
        """Give the caller a copy of one of our descriptors. Returns its number there."""
        request = Buffer(struct.pack("QIIII", notice.id, 0, fd, 0, flags & os.O_CLOEXEC))
        return call(_IOCTL, self.fd, _ADD_FD, request.address)
