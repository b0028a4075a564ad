"""Makes a system call again if a signal interrupted it while it waited for the watcher."""

import _socket
import errno
from collections.abc import Callable
from typing import Any

from dejarun._patching.patch import patch_unless_passing_through

watchers: list[int] = []  # the id of each process, this one or a parent, that put the watcher's filter on itself


def patch_connecting(cls: Any) -> None:
    for name in ("connect", "connect_ex"):
        patch_unless_passing_through(cls, name, watchers)(_connect_until_begun)


def repeated(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function until it is not interrupted. Python does that itself only for a few, such as `open`."""
    while True:
        try:
            return function(*args, **kwargs)
        except InterruptedError:
            pass


def _connect_until_begun(connect: Callable[[Any, Any], Any], sock: Any, address: Any) -> Any:
    """Python expects an interrupted `connect` to go on by itself, and reports success. One that was interrupted while
    it waited for the watcher has not begun, so it is made again."""
    if not watchers:
        return connect(sock, address)
    result = repeated(connect, sock, address)
    while result == errno.EINTR or (not result and _lacks_its_peer(sock, address)):
        try:
            result = repeated(connect, sock, address)
        except OSError as error:
            if error.errno != errno.EISCONN:  # it had connected, and the peer has hung up already
                raise
            return None
    return 0 if result == errno.EISCONN and _lacks_its_peer(sock, address) else result


def _lacks_its_peer(sock: Any, address: Any) -> bool:
    """A datagram socket may be connected to port 0, and then never has one."""
    if sock.family == _socket.AF_UNIX or (sock.family in (_socket.AF_INET, _socket.AF_INET6) and address[1]):
        try:
            _socket.socket.getpeername(sock)
        except OSError as error:
            return error.errno == errno.ENOTCONN
    return False
