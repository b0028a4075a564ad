"""Name look-ups, and the name that a program knows an address by."""

import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from dejarun._boundaries.network import exchanges
from dejarun._engine import context
from dejarun._engine.seam import TYPED, Call, Crossing, Lane, NotOnTape
from dejarun._kinds.kind import LINKED
from dejarun._patching.patch import patch_method, patch_unless_passing_through, wrap
from dejarun._seal import audit

_MOST_KEPT = 4096
_hosts: dict[tuple[str, int], tuple[str, exchanges.Greetings]] = {}  # by address: its name, and the look-up


def taping() -> Lane | None:
    """The current lane, if its run tapes sockets."""
    lane = context.here()
    return lane if lane is not None and lane.run.rules >= 2 and not lane.run.imported else None


def named(address: Any) -> tuple[Any, exchanges.Greetings]:
    """An address as the program named it, and the look-up that led from there."""
    if not isinstance(address, tuple):
        return address, {}
    host, lookup = _hosts.get(address[:2], (address[0], {}))
    return (host, address[1]), dict(lookup)


def _is_a_name(host: Any) -> bool:
    return isinstance(host, str | bytes) and bool(host) and not audit.is_numeric(audit.address_text(host))


def _call(function: str, host: Any, *more: Any) -> Call:
    about = [each if each is None or isinstance(each, int) else audit.address_text(each) for each in more]
    request = {function: audit.address_text(host), "about": [int(n) if isinstance(n, int) else n for n in about]}
    return Call("socket", f"look up {request[function]}", request, numbered=False)


def _begin(lane: Lane, call: Call) -> Crossing:
    crossing = exchanges.begin_chore(lane, call, is_needed=False)
    if isinstance(crossing, exchanges.Untaped) and lane.run.goes_live:
        return lane.begin(call._replace(request=call.request | {"extra": {LINKED: True}}))
    return crossing


def _noted(lane: Lane | None, call: Call, found: list[Any]) -> list[Any]:
    lookup: exchanges.Greetings = {}
    if lane is None or not lane.run.replaying:
        with context.passthrough():
            answers = exchanges.note_greeting(lookup, call, None if lane is None else lane.run)
            answers.append(("result", TYPED.dump(found)))
    if len(_hosts) > _MOST_KEPT:
        _hosts.clear()
    for *_, address in found:
        _hosts[address[:2]] = call.request["getaddrinfo"], lookup
    return found


def follows() -> bool:
    """Whether a connection that is opened here may be used in a run: a driver's threads outlive their starter."""
    if context.here() is not None:
        return taping() is not None
    lane = context.enclosing_lane()
    return lane is not None and not lane.run.replaying and not context.PASSTHROUGH.get()


def install() -> None:
    @patch_unless_passing_through(socket, "getaddrinfo")
    def _(real: Any, host: Any, port: Any, family: int = 0, type: int = 0, proto: int = 0, flags: int = 0) -> Any:
        def live() -> Any:
            return real(host, port, family, type, proto, flags)

        if not follows() or not host:
            return live()
        call, lane = _call("getaddrinfo", host, port, family, type, proto, flags), taping()
        if not _is_a_name(host):
            for *_, address in (found := live()):  # the program has these addresses by their numbers
                _hosts.pop(address[:2], None)
            return found
        with suppress(NotOnTape):
            if lane is not None:
                return _noted(lane, call, _begin(lane, call).answer("result", live, TYPED, last=True))
        return _noted(lane, call, live())

    for name in ("gethostbyname", "gethostbyname_ex", "gethostbyaddr", "getnameinfo"):
        patch_method(socket, name)(partial(_look_up, name))


def _look_up(name: str, lane: Lane, real: Callable[..., Any], host: Any, /, *more: Any) -> Any:
    if taping() is not None:
        with suppress(NotOnTape):
            return _begin(lane, _call(name, host, *more)).answer("result", lambda: real(host, *more), TYPED, last=True)
    return real(host, *more)


def patch_loop(cls: Any) -> None:
    """A loop looks names up in a thread or in native code."""
    real = cls.getaddrinfo

    @wrap(cls, "getaddrinfo")
    async def _(self: Any, host: Any, port: Any, **options: int) -> Any:
        def live() -> Any:
            return real(self, host, port, **options)

        if not follows() or not _is_a_name(host):
            return await live()
        more = (options.get(name, 0) for name in ("family", "type", "proto", "flags"))
        call, lane = _call("getaddrinfo", host, port, *more), taping()
        with suppress(NotOnTape):
            if lane is not None:
                return _noted(lane, call, await _begin(lane, call).answer_async("result", live, TYPED, last=True))
        return _noted(lane, call, await live())
