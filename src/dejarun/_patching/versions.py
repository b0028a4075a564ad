"""Which versions of a library are patched, and how one that cannot be is left as it was."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

# The oldest version of each package. `scripts/oldest` tests them.
OLDEST = {
    "aiohttp": "3.8.3",
    "anyio": "3.5",
    "asyncpg": "0.27",
    "httpx": "0.23",
    "psycopg": "3.1.18",
    "psycopg2": "2.9.5",
    "psycopg_pool": "3.2",
    "redis": "4.6",
    "sqlalchemy": "1.4.46",
    "urllib3": "1.26.5",
    "uvloop": "0.18",
}


def too_old(package: str) -> str | None:
    """What is wrong with the loaded version of `package`, if it states one that is older than ours."""
    if package not in OLDEST:
        return None
    # A package that is still being imported may have come no further than the module that holds its version.
    holders = (sys.modules.get(name) for name in (package, f"{package}._version"))
    version = next(filter(None, (getattr(holder, "__version__", None) for holder in holders)), "")
    if (found := _numbers(str(version))) and found < _numbers(OLDEST[package]):
        return f"it is {version}, and dejarun needs {OLDEST[package]} or later"
    return None


def _numbers(version: str) -> list[int]:
    digits = ("".join(takewhile(str.isdecimal, part)) for part in version.split("."))
    return [int(part) for part in takewhile(bool, digits)]


@contextmanager
def all_or_nothing(package: str) -> Iterator[None]:
    """If patching fails, put the package's modules and classes back: half of a boundary would break the program."""
    before = [(owner, dict(vars(owner))) for owner in _namespaces(package)]
    try:
        yield
    except Exception:
        for owner, names in before:
            for name, value in list(vars(owner).items()):
                if name in names and value is not names[name]:
                    setattr(owner, name, names[name])
                elif name not in names and isinstance(owner, type):  # an inherited method that was wrapped
                    delattr(owner, name)
        raise


def _namespaces(package: str) -> Iterator[Any]:
    for name, module in list(sys.modules.items()):
        if name.startswith(package) and name.partition(".")[0] == package and module is not None:
            yield module
            for value in list(vars(module).values()):
                # A class may claim the package as its module, or a public module that exports it.
                if issubclass(type(value), type) and value.__module__ in (name, package):
                    yield value
