"""One module for each library, patched when that library is imported.

A boundary module has `install(module)`, which is called once for each of its registry lines, with the imported
library. Patches stay for the life of the process, and pass through wherever `here()` is None.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from dejarun import _settings
from dejarun._boundaries import telemetry
from dejarun._engine import context
from dejarun._errors import DejarunError
from dejarun._patching import import_hook, patch
from dejarun._tape.records import ADAPTED

if TYPE_CHECKING:
    from dejarun._engine.run import Run

# The library's module -> the boundary that patches it.
REGISTRY: list[tuple[str, str]] = [
    # Clocks, randomness and order
    ("time", "_boundaries.ambient.clock"),
    ("datetime", "_boundaries.ambient.clock"),
    ("time_machine", "_boundaries.ambient.fake_time"),
    ("freezegun.api", "_boundaries.ambient.fake_time"),
    ("os", "_boundaries.ambient.randomness"),
    ("random", "_boundaries.ambient.randomness"),
    ("ssl", "_boundaries.ambient.randomness"),
    ("tempfile", "_boundaries.ambient.randomness"),
    ("uuid", "_boundaries.ambient.randomness"),
    ("uuid_utils._uuid_utils", "_boundaries.ambient.randomness"),
    ("fastuuid", "_boundaries.ambient.randomness"),
    ("bson.objectid", "_boundaries.ambient.randomness"),
    ("os", "_boundaries.ambient.identity"),
    ("socket", "_boundaries.ambient.identity"),
    ("os", "_boundaries.ambient.machine"),
    ("pwd", "_boundaries.ambient.machine"),
    ("resource", "_boundaries.ambient.machine"),
    ("socket", "_boundaries.ambient.machine"),
    ("logging", "_boundaries.ambient.machine"),
    ("threading", "_boundaries.concurrency.locks"),
    ("queue", "_boundaries.concurrency.locks"),
    ("threading", "_boundaries.concurrency.threads"),
    ("concurrent.futures._base", "_boundaries.concurrency.threads"),
    ("concurrent.futures.thread", "_boundaries.concurrency.threads"),
    ("asyncio", "_boundaries.concurrency.event_loops"),
    ("uvloop", "_boundaries.concurrency.event_loops"),
    ("anyio._backends._asyncio", "_boundaries.concurrency.anyio_backend"),
    ("signal", "_boundaries.concurrency.signals"),
    ("traceback", "_boundaries.ambient.tracebacks"),
    ("sys", "_boundaries.ambient.source_files"),
    # Debuggers
    ("sys", "_debugger"),
    ("bdb", "_debugger"),
    ("pdb", "_debugger"),
    ("pydevd", "_debugger"),
    # Sockets and HTTP
    ("socket", "_boundaries.network.listeners"),
    ("uvloop", "_boundaries.network.listeners"),
    ("uvloop", "_seal.tripwires.sockets"),
    ("socket", "_seal.tripwires.traffic"),
    ("ssl", "_seal.tripwires.traffic"),
    ("asyncio.streams", "_seal.tripwires.traffic"),
    ("uvloop", "_seal.tripwires.traffic"),
    ("socket", "_boundaries.network.blocking"),  # after `traffic`, which is for the sockets that these do not tape
    ("ssl", "_boundaries.network.blocking"),
    ("grpc._channel", "_seal.tripwires.drivers"),
    ("grpc.aio._channel", "_seal.tripwires.drivers"),
    ("grpc.aio._call", "_seal.tripwires.drivers"),
    ("grpc._channel", "_boundaries.grpc.blocking"),
    ("grpc._plugin_wrapping", "_boundaries.grpc.blocking"),
    ("grpc.aio._channel", "_boundaries.grpc.awaited"),
    ("google._upb._message", "_boundaries.grpc.protobuf_maps"),
    ("websockets.sync.connection", "_seal.tripwires.drivers"),
    ("websockets.asyncio.connection", "_seal.tripwires.drivers"),
    ("websockets.legacy.protocol", "_seal.tripwires.drivers"),
    ("zmq.sugar.socket", "_seal.tripwires.drivers"),
    ("zmq._future", "_seal.tripwires.drivers"),
    ("zmq.sugar.socket", "_boundaries.zeromq"),
    ("zmq.sugar.poll", "_boundaries.zeromq"),
    ("MySQLdb.connections", "_seal.tripwires.drivers"),
    ("OpenSSL.SSL", "_seal.tripwires.drivers"),
    ("confluent_kafka.cimpl", "_seal.tripwires.drivers"),
    ("pycurl", "_seal.tripwires.drivers"),
    ("pyodbc", "_seal.tripwires.drivers"),
    ("httpx", "_boundaries.http.httpx_transports"),
    ("httpx2", "_boundaries.http.httpx_transports"),
    ("httpcore", "_boundaries.http.httpcore_mocks"),
    ("httpcore2", "_boundaries.http.httpcore_mocks"),
    ("http.client", "_boundaries.http.http_client"),
    ("urllib3.connection", "_boundaries.http.http_client"),
    ("urllib3.connectionpool", "_boundaries.http.http_client"),
    ("ssl", "_boundaries.http.certificates"),
    ("botocore.auth", "_boundaries.http.aws_signatures"),
    ("botocore.crt.auth", "_boundaries.http.aws_signatures"),
    ("aiohttp.connector", "_boundaries.http.aiohttp_client"),
    ("dspy._vendor.lm15.transports._sync", "_boundaries.http.lm15_transports"),
    ("dspy._vendor.lm15.transports._async", "_boundaries.http.lm15_transports"),
    *((library, "_boundaries.telemetry") for library in telemetry.LIBRARIES),
    # Redacted keys and tokens
    ("cryptography.hazmat.primitives.serialization", "_boundaries.keys"),
    ("jwt.api_jws", "_boundaries.keys"),
    ("jose.jws", "_boundaries.keys"),
    # Tools
    ("mcp.client.session", "_boundaries.functions.tools.declared"),
    ("claude_agent_sdk", "_boundaries.functions.tools.in_process_servers"),
    # Files and databases
    ("os", "_boundaries.files"),
    ("fcntl", "_boundaries.files"),
    ("shutil", "_boundaries.files"),
    ("tempfile", "_boundaries.files"),
    ("sqlite3", "_boundaries.db.sqlite.connections"),
    ("redis", "_boundaries.db.redis.clients"),
    ("redis.asyncio", "_boundaries.db.redis.clients"),
    ("sqlalchemy.sql.schema", "_boundaries.db.sqlalchemy.schema"),
    ("psycopg", "_boundaries.db.postgres.psycopg.cursors"),
    ("psycopg_pool", "_boundaries.db.postgres.psycopg.pools"),
    ("psycopg2", "_boundaries.db.postgres.psycopg2.connections"),
    ("psycopg2.sql", "_boundaries.db.postgres.psycopg2.connections"),
    ("psycopg2.pool", "_boundaries.db.postgres.psycopg2.connections"),
    ("asyncpg", "_boundaries.db.postgres.asyncpg.statements"),
    ("sqlalchemy.dialects.postgresql", "_boundaries.db.sqlalchemy.pools"),
    ("redis", "_boundaries.db.driver_hooks"),
    ("psycopg", "_boundaries.db.driver_hooks"),
    ("psycopg.types.json", "_boundaries.db.driver_hooks"),
    ("psycopg_pool", "_boundaries.db.driver_hooks"),
    ("psycopg2", "_boundaries.db.driver_hooks"),
    ("psycopg2.extras", "_boundaries.db.driver_hooks"),
    ("asyncpg", "_boundaries.db.driver_hooks"),
    ("sqlalchemy.dialects.postgresql", "_boundaries.db.driver_hooks"),
    # Processes, environment and standard streams
    ("os", "_boundaries.ambient.environment"),
    ("sys", "_boundaries.ambient.stdin"),
    ("getpass", "_boundaries.ambient.stdin"),
    ("select", "_boundaries.ambient.stdin"),
    ("sys", "_boundaries.subprocess.output"),  # before `stdout`, whose lock is to be the outer one
    ("sys", "_boundaries.ambient.stdout"),
    ("os", "_boundaries.subprocess.system"),
    ("os", "_boundaries.subprocess.descriptors"),
    ("socket", "_boundaries.subprocess.socket_pairs"),
    ("os", "_boundaries.subprocess.terminals"),
    ("termios", "_boundaries.subprocess.terminals"),
    ("asyncio", "_boundaries.subprocess.watching"),
    ("uvloop", "_boundaries.subprocess.watching"),
    ("os", "_seal.tripwires.processes"),
    ("resource", "_seal.tripwires.processes"),
    ("signal", "_seal.tripwires.processes"),
    ("psutil", "_seal.tripwires.processes"),
    ("select", "_boundaries.subprocess.readiness"),
    ("selectors", "_boundaries.subprocess.readiness"),
    ("select", "_boundaries.network.readiness"),
    ("selectors", "_boundaries.network.readiness"),
    ("asyncio", "_boundaries.network.loops"),
    ("uvloop", "_boundaries.network.loops"),
    ("subprocess", "_boundaries.subprocess.popen"),
    ("asyncio", "_boundaries.subprocess.transports"),
    ("uvloop", "_boundaries.subprocess.transports"),
    ("_posixsubprocess", "_boundaries.subprocess.system"),
    ("multiprocessing.process", "_boundaries.multiprocessing.spawning"),
    ("multiprocessing.util", "_boundaries.multiprocessing.spawning"),
    ("multiprocessing.connection", "_boundaries.multiprocessing.shared"),
    ("multiprocessing.queues", "_boundaries.multiprocessing.shared"),
    ("multiprocessing.synchronize", "_boundaries.multiprocessing.shared"),
    ("multiprocessing.heap", "_boundaries.multiprocessing.shared"),
    ("multiprocessing.sharedctypes", "_boundaries.multiprocessing.shared"),
    ("multiprocessing.shared_memory", "_boundaries.multiprocessing.shared"),
    ("multiprocessing.pool", "_boundaries.multiprocessing.pools"),
    ("multiprocessing.pool", "_boundaries.multiprocessing.thread_pools"),
    ("multiprocessing.managers", "_boundaries.multiprocessing.managers"),
    ("concurrent.futures.process", "_boundaries.multiprocessing.executors"),
]


def install(project: str | None = None) -> None:
    """Patch the libraries that are loaded, and the others when they are. Safe to repeat.

    Args:
        project: Also watch for the libraries of its own adapters, although no run has begun.
    """
    if import_hook.watch(REGISTRY):
        patch.rebind_early_imports()
    with suppress(DejarunError):  # each run will say what is wrong with the settings
        if project is not None and (settings := _settings.load(project)).adapters:
            from dejarun._patching import adapters

            adapters.watch(settings, project)


def check(run: Run) -> None:
    """Add a run's own adapters. A library that could not be patched, even before the run began, costs it its tape."""
    if run.settings.adapters or run.facts(ADAPTED):
        with context.passthrough():
            from dejarun._patching import adapters

            adapters.prepare(run)
    if import_hook.problems:
        run.abandon_tape(import_hook.problems[0])
