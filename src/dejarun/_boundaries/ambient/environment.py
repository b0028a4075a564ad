"""Environment variables, set or not. Each is taped when it is first read, and a replay never exports one.

Code that reads them all, as `dict(os.environ)` does, would put every secret of the machine on the tape. So such a read
tapes the names, and the values that the project's source, its settings classes or the `env` setting mention. Any other
value is taped only if the program sends it somewhere: see `held_values`.
"""

import os
import re
import sys
from collections.abc import Iterator
from fnmatch import fnmatch
from types import FrameType, ModuleType
from typing import Any

from dejarun._engine import callers, context, source_digests
from dejarun._engine.context import here
from dejarun._engine.record import held_values
from dejarun._engine.run import Run
from dejarun._engine.variable_reads import reads_of
from dejarun._patching.patch import wrap
from dejarun._providers.catalog import REQUIRED_KEYS

# These steer the interpreter and the tools around it. `PYTHON_ENV` and its like are the program's own.
_is_of_the_tools = re.compile(
    r"PYTHON([A-Z]|_(COLORS|GIL|JIT|CPU_COUNT|HISTORY|BASIC_REPL)$)|(PYTEST|DEJARUN|PYDEVD|DEBUGPY|COVERAGE)_"
).match
_PLUMBING = ("os", "collections.abc", "_collections_abc", __name__)
_FINDS_PROXIES = "urllib.request"  # it reads them all, and keeps only what is always taped
# A tape may not choose these for a real child.
_is_for_a_loader = re.compile(r"LD_|DYLD_|PYTHON|NODE_OPTIONS$|BASH_ENV$").match
_NAMES = "env.names"  # a fact table, with one list: the variables that were set when the program first read them all
_UNKNOWN = "REDACTED"  # for a listed variable whose value is neither on the tape nor set now


class _Environment:
    def __init__(self, run: Run) -> None:
        self.written: set[str] = set()
        self.chosen: set[str] = set()  # of those, the ones that no library set as it was imported
        self.bulk_readers: set[tuple[str, int]] = set()


class _Mentions:
    """The words of the project, which tell the variables that it may take from a copy of the whole environment."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._words: set[str] = set()
        self._files: set[str] = set()
        self.settings_fields: set[str] = set()  # the variables that its settings classes take, in lower case

    def study_the_project(self) -> None:
        for path in set(self._run.facts("source")) - self._files:
            self._files.add(path)
            if path.endswith(".py") and (content := source_digests.read(self._run.paths.of_source(path))):
                self._words.update(re.findall(r"\w+", content.decode(errors="replace").lower()))
        settings = getattr(sys.modules.get("pydantic_settings"), "BaseSettings", None)
        classes = [settings] if settings else []
        for cls in classes:
            classes += cls.__subclasses__()
            prefix = cls.model_config.get("env_prefix") or ""
            for name, field in cls.model_fields.items():
                self.settings_fields.update(re.findall(r"\w+", f"{prefix}{name} {field.validation_alias}".lower()))
        self._words |= self.settings_fields

    def is_mentioned(self, name: str) -> bool:
        lower = name.lower()
        prefixes = (lower[: found.end()] for found in re.finditer("_", lower) if found.start() > 1)
        return (
            lower.endswith("_proxy")
            or not self._words.isdisjoint((lower, lower.partition("__")[0] or lower, *prefixes))
            or any(fnmatch(name, pattern) for pattern in self._run.settings.env)
        )


def written(run: Run) -> set[str]:
    """The variables that the run has set or removed."""
    return run.state(_Environment).written


def chosen(run: Run) -> set[str]:
    """The variables that the run has set or removed, but for those of libraries' imports and of the tools."""
    return run.state(_Environment).chosen


def is_unknown(run: Run, name: str) -> bool:
    """Whether, in a replay, a variable was set in the recording to a value that the tape does not hold."""
    is_known = not run.replaying or name in run.facts("env") or name in written(run)
    return not is_known and name in run.facts(_NAMES).get("listed", ())


def is_inherited(run: Run, name: str, value: str) -> bool:
    """Whether, in a replay, this is the value that a copy of all the variables has."""
    if not run.replaying or name in written(run):
        return False
    return value == (_UNKNOWN if is_unknown(run, name) else run.facts("env").get(name))


def _listed(run: Run, present: set[str]) -> set[str]:
    """The names that a read of all the variables gives, before the run's own changes."""
    if run.replaying and "listed" not in run.facts(_NAMES):
        return present
    listed = set(run.fact(_NAMES, "listed", lambda: sorted(present)))
    # What a fork does for real needs the real variables, unless the program sends them all and so depends on the list.
    return present if run.goes_live and 2 * len(listed & run.facts("env").keys()) < len(listed) else listed


