"""One module for each library, patched when that library is imported.

A boundary module has `install(module)`, which is called once for each module that is listed for it, with that
module. Patches stay for the life of the process, and pass through wherever `here()` is None.
"""

from contextlib import suppress

from dejarun import _settings
from dejarun._boundaries import telemetry
from dejarun._engine import context
from dejarun._engine.run import Run
from dejarun._errors import DejarunError
from dejarun._patching import import_hook, patch
from dejarun._tape.records import ADAPTED

# Each boundary, and the modules that it patches. Of two patches of one function, the later is the outer.
_BOUNDARIES = [
    # Clocks, randomness and order
    ("_boundaries.ambient.clock", "time datetime"),
    ("_boundaries.ambient.fake_time", "time_machine freezegun.api"),
    ("_boundaries.ambient.randomness", "os random ssl tempfile uuid uuid_utils._uuid_utils fastuuid bson.objectid"),
    ("_boundaries.ambient.machine", "os pwd resource socket logging"),
    ("_boundaries.concurrency.locks", "threading queue"),
    ("_boundaries.concurrency.threads", "threading concurrent.futures._base concurrent.futures.thread"),
    ("_boundaries.concurrency.event_loops", "asyncio uvloop"),
    ("_boundaries.concurrency.anyio_backend", "anyio._backends._asyncio"),
    ("_boundaries.concurrency.signals", "signal"),
    ("_boundaries.ambient.tracebacks", "traceback"),
    ("_boundaries.ambient.source_files", "sys"),
    # Debuggers
    ("_debugger", "sys bdb pdb pydevd"),
    # Sockets and HTTP
    ("_boundaries.network.listeners", "socket uvloop"),
    ("_seal.tripwires.sockets", "uvloop"),
    ("_seal.tripwires.traffic", "socket ssl asyncio.streams uvloop"),
    ("_boundaries.network.blocking", "socket ssl"),  # after `traffic`, which is for the sockets that these do not tape
    ("_seal.tripwires.drivers", "grpc._channel grpc.aio._channel grpc.aio._call websockets.sync.connection"),
    ("_seal.tripwires.drivers", "websockets.asyncio.connection websockets.legacy.protocol zmq.sugar.socket"),
    ("_seal.tripwires.drivers", "zmq._future MySQLdb.connections OpenSSL.SSL confluent_kafka.cimpl pycurl pyodbc"),
    ("_boundaries.grpc.blocking", "grpc._channel grpc._plugin_wrapping"),
    ("_boundaries.grpc.awaited", "grpc.aio._channel"),
    ("_boundaries.grpc.protobuf_maps", "google._upb._message"),
    ("_boundaries.zeromq", "zmq.sugar.socket zmq.sugar.poll"),
    ("_boundaries.http.httpx_transports", "httpx httpx2"),
    ("_boundaries.http.httpcore_mocks", "httpcore httpcore2"),
    ("_boundaries.http.http_client", "http.client urllib3.connection urllib3.connectionpool"),
    ("_boundaries.http.certificates", "ssl"),
    ("_boundaries.http.aws_signatures", "botocore.auth botocore.crt.auth"),
    ("_boundaries.http.aiohttp_client", "aiohttp.connector"),
    ("_boundaries.http.lm15_transports", "dspy._vendor.lm15.transports._sync dspy._vendor.lm15.transports._async"),
    ("_boundaries.telemetry", " ".join(telemetry.LIBRARIES)),
    # Redacted keys and tokens
    ("_boundaries.keys", "cryptography.hazmat.primitives.serialization jwt.api_jws jose.jws"),
    # Tools
    ("_boundaries.functions.tools.declared", "mcp.client.session claude_agent_sdk"),
    # Files and databases
    ("_boundaries.files", "os fcntl shutil tempfile"),
    ("_boundaries.db.sqlite.connections", "sqlite3"),
    ("_boundaries.db.redis.clients", "redis redis.asyncio"),
    ("_boundaries.db.langgraph_savers", "langgraph.checkpoint.sqlite langgraph.checkpoint.sqlite.aio"),
    ("_boundaries.db.langgraph_savers", "langgraph.checkpoint.postgres langgraph.checkpoint.postgres.aio"),
    ("_boundaries.db.langgraph_savers", "langgraph.checkpoint.postgres.base"),
    ("_boundaries.db.langgraph_savers", "langgraph.checkpoint.redis langgraph.checkpoint.redis.aio"),
    ("_boundaries.db.langgraph_savers", "langgraph.checkpoint.mongodb.saver"),
    ("_boundaries.db.sqlalchemy.schema", "sqlalchemy.sql.schema"),
    ("_boundaries.db.postgres.psycopg.cursors", "psycopg"),
    ("_boundaries.db.postgres.psycopg.pools", "psycopg_pool"),
    ("_boundaries.db.postgres.psycopg2.connections", "psycopg2 psycopg2.sql psycopg2.pool"),
    ("_boundaries.db.postgres.asyncpg.statements", "asyncpg"),
    ("_boundaries.db.sqlalchemy.pools", "sqlalchemy.dialects.postgresql"),
    ("_boundaries.db.driver_hooks", "redis psycopg psycopg.types.json psycopg_pool psycopg2 psycopg2.extras asyncpg"),
    ("_boundaries.db.driver_hooks", "sqlalchemy.dialects.postgresql"),
    # Processes, environment and standard streams
    ("_boundaries.ambient.environment", "os"),
    ("_boundaries.ambient.stdin", "sys getpass select"),
    ("_boundaries.ambient.line_history", "readline"),
    ("_boundaries.subprocess.output", "sys"),  # before `stdout`, whose lock is to be the outer one
    ("_boundaries.ambient.stdout", "sys"),
    ("_boundaries.subprocess.system", "os"),
    ("_boundaries.subprocess.descriptors", "os"),
    ("_boundaries.subprocess.socket_pairs", "socket"),
    ("_boundaries.subprocess.terminals", "os termios"),
    ("_boundaries.subprocess.watching", "asyncio uvloop"),
    ("_seal.tripwires.processes", "os resource signal psutil"),
    ("_boundaries.subprocess.readiness", "select selectors"),
    ("_boundaries.network.readiness", "select selectors"),
    ("_boundaries.network.loops", "asyncio uvloop"),
    ("_boundaries.subprocess.popen", "subprocess"),
    ("_boundaries.subprocess.transports", "asyncio uvloop"),
    ("_boundaries.subprocess.system", "_posixsubprocess"),
    ("_boundaries.multiprocessing.spawning", "multiprocessing.process multiprocessing.util"),
    ("_boundaries.multiprocessing.shared", "multiprocessing.connection multiprocessing.queues"),
    ("_boundaries.multiprocessing.shared", "multiprocessing.synchronize multiprocessing.heap"),
    ("_boundaries.multiprocessing.shared", "multiprocessing.sharedctypes multiprocessing.shared_memory"),
    ("_boundaries.multiprocessing.pools", "multiprocessing.pool"),
    ("_boundaries.multiprocessing.thread_pools", "multiprocessing.pool"),
    ("_boundaries.multiprocessing.managers", "multiprocessing.managers"),
    ("_boundaries.multiprocessing.executors", "concurrent.futures.process"),
]
REGISTRY = [(library, boundary) for boundary, libraries in _BOUNDARIES for library in libraries.split()]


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
