"""Which modules are native code, and which of those are known to keep to themselves."""

import sys
from importlib.machinery import EXTENSION_SUFFIXES
from types import ModuleType

from dejarun._engine import callers

_SUFFIXES = tuple(EXTENSION_SUFFIXES)
_OF_THE_STANDARD_LIBRARY = ("_dbm", "_gdbm")  # that open files
# Packages whose native code only parses, validates or computes.
_PURE = frozenset({
    "_brotli", "ahocorasick_rs", "aiohttp", "charset_normalizer", "fastuuid", "frozenlist", "greenlet", "httptools",
    "jiter",
    "markupsafe", "msgpack", "msgspec", "multidict", "orjson", "ormsgpack", "propcache", "pydantic_core", "regex",
    "rpds", "sqlalchemy", "tiktoken", "tomli", "ujson", "uuid_utils", "websockets", "wrapt", "xxhash", "yaml", "yarl",
    "zstandard",
})  # fmt: skip
# These may do I/O, but their results have no order or chance of their own, or a boundary records them.
_PREDICTABLE = _PURE | {
    "_cffi_backend", "asyncpg", "cryptography", "google", "grpc", "lxml", "psutil", "psycopg2", "psycopg_binary",
    "uvloop",
}  # fmt: skip
# Nor do these act behind Python's back: they compute, read, or are drivers whose every use dejarun sees.
_KNOWN = _PREDICTABLE | {
    "MySQLdb", "PIL", "_pydevd_bundle", "_pydevd_frame_eval", "_pydevd_sys_monitoring", "_time_machine", "bcrypt",
    "confluent_kafka", "coverage", "debugpy", "hiredis", "matplotlib", "meteorjson", "nacl", "numpy", "pandas",
    "psycopg", "psycopg_c", "pycurl", "pyodbc", "scipy", "sklearn", "threadpoolctl", "tokenizers", "truststore",
    "watchfiles", "zmq",
}  # fmt: skip


def is_one(name: str, file: object) -> bool:
    """Whether a module is native code that did not come with Python, or is one of Python's that opens files."""
    if not isinstance(file, str) or not file.endswith(_SUFFIXES) or name.endswith("__mypyc"):
        return False
    return name in _OF_THE_STANDARD_LIBRARY or callers.owner_of(file) >= callers.LIBRARY


def loaded() -> list[str]:
    modules = [(name, module) for name, module in list(sys.modules.items()) if type(module) is ModuleType]
    return [name for name, module in modules if is_one(name, vars(module).get("__file__"))]


def may_do_io(name: str) -> bool:
    return name.partition(".")[0] not in _PURE


def is_known(name: str) -> bool:
    return name.partition(".")[0] in _KNOWN or name in _OF_THE_STANDARD_LIBRARY


def unpredictable_packages() -> set[str]:
    """The loaded packages whose native code may give another result in each run. `_store` counts for `store` too."""
    packages = {name.partition(".")[0] for name in loaded()} - _PREDICTABLE
    return packages | {package.strip("_").partition("_")[0] for package in packages}
