"""Shows the seal the drivers that do their I/O in native code, or in a thread or task of their own.

Only a use counts. Making a gRPC channel or a ZeroMQ socket waits for nothing, so a replay may do it too.
The private names of gRPC and ZeroMQ were checked against grpcio 1.86 and pyzmq 27.3.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from dejarun._engine import context
from dejarun._engine.run import Run
from dejarun._seal import audit
from dejarun._seal.tripwires.traffic import announce, is_taped

Describe = Callable[[Any], str | None]


def install(module: ModuleType) -> None:
    is_known = False
    for owners, names, describe in _USES[module.__name__]:
        for name in owners.split():
            owner = module if name == "." else getattr(module, name, None)
            is_known |= any(hasattr(owner, method) for method in names.split() if owner is not None)
            announce(owner, names, describe)
    if not is_known:  # versions differ in a few of them, but with none its traffic would pass unseen
        raise LookupError(f"{module.__name__} has none of the methods that dejarun watches")


def _always(what: str) -> Describe:
    return lambda _: what


def _grpc(callable: Any) -> str | None:
    if (lane := context.enclosing_lane()) is not None and lane.run.rules >= 2 and not lane.run.imported:
        return None
    method = callable._method
    return f"a gRPC call of {method.decode() if isinstance(method, bytes) else method}"


def _grpc_stream(call: Any) -> str | None:
    """A stream from before the run. One that is taped has no native call."""
    native = getattr(call, "_cython_call", None) or getattr(call, "_call", None)
    return "a gRPC stream" if type(native).__module__.startswith("grpc") else None


def _websocket(connection: Any) -> str | None:
    if is_taped(getattr(connection, "transport", None) or getattr(connection, "socket", None)):
        return None
    return audit.connection_to(connection.remote_address) or "a WebSocket"


def taped_zeromq_sockets(_: Run) -> dict[int, Any]:
    """A run's state: what the adapter for ZeroMQ keeps for each socket that it tapes, by native address."""
    return {}


def _zeromq(sock: Any) -> str | None:
    if (lane := context.enclosing_lane()) is not None and sock.underlying in lane.run.state(taped_zeromq_sockets):
        return None
    address = sock.last_endpoint.decode()
    return None if address.startswith("inproc:") else f"a ZeroMQ socket at {address or 'no address'}"


_CALLS = "UnaryUnaryMultiCallable UnaryStreamMultiCallable StreamUnaryMultiCallable StreamStreamMultiCallable"
_GRPC_CHANNEL = _always("a gRPC channel")
_KAFKA, _CURL, _ODBC = _always("Kafka"), _always("a transfer by libcurl"), _always("an ODBC database")

# The library's module -> its classes ("." for itself), their methods, and what those reach.
_USES: dict[str, list[tuple[str, str, Describe]]] = {
    "grpc._channel": [
        (" ".join(f"_{name}" for name in _CALLS.split()), "__call__ with_call future", _grpc),
        ("_SingleThreadedUnaryStreamMultiCallable", "__call__", _grpc),
        ("_SingleThreadedRendezvous _MultiThreadedRendezvous", "_next result", _grpc_stream),
        ("Channel", "subscribe", _GRPC_CHANNEL),
    ],
    "grpc.aio._channel": [(_CALLS, "__call__", _grpc), ("Channel", "wait_for_state_change", _GRPC_CHANNEL)],
    "grpc.aio._call": [
        ("_StreamResponseMixin", "_read", _grpc_stream),
        ("_StreamRequestMixin", "_write", _grpc_stream),
    ],
    "websockets.sync.connection": [("Connection", "recv recv_streaming", _websocket)],
    "websockets.asyncio.connection": [("Connection", "recv recv_streaming", _websocket)],
    "websockets.legacy.protocol": [("WebSocketCommonProtocol", "recv", _websocket)],
    "zmq.sugar.socket": [("Socket", "send recv recv_into poll", _zeromq)],
    "zmq._future": [("_AsyncSocket", "_add_send_event _add_recv_event", _zeromq)],
    "MySQLdb.connections": [
        ("Connection", "__init__ query commit rollback ping select_db", _always("a MySQL database"))
    ],
    "confluent_kafka.cimpl": [
        ("Producer", "produce produce_batch list_topics init_transactions commit_transaction", _KAFKA),
        ("Consumer", "poll consume commit committed list_topics get_watermark_offsets offsets_for_times", _KAFKA),
        (
            "_AdminClientImpl",
            "list_topics create_topics delete_topics describe_topics create_partitions describe_configs alter_configs "
            "incremental_alter_configs describe_cluster list_consumer_groups describe_consumer_groups delete_records",
            _KAFKA,
        ),
    ],
    "OpenSSL.SSL": [
        ("Connection", "do_handshake send sendall recv recv_into", _always("a connection that pyOpenSSL encrypts"))
    ],
    "pycurl": [("Curl", "perform perform_rb perform_rs", _CURL), ("CurlMulti", "add_handle", _CURL)],
    "pyodbc": [
        (".", "connect", _ODBC),
        ("Connection", "execute commit rollback", _ODBC),
        ("Cursor", "execute executemany commit rollback tables columns", _ODBC),
    ],
}
