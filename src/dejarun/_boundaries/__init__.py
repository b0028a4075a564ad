"""One module for each library, patched when that library is imported.

A boundary module has `install(module)`, which is called once for each of its registry lines, with the imported
library. Patches stay for the life of the process, and pass through wherever `here()` is None.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from dejarun._boundaries import _importing, _patching, telemetry

if TYPE_CHECKING:
    from dejarun._engine.run import Run

# The library's module -> the boundary that patches it.
REGISTRY: list[tuple[str, str]] = [
    # Clocks, randomness and order
    ("time", "clock"),
    ("datetime", "clock"),
    ("time_machine", "fake_time"),
    ("freezegun.api", "fake_time"),
    ("os", "randomness"),
    ("random", "randomness"),
    ("ssl", "randomness"),
    ("tempfile", "randomness"),
    ("uuid", "randomness"),
    ("uuid_utils._uuid_utils", "randomness"),
    ("fastuuid", "randomness"),
    ("bson.objectid", "randomness"),
    ("os", "identity"),
    ("socket", "identity"),
    ("os", "machine"),
    ("pwd", "machine"),
    ("resource", "machine"),
    ("socket", "machine"),
    ("logging", "machine"),
    ("threading", "locks"),
    ("queue", "locks"),
    ("threading", "threads"),
    ("concurrent.futures._base", "threads"),
    ("concurrent.futures.thread", "threads"),
    ("asyncio", "event_loops"),
    ("uvloop", "event_loops"),
    ("anyio._backends._asyncio", "anyio_backend"),
    ("signal", "signals"),
    ("traceback", "tracebacks"),
    ("sys", "code"),
    # Debuggers
    ("sys", "debugging"),
    ("bdb", "debugging"),
    ("pdb", "debugging"),
    ("pydevd", "debugging"),
    # Sockets and HTTP
    ("socket", "sockets"),
    ("uvloop", "sockets"),
    ("socket", "traffic"),
    ("ssl", "traffic"),
    ("asyncio.streams", "traffic"),
    ("uvloop", "traffic"),
    ("socket", "network.blocking"),  # after `traffic`, which is for the sockets that these do not tape
    ("ssl", "network.blocking"),
    ("grpc._channel", "drivers"),
    ("grpc.aio._channel", "drivers"),
    ("grpc.aio._call", "drivers"),
    ("grpc._channel", "network.grpc_blocking"),
    ("grpc._plugin_wrapping", "network.grpc_blocking"),
    ("grpc.aio._channel", "network.grpc_awaited"),
    ("google._upb._message", "protobuf_maps"),
    ("websockets.sync.connection", "drivers"),
    ("websockets.asyncio.connection", "drivers"),
    ("websockets.legacy.protocol", "drivers"),
    ("zmq.sugar.socket", "drivers"),
    ("zmq._future", "drivers"),
    ("zmq.sugar.socket", "zeromq"),
    ("zmq.sugar.poll", "zeromq"),
    ("MySQLdb.connections", "drivers"),
    ("OpenSSL.SSL", "drivers"),
    ("confluent_kafka.cimpl", "drivers"),
    ("pycurl", "drivers"),
    ("pyodbc", "drivers"),
    ("httpx", "http.httpx_transports"),
    ("httpx2", "http.httpx_transports"),
    ("httpcore", "http.httpcore_mocks"),
    ("httpcore2", "http.httpcore_mocks"),
    ("http.client", "http.client"),
    ("urllib3.connection", "http.client"),
    ("urllib3.connectionpool", "http.client"),
    ("ssl", "http.certificates"),
    ("botocore.auth", "http.aws_signatures"),
    ("botocore.crt.auth", "http.aws_signatures"),
    ("aiohttp.connector", "http.aiohttp_client"),
    ("dspy._vendor.lm15.transports._sync", "http.lm15_transports"),
    ("dspy._vendor.lm15.transports._async", "http.lm15_transports"),
    *((library, "telemetry") for library in telemetry.LIBRARIES),
    # Redacted keys and tokens
    ("cryptography.hazmat.primitives.serialization", "keys"),
    ("jwt.api_jws", "keys"),
    ("jose.jws", "keys"),
    # Tools
    ("mcp.client.session", "tools.declared"),
    ("claude_agent_sdk", "tools.in_process_servers"),
    # Files and databases
    ("os", "files"),
    ("fcntl", "files"),
    ("shutil", "files"),
    ("tempfile", "files"),
    ("sqlite3", "sqlite"),
    ("redis", "redis.blocking"),
    ("redis.asyncio", "redis.awaited"),
    ("sqlalchemy.sql.schema", "sqlalchemy_schema"),
    ("psycopg", "postgres.psycopg_connections"),
    ("psycopg_pool", "postgres.psycopg_pools"),
    ("psycopg2", "postgres.psycopg2_connections"),
    ("psycopg2.sql", "postgres.psycopg2_connections"),
    ("psycopg2.pool", "postgres.psycopg2_connections"),
    ("asyncpg", "postgres.asyncpg_connections"),
    ("sqlalchemy.dialects.postgresql", "postgres.sqlalchemy_pools"),
    ("redis", "driver_hooks"),
    ("psycopg", "driver_hooks"),
    ("psycopg.types.json", "driver_hooks"),
    ("psycopg_pool", "driver_hooks"),
    ("psycopg2", "driver_hooks"),
    ("psycopg2.extras", "driver_hooks"),
    ("asyncpg", "driver_hooks"),
    ("sqlalchemy.dialects.postgresql", "driver_hooks"),
    # Processes, environment and standard streams
    ("os", "environment"),
    ("sys", "stdin"),
    ("getpass", "stdin"),
    ("select", "stdin"),
    ("sys", "processes.output"),  # before `stdout`, whose lock is to be the outer one
    ("sys", "stdout"),
    ("os", "processes.system"),
    ("os", "processes.descriptors"),
    ("socket", "processes.socket_pairs"),
    ("os", "processes.terminals"),
    ("termios", "processes.terminals"),
    ("asyncio", "processes.watching"),
    ("uvloop", "processes.watching"),
    ("os", "processes.others"),
    ("resource", "processes.others"),
    ("signal", "processes.others"),
    ("psutil", "processes.others"),
    ("select", "processes.readiness"),
    ("selectors", "processes.readiness"),
    ("select", "network.readiness"),
    ("selectors", "network.readiness"),
    ("asyncio", "network.loops"),
    ("uvloop", "network.loops"),
    ("subprocess", "processes.popen"),
    ("asyncio", "processes.transports"),
    ("uvloop", "processes.transports"),
    ("_posixsubprocess", "processes.system"),
    ("multiprocessing.process", "processes.spawning"),
    ("multiprocessing.util", "processes.spawning"),
    ("multiprocessing.connection", "processes.shared"),
    ("multiprocessing.queues", "processes.shared"),
    ("multiprocessing.synchronize", "processes.shared"),
    ("multiprocessing.heap", "processes.shared"),
    ("multiprocessing.sharedctypes", "processes.shared"),
    ("multiprocessing.shared_memory", "processes.shared"),
    ("multiprocessing.pool", "processes.pools"),
    ("multiprocessing.pool", "processes.thread_pools"),
    ("multiprocessing.managers", "processes.managers"),
    ("concurrent.futures.process", "processes.executors"),
]


def install() -> None:
    """Patch the libraries that are loaded, and the others when they are. Safe to repeat."""
    if _importing.watch(REGISTRY):
        _patching.rebind_early_imports()


def check(run: Run) -> None:
    """A library that could not be patched before `run` began costs it as much as one that it imports itself."""
    if _importing.problems:
        run.lose(_importing.problems[0])
