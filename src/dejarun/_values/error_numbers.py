"""Carries an `OSError` from the system that recorded it to one that numbers its errors otherwise."""

import errno
import sys

_SYSTEMS = ("linux", "darwin")
# The errors of files and sockets whose numbers differ, on each of those.
_NUMBERS = {
    "EAGAIN": (11, 35), "EDEADLK": (35, 11), "ENAMETOOLONG": (36, 63), "ENOLCK": (37, 77), "ENOSYS": (38, 78),
    "ENOTEMPTY": (39, 66), "ELOOP": (40, 62), "ENODATA": (61, 96), "EOVERFLOW": (75, 84), "ENOTSOCK": (88, 38),
    "EMSGSIZE": (90, 40), "EOPNOTSUPP": (95, 102), "EAFNOSUPPORT": (97, 47), "EADDRINUSE": (98, 48),
    "EADDRNOTAVAIL": (99, 49), "ENETDOWN": (100, 50), "ENETUNREACH": (101, 51), "ENETRESET": (102, 52),
    "ECONNABORTED": (103, 53), "ECONNRESET": (104, 54), "ENOBUFS": (105, 55), "EISCONN": (106, 56),
    "ENOTCONN": (107, 57), "ESHUTDOWN": (108, 58), "ETIMEDOUT": (110, 60), "ECONNREFUSED": (111, 61),
    "EHOSTDOWN": (112, 64), "EHOSTUNREACH": (113, 65), "EALREADY": (114, 37), "EINPROGRESS": (115, 36),
    "ESTALE": (116, 70), "EDQUOT": (122, 69), "ECANCELED": (125, 89),
}  # fmt: skip
_WITH_OWN_NUMBERS = {"SSLError", "gaierror", "herror"}
_local: dict[int, int] = {}  # for each number of the tape that is being replayed


class Renumbered(int):
    """It equals this system's number, and prints as the recorded one. So the program's tests and texts both hold."""

    recorded: int

    def __repr__(self) -> str:
        return repr(self.recorded)


def expect(system: object) -> None:
    """Take the errors that are loaded from now on to be those of a system, as `sys.platform` names it."""
    _local.clear()
    if system in _SYSTEMS and system != sys.platform:
        side = _SYSTEMS.index(str(system))
        _local.update({numbers[side]: getattr(errno, name, numbers[side]) for name, numbers in _NUMBERS.items()})


def renumber(error: BaseException) -> None:
    """Give a loaded error this system's number."""
    if not _local or not isinstance(error, OSError) or type(recorded := error.errno) is not int:
        return
    if recorded in _local and _WITH_OWN_NUMBERS.isdisjoint(cls.__name__ for cls in type(error).__mro__):
        error.errno = number = Renumbered(_local[recorded])
        number.recorded = recorded
