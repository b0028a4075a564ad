"""Keeps the project's modules from acting as pytest imports them, where only marked tests need them.

An import is on no tape. So it may make clients, open files and read, and is refused what a replay would do twice.
"""

import os
import re
import sys
import tempfile
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pytest

from dejarun._boundaries import registry
from dejarun._boundaries.concurrency import preexisting
from dejarun._boundaries.files import older, on_behalf
from dejarun._boundaries.files.patching import underlying
from dejarun._boundaries.native import blocks
from dejarun._engine import callers, context
from dejarun._engine.paths import Paths
from dejarun._patching.import_hook import when_imported
from dejarun._seal import audit, bystanders
from dejarun._session.scratch import make_scratch, remove_scratch

_CURE = (
    "Marked tests need this import, which is on no tape, so each replay would do that again. Move the call into a "
    "fixture, or under `if __name__ == '__main__':`, and run `pytest --dejarun=record`."
)
_STORE_CURE = "Open an embedded store in a fixture, under `tmp_path`, or inside a function with `@dejarun.boundary`."
_LOOK_AFTER_THEMSELVES = ("platform", "ctypes.util", "uuid", "multiprocessing.")
_ONLY_ASKS = re.compile(r"(\S*/)?git (rev-parse|describe|status)( \S+)*|\S+ --version").fullmatch
_CHANGES_DATA = re.compile(
    r"(^|;|\)|\bas\s*\()\s*(insert|replace|update|delete|merge|truncate|drop|alter)\s", re.IGNORECASE
).search


def _watch_statements(psycopg: Any) -> None:
    if convert := getattr(psycopg.Cursor, "_convert_query", None):
        psycopg.Cursor._convert_query = lambda self, sql, *rest: audit.executing(sql) or convert(self, sql, *rest)  # type: ignore[func-returns-value]


class ImportSeal:
    """A plugin. `marked` has the files with marked tests, and `shared` those that unmarked tests import."""

    def __init__(self, project: str, marked: set[str], shared: set[str]) -> None:
        self._paths, self._marked, self._shared = Paths(project), marked, shared
        self._refusals: list[str] = []
        self._writable: set[str] = set()
        registry.install(project)
        preexisting.patch_once()
        audit.install()
        blocks.raise_before_threads(project, make_scratch, remove_scratch)
        tempfile.gettempdir()  # the first call writes a file, to try the folder
        for event in ("tempfile.mkdtemp", "tempfile.mkstemp"):
            audit.watch(event, self._on_temporary)
        when_imported("psycopg", _watch_statements)
        underlying["io.open"] = partial(self._open, underlying["io.open"])

    @contextmanager
    def raised(self) -> Iterator[list[str]]:
        """Gives what was refused, even if the module swallowed the error."""
        self._refusals, previous, bystanders.imports = [], bystanders.imports, self
        self._let_write()
        blocks.tell("imports", ["", *self._shared])
        (period := blocks.FencedPeriod()).set(True)
        try:
            yield (refusals := self._refusals)
        finally:
            period.set(False)
            bystanders.imports = previous
            blocks.tell("imports", [])
            if (refused := period.refused()) is not None:
                refusals.append(f"dejarun refused {refused[0]}, made by native code at import. {_CURE} {_STORE_CURE}")

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        with self.raised() as refusals:
            report = yield
        if refusals:
            report.outcome, report.longrepr, report.result = "failed", refusals[0], []
            collector.config.option.continue_on_collection_errors = True
            is_left_out = isinstance(collector, pytest.Module) and os.path.realpath(collector.path) not in self._marked
            if is_left_out and collector.config.option.markexpr == "dejarun":
                report.outcome, report.longrepr = "skipped", (str(collector.path), 1, refusals[0])
        return report

    def is_sealed(self) -> bool:
        """Whether the import that is under way is the project's, and no unmarked test's."""
        is_found = False
        for frame in callers.outward(sys._getframe(1)):
            name = str(frame.f_globals.get("__name__"))
            is_a_module = frame.f_code.co_name == "<module>" and frame.f_code.co_filename[:1] != "<"
            if is_a_module and name != "__main__" and callers.owner(frame) == callers.USER:
                if context.call_through(partial(os.path.realpath, frame.f_code.co_filename)) in self._shared:
                    return False
                is_found = True
            elif not is_found and (is_a_module or name.startswith(_LOOK_AFTER_THEMSELVES)):
                return False
        return is_found

    def allows(self, verb: str, subject: Any) -> bool:
        if verb == "start":
            return isinstance(subject, list | tuple) and bool(_ONLY_ASKS(" ".join(map(os.fsdecode, subject))))
        if verb == "send":
            return bytes(subject[:8]).startswith((b"GET ", b"HEAD ", b"CONNECT "))
        if verb == "execute":
            return not _CHANGES_DATA(subject.decode(errors="replace") if isinstance(subject, bytes) else str(subject))
        is_housekeeping = not on_behalf.is_program(on_behalf.find(self._paths.portable(subject)))
        if verb == "open the database":  # its statements are judged one by one
            self._let_write(*(subject + suffix for suffix in ("", "-journal", "-wal", "-shm")))
        elif verb == "write to" and is_housekeeping and not os.path.isdir(subject):
            self._let_write(subject)
        return is_housekeeping or verb in ("make the folder", "open the database")

    def _let_write(self, *paths: str) -> None:
        """Tell the fence of files that were allowed here. It cannot tell a write of Python's from a native one."""
        self._writable.update(paths)
        blocks.tell("imports may write", [*self._writable])

    def refuse(self, what: str) -> str:
        self._refusals.append(f"dejarun refused {what} ({callers.site(self._paths)}). {_CURE}")
        return self._refusals[-1]

    def _on_temporary(self, path: str | bytes) -> None:
        if bystanders.imports is self and not os.path.lexists(path):
            bystanders.temporary.add(real := os.path.realpath(os.fsdecode(path)))
            self._let_write(real)

    def _open(self, real: Any, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        """Opening a file to add to it changes nothing, until it is written. A log is not emptied."""
        is_for_writing = isinstance(file, str | os.PathLike) and set(str(mode)) & set("wa+")
        if bystanders.imports is self and is_for_writing and bystanders.is_sealed():
            path = os.path.realpath(file)
            caller = on_behalf.find(self._paths.portable(path))
            is_held = caller is on_behalf.Caller.LOG or (on_behalf.is_program(caller) and "w" not in mode)
            if is_held and not (bystanders.is_temporary(path) or path.startswith(("/dev/", "/proc/"))):
                with context.passthrough():
                    older.watch(opened := real(file, mode.replace("w", "a"), *args, **kwargs))
                return opened
        return real(file, mode, *args, **kwargs)
