"""What the parts of `multiprocessing` share: a call in another process as a step, and its worker's output."""

import functools
import itertools
import operator
import os
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from dejarun._boundaries.subprocess import own_code
from dejarun._boundaries.subprocess.output import Output, Relay
from dejarun._engine import context
from dejarun._engine.run import Run
from dejarun._errors import or_a_boundary
from dejarun.ext import TYPED, Call, Codec, Data, Lane, values

NAME = "_dejarun_name"  # the attribute that names an object shared with children
STREAMS = "_dejarun_streams"  # the attribute of a process that redirects its output
OF_A_REAL_POOL = "_dejarun_of_a_real_pool"  # marks its own queues, which its finalizer may use in any thread
_UNSTORED = "$unstored"
_DEEPEST = 8


class Sharing:
    """What a run shares with its children."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._counts: dict[tuple[int, str], itertools.count[int]] = {}
        self.sentinels: set[int] = set()
        self._has_children = self._has_raw_memory = False

    def name(self, lane: Lane, kind: str) -> str:
        n = next(self._counts.setdefault((lane.n, kind), itertools.count(1)))
        return f"{kind} {n}" if lane is self._run.root else f"{kind} {n} of lane {lane.n}"

    def note(self, *, child: bool = False, raw_memory: bool = False) -> None:
        self._has_children |= child
        self._has_raw_memory |= raw_memory
        if self._has_children and self._has_raw_memory:
            self._has_raw_memory = False
            self._run.uncaptured(
                "raw memory shared with a child", or_a_boundary("use a `Value` or `Array` with its lock")
            )


def give_name(lane: Lane, thing: Any, kind: str | None = None) -> None:
    vars(thing)[NAME] = lane.run.state(Sharing).name(lane, kind or type(thing).__name__)


def name_of(thing: Any) -> str | None:
    """Give a shared object's name. Not by `getattr`, which a proxy would send to its manager."""
    try:
        return object.__getattribute__(thing, "__dict__").get(NAME)  # type: ignore[no-any-return]
    except AttributeError:
        return None


def report_foreign(thing: Any) -> None:
    """Report a use of something that no boundary saw being made."""
    if (lane := context.here()) is not None and not hasattr(thing, OF_A_REAL_POOL):
        what = f"a {type(thing).__name__} of `multiprocessing` that was made outside the run"
        lane.run.uncaptured(what, or_a_boundary("make it inside the run"))


