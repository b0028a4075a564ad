"""Shows the seal the sockets that uvloop makes in native code, which raise no audit event."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from dejarun._patching.patch import wrap
from dejarun._seal import audit


def install(module: ModuleType) -> None:
    for name, announce in _LOOP_METHODS.items():
        _patch_loop_method(module.Loop, name, announce)


def _patch_loop_method(cls: Any, name: str, announce: Callable[..., None]) -> None:
    real = getattr(cls, name)

    @wrap(cls, name)
    async def _(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        announce(*args, **kwargs)
        return await real(self, *args, **kwargs)


def _connection(protocol_factory: Any = None, host: Any = None, port: Any = None, *_: Any, **__: Any) -> None:
    if host is not None or port is not None:  # a ready socket was seen when it connected
        audit.connecting((host, port))


def _unix_connection(protocol_factory: Any = None, path: Any = None, *_: Any, **__: Any) -> None:
    if path is not None:
        audit.connecting(path)


def _datagrams(
    protocol_factory: Any = None, local_addr: Any = None, remote_addr: Any = None, *_: Any, sock: Any = None, **__: Any
) -> None:
    if remote_addr is not None:
        audit.connecting(remote_addr)
    elif sock is None or sock.family.name != "AF_UNIX":  # it can send to anyone, unseen
        audit.serving(local_addr or (sock.getsockname() if sock else ("", 0)))


_LOOP_METHODS: dict[str, Callable[..., None]] = {
    "create_connection": _connection,
    "create_unix_connection": _unix_connection,
    "sock_connect": lambda sock=None, address=None, *_, **__: audit.connecting(address),
    "create_datagram_endpoint": _datagrams,
    "getaddrinfo": lambda host=None, *_, **__: audit.looking_up(host),
    "getnameinfo": lambda sockaddr=None, *_, **__: audit.asking_dns(sockaddr),
}
