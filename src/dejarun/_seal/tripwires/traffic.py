"""Shows the seal each use of a connected socket, which raises no audit event.

The connecting may have been done by start-up, by an earlier request or by another tool, so it does not tell who
depends on the connection. The private names were checked against CPython 3.11 to 3.14, and uvloop 0.18 and 0.24.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from dejarun._engine import context
from dejarun._patching.patch import patch_unless_passing_through
from dejarun._seal import audit, bystanders

# Each end of a connection that a thread made to its own listener -> in a replay, its peer's address.
pairs: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
taped_by_boundaries: list[Callable[[Any], bool]] = []  # each says whether its boundary tapes a socket or a transport


def install(module: ModuleType) -> None:
    match module.__name__:
        case "socket":
            announce(module.socket, "send sendall sendmsg sendfile recv recv_into recvmsg", _of_socket)
        case "ssl":
            announce(module.SSLSocket, "send write read", _of_socket)  # its other methods call these
        case "asyncio.streams":
            announce(module.StreamReader, "read readuntil readexactly", lambda reader: _of_transport(reader._transport))
        case "uvloop":
            for name in ("UVStream", "_SSLProtocolTransport"):
                announce(getattr(module.loop, name, None), "write writelines", _of_transport)


def _of_socket(sock: Any) -> str | None:
    if sock in pairs:
        return None
    try:
        peer = sock.getpeername()  # a socket pair has none
    except OSError:
        return None
    if not peer or _is_the_loops_doing() or _is_a_bystanders_own(peer, sock.getsockname()):
        return None
    return audit.connection_to(peer)


def _is_a_bystanders_own(*ends: object) -> bool:
    """Whether code that is in no run is serving, or is calling a server of its own process."""
    lane = context.enclosing_lane()
    return (lane is None or lane.run.finished) and any(map(bystanders.is_own_listener, ends))


def _is_the_loops_doing() -> bool:
    """Whether a loop is asking. It reads and flushes for every transport, ours too, whichever run is current."""
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith("dejarun.") and frame.f_back is not None:
        frame = frame.f_back
    name: str = frame.f_code.co_name
    in_loop: bool = frame.f_globals.get("__name__") == "asyncio.selector_events"
    by_hand: bool = frame.f_back is not None and frame.f_back.f_code.co_name == "writelines"
    return in_loop and name.startswith(("_read_ready", "_write_")) and not by_hand


def _of_transport(transport: Any) -> str | None:
    if transport is None or is_taped(transport):
        return None
    if not (peer := transport.get_extra_info("peername")):  # a pipe, which may be closed and answer nothing more
        return None
    return None if _is_a_bystanders_own(peer, transport.get_extra_info("sockname")) else audit.connection_to(peer)


def is_taped(way: Any) -> bool:
    """Whether the current run tapes what passes through a socket or a transport. It may be asked in `passthrough`."""
    return any(tapes(way) for tapes in taped_by_boundaries)


def announce(owner: Any, names: str, describe: Callable[[Any], str | None]) -> None:
    """Tell the seal before each call of these methods, or of a module's functions. `describe` gets the first argument.

    What this version of a library lacks is passed over. A native type is changed in place, so that its instances
    and subclasses stay what they are.
    """
    for name in names.split():
        if hasattr(owner, name):
            patch_unless_passing_through(owner, name)(_announcing(name, describe))


def _announcing(name: str, describe: Callable[[Any], str | None]) -> Callable[..., Any]:
    using, leaving = audit.using, sys.is_finalizing  # at exit, this module's names may be gone
    sends = not name.startswith(("recv", "read", "poll"))
    is_a_socket = describe in (_of_socket, _of_transport)

    def announced(real: Any, /, *args: Any, **kwargs: Any) -> Any:
        def what() -> str | None:
            try:
                if is_a_socket and sends and args[1:] and bystanders.import_may("send", args[1]):
                    return None
                return describe(args[0] if args else None)
            except Exception:  # it reads the library's private state, and must not break the program
                return f"a call of {real.__qualname__}"

        if not leaving():
            using(what, sends, is_a_socket)
        return real(*args, **kwargs)

    return announced
