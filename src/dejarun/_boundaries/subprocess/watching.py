"""Standard input and ways to a child, when an event loop watches them, as for `add_reader` and `connect_read_pipe`.

Each time that the loop finds one ready is an event on the tape. What the callback then reads is taped as any read is.
The private names were checked against CPython 3.11 to 3.14.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from dejarun._boundaries.subprocess import descriptors
from dejarun._boundaries.subprocess.child import number_of
from dejarun._engine.run import Run
from dejarun._patching.patch import wrap
from dejarun.ext import Call, Crossing, Lane, NotOnTape, here, patch_method

_WATCHES = "_dejarun_watches"  # the attribute of a loop that holds its `_Watch`es, by direction and descriptor


class _Watch:
    """One callback on one descriptor. With no crossing, the tape lacks it, and it is never called."""

    def __init__(self, crossing: Crossing | None) -> None:
        self.crossing = crossing
        self.is_wanted = True


def named_by_libraries(_: Run) -> dict[int | None, str]:
    """A run's other descriptors whose readiness is taped, each with a name that is the same in a replay."""
    return {}


def install(module: ModuleType) -> None:
    # asyncio's transports and its public methods both call the private ones.
    cls, prefix = (asyncio.selector_events.BaseSelectorEventLoop, "_") if module is asyncio else (module.Loop, "")
    for direction in ("reader", "writer"):
        _patch(cls, direction, prefix)
    if module is not asyncio:
        _patch_native_pipes(cls)


def _patch(cls: Any, direction: str, prefix: str) -> None:
    add, remove = getattr(cls, f"{prefix}add_{direction}"), getattr(cls, f"{prefix}remove_{direction}")

    def end(loop: Any, file: Any) -> bool:
        watches = vars(loop).get(_WATCHES)
        watch: _Watch | None = watches.pop((direction, number_of(file)), None) if watches else None
        if watch is not None:
            watch.is_wanted = False
            if watch.crossing is not None:
                watch.crossing.only_live(lambda: remove(loop, file))
                watch.crossing.close()
        return watch is not None

    @wrap(cls, f"{prefix}add_{direction}")
    def _(self: Any, file: Any, callback: Callable[..., object], *args: Any) -> Any:
        lane = here()
        if lane is None or lane.run.rules < 2 or lane.run.imported:
            return add(self, file, callback, *args)
        if (name := descriptors.name_of(file) or lane.run.state(named_by_libraries).get(number_of(file))) is None:
            return add(self, file, callback, *args)
        end(self, file)
        call = Call("machine", f"watch {name}", {"op": f"add_{direction}", "about": [name]}, False, optional=True)
        try:
            crossing = lane.begin(call)
        except NotOnTape:
            watch = _Watch(None)
        else:
            watch = _Watch(crossing)
            push = crossing.listen("loop", self, lambda *_: watch.is_wanted and callback(*args))  # type: ignore[arg-type]
            crossing.answer("added", lambda: add(self, file, push, "ready", None, False) and None)
        vars(self).setdefault(_WATCHES, {})[direction, number_of(file)] = watch
        return None

    @wrap(cls, f"{prefix}remove_{direction}")
    def _(self: Any, file: Any) -> Any:
        return end(self, file) or remove(self, file)


def _patch_native_pipes(cls: Any) -> None:
    """Give pipes asyncio's own transports, since uvloop would read and write them in native code."""
    for name in ("add_reader", "remove_reader", "add_writer", "remove_writer"):
        setattr(cls, f"_{name}", getattr(cls, name))
    for name, kind in (("read", "_UnixReadPipeTransport"), ("write", "_UnixWritePipeTransport")):
        patch_method(cls, f"connect_{name}_pipe")(partial(_connect, getattr(asyncio.unix_events, kind)))


async def _connect(transport_class: Any, lane: Lane, real: Any, self: Any, protocol_factory: Any, pipe: Any) -> Any:
    if lane.run.rules < 2 or descriptors.name_of(pipe) is None:
        return await real(self, protocol_factory, pipe)
    protocol, made = protocol_factory(), self.create_future()
    transport = transport_class(self, pipe, protocol, made)
    await made
    return transport, protocol