def function_name(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__qualname__", None)
    return name if isinstance(name, str) else type(function).__qualname__


def describe(run: Run, thing: Any, depth: int = 0) -> Data:
    """Something sent to a child, as data to compare. Code goes by its name, and its file is checked for edits."""
    if type(thing) in values.SCALARS:
        return thing
    if (name := name_of(thing)) is not None:
        return f"<{name}>"
    if isinstance(thing, FunctionType | BuiltinFunctionType | type):
        _check_code(run, thing)
        return f"{thing.__module__}.{thing.__qualname__}"
    if depth >= _DEEPEST:
        return _stored(thing, f"<{type(thing).__qualname__}>")

    def inner(part: Any) -> Data:
        return describe(run, part, depth + 1)

    if type(thing) in (list, tuple):
        return [inner(item) for item in thing]
    if type(thing) is dict:
        if all(type(key) is str for key in thing):
            return {key: inner(item) for key, item in thing.items()}
        return [[inner(key), inner(item)] for key, item in thing.items()]
    if isinstance(thing, functools.partial):
        return inner({"function": thing.func, "args": thing.args, "kwargs": thing.keywords})
    if isinstance(thing, MethodType):
        return inner({"function": thing.__func__, "self": thing.__self__})
    _check_code(run, type(thing))
    if type(thing).__module__.startswith("multiprocessing.") and type(thing).__module__ != "multiprocessing.context":
        return f"<{type(thing).__qualname__}>"
    if (stored := _stored(thing, None)) is not None:
        return stored
    return inner({"type": type(thing), "state": dict(getattr(thing, "__dict__", {}))})


def _stored(thing: Any, otherwise: Data) -> Data:
    try:
        with context.passthrough():
            return values.dump(thing)
    except values.Unstorable:
        return otherwise


def _check_code(run: Run, code: Any) -> None:
    file = getattr(sys.modules.get(code.__module__), "__file__", None)
    if isinstance(file, str) and file.endswith(".py"):
        own_code.check_file(run, os.path.abspath(file))


def job_call(run: Run, function: Any, args: Any, kwargs: Any, name: str | None = None) -> Call:
    request = describe(run, {"function": function, "args": args, "kwargs": kwargs})
    return Call("process", name or function_name(function), request)


def results(run: Run, source: str) -> Codec[Any]:
    """The codec for what another process hands back. What cannot be stored is reported, and is still handed on."""
    what, cure = f"a result of {source} that cannot be stored", "have the child hand back plain data"

    def dump(result: Any) -> Data:
        try:
            return values.dump(result)
        except values.Unstorable as problem:
            run.uncaptured(f"{what} ({problem})", cure)
            return {_UNSTORED: str(problem)}

    def load(data: Data) -> Any:
        if type(data) is dict and _UNSTORED in data:
            run.uncaptured(f"{what} ({data[_UNSTORED]})", cure)
        return values.load(data)

    return Codec(dump, load)


def flush_streams() -> None:
    """Flush the standard streams, as `multiprocessing` does when it starts a process, but in a replay too."""
    from multiprocessing import util

    util._flush_std_streams()  # type: ignore[attr-defined]  # checked against CPython 3.11 to 3.14


class _Later:
    """A call that is made when this is unpickled, in a new interpreter that need not import dejarun."""

    def __init__(self, function: Any, *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


class Streams:
    """Gives a relay's channels to workers as their standard output and error, however they are started."""

    def __init__(self, relay: Relay) -> None:
        self._inlets = {fd: inlet for fd in (1, 2) if (inlet := relay.instead_of(fd)) != fd}

    def apply(self) -> None:
        for fd, inlet in self._inlets.items():
            os.dup2(inlet, fd)

    def __reduce__(self) -> Any:
        from multiprocessing.reduction import DupFd

        # Each descriptor may be passed only once.
        passed = {inlet: _Later(operator.methodcaller("detach"), DupFd(inlet)) for inlet in set(self._inlets.values())}
        return len, ([_Later(os.dup2, passed[inlet], fd) for fd, inlet in self._inlets.items()],)


class Redirecting:
    """A `multiprocessing` context whose processes write to a relay."""

    def __init__(self, real: Any, relay: Relay) -> None:
        self._real, self._streams = real, Streams(relay)

    def Process(self, *args: Any, **kwargs: Any) -> Any:
        process = self._real.Process(*args, **kwargs)
        setattr(process, STREAMS, self._streams)
        return process

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class Workers:
    """The processes behind a pool or a manager, as one step that lasts as long as they do."""

    def __init__(self, lane: Lane, kind: str, settings: dict[str, Any]) -> None:
        self.run = run = lane.run
        sharing = run.state(Sharing)
        sharing.note(child=True)
        self._name = sharing.name(lane, kind)
        self._crossing = lane.begin(Call("process", kind, describe(run, {"start": kind, **settings})))
        self.only_live = self._crossing.only_live
        self._relay = Relay(run.state(Output))
        self._ended = False

    def start(self, live: Callable[[], Any]) -> Any:
        try:
            result = self._crossing.answer("start", live, TYPED, last=lambda _: False)
        except BaseException:
            self._relay.close()
            raise
        self._relay.start(self._name)
        return result

    def redirecting(self, real: Any) -> Redirecting:
        """Wrap a context so that its processes write to the relay. Call it on the live side of `start`."""
        return Redirecting(real, self._relay)

    def end(self, live: Callable[[], object]) -> None:
        """End the step. `live` returns when the processes have ended."""
        if self._ended or self.run.finished:
            return self.only_live(live)
        self._ended = True
        self._crossing.answer("end", lambda: live() and None, last=True)
        self._relay.close()
        self._relay.catch_up()
