"""Shows the seal each use of a connected socket, which raises no audit event.

The connecting may have been done by start-up, by an earlier request or by another tool, so it does not tell who
depends on the connection.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import update_wrapper
from types import ModuleType
from typing import Any

from dejarun._boundaries.network import listeners
from dejarun._engine import context
from dejarun._patching.patch import set_on_type
from dejarun._seal import audit, bystanders

_COROUTINE = 1 << 7  # of a code object's; importing `inspect` would slow every start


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
    if sock in listeners.pairs:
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
    """A loop reads and flushes for every transport, the boundaries' own included, whichever run is current."""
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
    """Whether the current run tapes what passes through a socket or a transport. It may be asked on the live side."""
    from dejarun._boundaries.network.blocking import connection_of

    connection, lane = getattr(way, "_dejarun_connection", None) or connection_of(way), context.enclosing_lane()
    return connection is not None and lane is not None and connection.is_taped_for(lane)


def announce(owner: Any, names: str, describe: Callable[[Any], str | None]) -> None:
    """Tell the seal before each call of these methods, or of a module's functions. `describe` gets the first argument.

    What this version of a library lacks is passed over. A native type is changed in place, so that its instances
    and subclasses stay what they are.
    """
    for name in names.split():
        if (real := getattr(owner, name, None)) is None:
            continue
        set_on_type(owner, name, _announced(real, describe))


def _announced(real: Any, describe: Callable[[Any], str | None]) -> Any:
    using = audit.using  # at exit, this module's names may be gone
    sends = not getattr(real, "__name__", "").startswith(("recv", "read", "poll"))
    is_a_socket = describe in (_of_socket, _of_transport)

    def tell(args: tuple[Any, ...]) -> None:
        def what() -> str | None:
            try:
                if is_a_socket and sends and args[1:] and bystanders.import_may("send", args[1]):
                    return None
                return describe(args[0] if args else None)
            except Exception:  # it reads the library's private state, and must not break the program
                return f"a call of {real.__qualname__}"

        if not leaving():
            using(what, sends, is_a_socket)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        tell(args)
        return await real(*args, **kwargs)

    def called(*args: Any, **kwargs: Any) -> Any:
        tell(args)
        return real(*args, **kwargs)

    leaving = sys.is_finalizing
    return update_wrapper(awaited if _is_async(real) else called, real)


def _is_async(function: Any) -> bool:
    return bool(getattr(getattr(function, "__code__", None), "co_flags", 0) & _COROUTINE)
