"""The kernel's part of the seal, which also stops native code. It cannot be lifted, and children inherit it.

Landlock fences files, and on newer kernels TCP, signals and abstract sockets. A seccomp filter fences every kind
of socket on any kernel, and what Landlock has no right for: a file's mode, owner, times and attributes. Both bind
the calling thread and those that it starts, so call this before any other runs.
"""

import os
import struct
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from dejarun import _system

_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_MODE_FILTER = 22, 38, 2
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_ASK_VERSION = _PATH_BENEATH = 1

_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
_CONNECT_TCP, _SCOPE_SOCKETS_AND_SIGNALS = 1 << 1, 0b11
# /dev/shm is where the C library keeps the semaphore behind a `multiprocessing.Lock`.
_OPEN_PLACES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/tty", "/dev/ptmx", "/dev/pts", "/dev/shm")


class _Numbers(NamedTuple):
    """Of one machine's system calls."""

    architecture: int
    sendto: int
    sockets: tuple[int, ...]  # connect, listen, sendmsg and sendmmsg
    programs: tuple[int, ...]  # execve and execveat
    attributes: tuple[int, ...]  # each form of chmod, chown, utime, setxattr and removexattr


_X86_ATTRIBUTES = (90, 91, 268, 92, 93, 94, 260, 132, 235, 261, 280, 188, 189, 190, 197, 198, 199)
_SYSCALLS = {
    "x86_64": _Numbers(0xC000003E, 44, (42, 50, 46, 307), (59, 322), _X86_ATTRIBUTES),
    "aarch64": _Numbers(0xC00000B7, 206, (203, 201, 211, 269), (221, 281), (52, 53, 54, 55, 88, 5, 6, 7, 14, 15, 16)),
}
_NEWER_ATTRIBUTES = (452, 463, 466)  # fchmodat2, setxattrat and removexattrat, on every architecture
# A call that gets this answer waits for the watcher of native code, which refuses it and says so. With none, it fails.
ASK_THE_WATCHER = 0x7FC00000
IO_URING_SETUP = 425  # a ring makes calls that no filter sees


def can_ask_a_watcher() -> bool:
    """Whether the kernel is new enough to hand a call to another process, and to take a descriptor from that."""
    system = os.uname()
    if not _system.is_python_known():  # the watcher reads the interpreter's memory
        return False
    if sys.platform != "linux" or sys.maxsize < 2**32 or system.machine not in _SYSCALLS:
        return False
    return [int(part) for part in system.release.partition("-")[0].split(".")[:2] if part.isdecimal()] >= [5, 9]


def can_enforce() -> bool:
    """Whether `enforce` would fence both files and the network here."""
    if sys.platform != "linux" or _filter(offline=True, in_program=False) is None:
        return False
    with suppress(ImportError, OSError, AttributeError):
        import ctypes

        return int(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_CREATE_RULESET, 0, 0, _ASK_VERSION)))) >= 2
    return False


def enforce(writable: str | None, offline: bool = True, *, in_program: bool = False) -> dict[str, str]:
    """Raise what fences this kernel has. Returns "kernel" or "hook" for each of `files` and `network`.

    With no `writable` folder, writing is not fenced, and then nothing is: what may write may start other programs.
    `in_program` says that this is the program's own process, and no wrapper or parent that has yet to start it.
    """
    files = network = False
    if sys.platform == "linux" and writable is not None:
        with suppress(ImportError, OSError, AttributeError):
            import ctypes

            libc = ctypes.CDLL(None)

            def call(function: Any, *args: int | bytes) -> int:
                return int(function(*(ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args)))

            if call(libc.prctl, _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0:
                files = _landlock(lambda *args: call(libc.syscall, *args), writable, offline)
                if (offline or in_program) and (program := _filter(offline, in_program)):
                    buffer = ctypes.create_string_buffer(program)
                    header = struct.pack("HP", len(program) // 8, ctypes.addressof(buffer))
                    network = call(libc.prctl, _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, header, 0, 0) == 0 and offline
    return {"files": "kernel" if files else "hook", "network": "kernel" if network else "hook"}


def _landlock(syscall: Any, writable: str, offline: bool) -> bool:
    version = syscall(_CREATE_RULESET, 0, 0, _ASK_VERSION)
    if version < 2:  # the first version forbids every move between folders, even within the shadow
        return False
    on_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    on_folders = on_files | _REMOVE_AND_MAKE | _REFER
    network, scope = _CONNECT_TCP if version >= 4 and offline else 0, _SCOPE_SOCKETS_AND_SIGNALS if version >= 6 else 0
    ruleset = syscall(_CREATE_RULESET, struct.pack("QQQ", on_folders, network, scope), 24, 0)
    if ruleset < 0:
        return False

    def allow(path: str, may_be_folder: bool = True) -> bool:
        try:
            place = os.open(path, os.O_PATH)
        except OSError:
            return False
        rights = on_folders if may_be_folder and os.path.isdir(path) else on_files
        added: int = syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, place), 0)
        os.close(place)
        return added == 0

    try:
        for path in _OPEN_PLACES:
            allow(path)
        for stream in ("/dev/stdout", "/dev/stderr"):
            allow(stream, may_be_folder=False)
        return allow(writable) and syscall(_RESTRICT_SELF, ruleset, 0) == 0
    finally:
        os.close(ruleset)


def _filter(offline: bool, in_program: bool) -> bytes | None:
    """A BPF program. Offline, it lets sockets be made, and used in pairs, but never addressed to anything."""
    if sys.maxsize < 2**32 or (numbers := _SYSCALLS.get(os.uname().machine)) is None:
        return None
    refused = [*numbers.sockets, IO_URING_SETUP] if offline else []
    if in_program:  # a live call may need another program, to fetch its credentials
        refused += [*numbers.attributes, *_NEWER_ATTRIBUTES, *(numbers.programs if offline else ())]
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    allow, refuse = (answer, 0, 0, 0x7FFF0000), (answer, 0, 0, 0x00050000 | 13)  # EACCES
    address = 16 + 4 * 8  # where `seccomp_data` has the fifth argument
    program = [(load, 0, 0, 4), (if_equal, 1, 0, numbers.architecture), refuse, (load, 0, 0, 0)]
    program += [(if_at_least, 0, 1, 0x40000000), refuse]  # the x32 numbering
    if can_ask_a_watcher():
        refuse = (answer, 0, 0, ASK_THE_WATCHER)
    for number in refused:
        program += [(if_equal, 0, 1, number), refuse]
    if offline:
        program += [(if_equal, 1, 0, numbers.sendto), allow]
        for half in (address, address + 4):
            program += [(load, 0, 0, half), (if_equal, 1, 0, 0), refuse]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, allow])
