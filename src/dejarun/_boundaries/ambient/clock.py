"""Clocks and sleeps. Each clock is taped in nanoseconds, and every function that reads it is derived from that."""

import gc
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from dejarun._engine import callers
from dejarun._engine.context import here
from dejarun._patching import import_hook, patch

_SECOND = 10**9
travels: list[object] = []  # time-machine's. While it has any, the wall clock is the program's own, and is not taped
_swaps: list[tuple[dict[str, Any], str, Any]] = []  # for each replaced function: its namespace, name and original


def _freezer(name: str) -> Any:
    """freezegun's module, if it has put a fake in place of this function of `time`. It keeps the real one."""
    api = sys.modules.get("freezegun.api")
    return api if api is not None and getattr(time, name) is getattr(api, f"fake_{name}", None) else None


def _real(name: str) -> Any:
    return getattr(api, f"real_{name}") if (api := _freezer(name)) else getattr(time, name)


def _replace(name: str, function: Callable[..., Any]) -> None:
    original, found, api = _real(name), getattr(time, name), _freezer(name)
    setattr(time, name, original)
    patch.replace(time, name, function)
    _swaps.append((vars(time), name, original))
    if api is not None:  # it puts the replacement there when it stops
        setattr(api, f"real_{name}", getattr(time, name))
        setattr(time, name, found)


real_monotonic = _real("monotonic")
_wall = _real("time_ns")


@contextmanager
def unpatched() -> Iterator[None]:
    """Put the interpreter's own functions back for a moment, for native code that takes them to be such."""
    found = [(names, name, names[name]) for names, name, _ in _swaps]
    _put(_swaps)
    try:
        yield
    finally:
        _put(found)


def _put(entries: list[tuple[dict[str, Any], str, Any]]) -> None:
    for names, name, function in entries:
        names[name] = function
    if (module := sys.modules.get("datetime")) is not None:
        import ctypes

        for name in ("date", "datetime"):
            ctypes.pythonapi.PyType_Modified(ctypes.py_object(_real_class(module, name)))


def _real_class(module: ModuleType, name: str) -> Any:
    """Find a class of `datetime`, though freezegun may have put a subclass in its place."""
    return next(cls for cls in getattr(module, name).__mro__ if cls.__name__ == name)


def install(module: ModuleType) -> None:
    if module is time:
        for name in ("time", "monotonic", "perf_counter", "process_time", "thread_time"):
            _patch_clock(name)
        _patch_clock_by_number()
        _patch_calendar()
        _patch_sleep()
        import_hook.around_import("_time_machine", unpatched)
    else:
        _patch_datetime(_real_class(module, "datetime"))


def _patch_clock(name: str) -> None:
    seconds, nanoseconds, is_wall = _real(name), _real(f"{name}_ns"), name == "time"

    def in_seconds() -> float:
        lane = None if travels and is_wall else here()
        return seconds() if lane is None else lane.run.number(lane, name, nanoseconds, True) / 1e9  # type: ignore[no-any-return]

    def in_nanoseconds() -> int:
        lane = None if travels and is_wall else here()
        return nanoseconds() if lane is None else lane.run.number(lane, name, nanoseconds, True)  # type: ignore[no-any-return]

    _replace(name, in_seconds)
    _replace(f"{name}_ns", in_nanoseconds)


def _patch_clock_by_number() -> None:
    seconds, nanoseconds = time.clock_gettime, time.clock_gettime_ns

    def in_nanoseconds(clock: int, /) -> int:
        lane = None if travels and clock == time.CLOCK_REALTIME else here()
        if lane is None:
            return nanoseconds(clock)
        return lane.value(f"clock{clock}", lambda: nanoseconds(clock), clock=True)

    _replace("clock_gettime", lambda clock, /: seconds(clock) if here() is None else in_nanoseconds(clock) / 1e9)
    _replace("clock_gettime_ns", in_nanoseconds)


def _now() -> int | None:
    lane = None if travels else here()
    return None if lane is None else lane.run.number(lane, "time", _wall, True)


def _patch_calendar() -> None:
    localtime, asctime, strftime = _real("localtime"), time.asctime, _real("strftime")

    def defaulting_to_now(convert: Callable[[float | None], Any]) -> Callable[..., Any]:
        def converter(seconds: float | None = None, /) -> Any:
            if seconds is None and (now := _now()) is not None:
                seconds = now // _SECOND
            return convert(seconds)

        return converter

    local = defaulting_to_now(localtime)
    for name in ("localtime", "gmtime", "ctime"):
        _replace(name, defaulting_to_now(_real(name)))
    _replace("asctime", lambda *when: asctime(*when or (local(),)))
    _replace("strftime", lambda form, /, *when: strftime(form, *when or (local(),)))


def _patch_sleep() -> None:
    real = time.sleep

    def sleep(seconds: float, /) -> None:
        if (lane := here()) is None or (caller := callers.caller()).importing:
            real(seconds)
        else:
            lane.run.turn(lane, f"sleep {caller.key}", lambda: real(seconds), lambda _: None)

    _replace("sleep", sleep)


def _patch_datetime(datetime: Any) -> None:
    """Tape `now` and `utcnow` in place, so pickles, subclasses and compiled libraries see the real `datetime`."""
    members = gc.get_referents(datetime.__dict__)[0]
    real_now, real_utcnow = members["now"], members["utcnow"]
    from_timestamp = members["fromtimestamp"]  # the real `now` does not call a subclass's own

    def now(cls: Any, tz: Any = None) -> Any:
        if (taped := _now()) is None:
            return real_now(cls, tz)
        return from_timestamp(cls, taped // 1000 / 1e6, tz)

    def utcnow(cls: Any) -> Any:
        real = real_utcnow(cls)  # it may warn
        if (taped := _now()) is None:
            return real
        return cls(*time.gmtime(taped // _SECOND)[:6], taped % _SECOND // 1000)

    for function, original in ((now, real_now), (utcnow, real_utcnow)):
        function.__doc__, function.__qualname__ = original.__doc__, original.__qualname__
        _swaps.append((members, function.__name__, original))
        _put([(members, function.__name__, classmethod(function))])