def _in_bulk(run: Run, name: str, now: str | None, reader: str) -> str | None:
    """The value of a variable in a copy of them all. `now` is its real value."""
    if not run.replaying:
        if now is not None and reader != _FINDS_PROXIES:
            with context.passthrough():
                held_values.hold(name, now)
        return now
    if name in run.facts("env"):
        taped: str | None = run.facts("env")[name]
        return now or "" if run.goes_live and _is_for_a_loader(name) else taped
    return _UNKNOWN if now is None and is_unknown(run, name) else now


def _reader() -> tuple[str, int]:
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__") in _PLUMBING:
        frame = frame.f_back
    return frame.f_globals.get("__name__", ""), frame.f_lineno


def install(module: ModuleType) -> None:
    cls: Any = type(os.environ)
    get, put, remove, names = cls.__getitem__, cls.__setitem__, cls.__delitem__, cls.__iter__

    def real(name: str, default: str | None = None) -> str | None:
        try:
            return get(os.environ, name)  # type: ignore[no-any-return]
        except KeyError:
            return default

    def run_for(mapping: Any) -> Run | None:
        lane = here()
        return lane.run if lane is not None and (mapping is os.environ or mapping is os.environb) else None

    @wrap(cls, "__getitem__")
    def _(self: Any, key: Any) -> Any:
        if (run := run_for(self)) is None:
            return get(self, key)
        name, state = os.fsdecode(self.encodekey(key)), run.state(_Environment)
        if reads := reads_of(run):
            reads.by_anyone.add(name)
            if _reader() not in state.bulk_readers and callers.caller().file is not None and not _is_of_the_tools(name):
                reads.by_the_project.add(name)
        if name in state.written:
            return get(self, key)
        is_special = name not in run.facts("env") or _is_of_the_tools(name) or _is_for_a_loader(name)
        if is_special and state.bulk_readers and (reader := _reader()) in state.bulk_readers:
            if (value := _in_bulk(run, name, real(name), reader[0])) is None:
                raise KeyError(key)
            return self.decodevalue(os.fsencode(value))
        if _is_of_the_tools(name):
            return get(self, key)
        is_missing = run.replaying and not run.goes_live and name not in run.facts("env")
        if is_missing and real(name) is not None and callers.caller().file is not None:
            summary = f"{run.site()} reads ${name}, which the tape does not hold, so it has its present value"
            run.drift("miss", f"${name}", summary)
        # An imported tape has no placeholder for the key without which an SDK will not start.
        dummy = "REDACTED" if run.imported and name in REQUIRED_KEYS else None
        if (value := run.fact("env", name, lambda: real(name, dummy))) is None:
            raise KeyError(key)
        return self.decodevalue(os.fsencode(value))

    @wrap(cls, "__setitem__")
    def _(self: Any, key: Any, value: Any) -> None:
        put(self, key, value)
        if (run := run_for(self)) is not None:
            run.state(_Environment).written.add(name := os.fsdecode(key))
            if not callers.importing() and not _is_of_the_tools(name):
                chosen(run).add(name)
            with context.passthrough():
                run.redactor.learn(os.fsdecode(key), os.fsdecode(value))

    @wrap(cls, "__delitem__")
    def _(self: Any, key: Any) -> None:
        if run_for(self) is not None:
            self[key] = self[key]  # in a replay it may be set on the tape alone
        remove(self, key)

    @wrap(cls, "__iter__")
    def _(self: Any) -> Iterator[Any]:
        if (run := run_for(self)) is None:
            return names(self)  # type: ignore[no-any-return]
        state, taped = run.state(_Environment), run.facts("env")
        state.bulk_readers.add(reader := _reader())
        mentions = run.set_up().state(_Mentions)
        with context.passthrough():
            mentions.study_the_project()
        present, own = set(), set()
        for name in names(os.environ):
            if name in state.written:
                own.add(name)
            elif _is_of_the_tools(name) or not mentions.is_mentioned(name):
                present.add(name)
            else:
                run.declare("env", name, real(name))
                if (reads := reads_of(run)) and name.lower() in mentions.settings_fields:
                    reads.by_anyone.add(name)
                    reads.by_the_project.add(name)
        if reader[0] != _FINDS_PROXIES:
            present = _listed(run, present) - state.written
        present = (present - taped.keys()) | own
        present |= {name for name, value in list(taped.items()) if value is not None and name not in state.written}
        return (self.decodekey(os.fsencode(name)) for name in sorted(present))
