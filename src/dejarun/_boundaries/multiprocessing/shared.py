"""What a program shares with its `multiprocessing` children: queues, pipes, events, locks and values.

Each use by the parent is on the tape. A replay makes the same objects, and nothing passes through them.
The private names were checked against CPython 3.11 to 3.14.
"""

import multiprocessing
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from dejarun._boundaries.concurrency.locks import in_order
from dejarun._boundaries.multiprocessing import jobs
from dejarun._boundaries.subprocess import readiness
from dejarun._engine import context
from dejarun._patching.patch import wrap
from dejarun.ext import Call, Lane, here, patch_method

# Methods that are steps, then those that are polled and so have no number.
_METHODS = {
    "Queue": ("put get close join_thread cancel_join_thread", "empty full qsize"),
    "JoinableQueue": ("put task_done join", ""),
    "SimpleQueue": ("put get", "empty"),
    "Event": ("set clear wait", "is_set"),
    "Condition": ("wait notify notify_all", ""),
    "Barrier": ("wait reset abort", ""),
    "Semaphore": ("", "get_value"),
    "Connection": ("send recv send_bytes recv_bytes", "poll"),
    "SynchronizedArray": ("__setitem__", "__getitem__"),
}


def install(module: ModuleType) -> None:
    for name, (steps, polls) in _METHODS.items():
        if isinstance(cls := vars(module).get(name), type) and cls.__module__ == module.__name__:
            for method in f"{steps} {polls}".split():
                wrap(cls, method)(_taped(getattr(cls, method), method, numbered=method in steps.split()))
    match module.__name__.rpartition(".")[2]:
        case "queues":
            _name_instances(module.Queue, module.SimpleQueue)
        case "connection":
            _install_connection(module)
        case "synchronize":
            _install_synchronize(module)
        case "sharedctypes":
            _install_sharedctypes(module)
        case "heap":
            patch_method(module.BufferWrapper, "__init__", always=True)(_allocate_buffer)
        case "shared_memory":
            patch_method(module.SharedMemory, "__init__", always=True)(_allocate_block)


def call_on(lane: Lane, name: str, method: str, arguments: Any, numbered: bool = True) -> Call:
    request = {"object": name, "method": method, "arguments": jobs.describe(lane.run, arguments)}
    return Call("process", f"{name}: {method}", request, numbered)


def _taped(real: Callable[..., Any], method: str, numbered: bool) -> Callable[..., Any]:
    def taped(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (name := jobs.name_of(self)) is None or (lane := here()) is None:
            if type(self).__name__ != "Connection":  # the library has pipes of its own
                jobs.report_foreign(self)
            return real(self, *args, **kwargs)
        # The other methods take only a time-out, which is often what is left of a longer one.
        sent = [args, kwargs] if method.startswith(("put", "send", "__", "write")) else None
        call = call_on(lane, name, method, sent, numbered)
        return lane.cross(call, lambda: real(self, *args, **kwargs), jobs.results(lane.run, call.name))

    return taped


def _name_instances(*classes: Any) -> None:
    def initialize(lane: Lane, real: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        real(self, *args, **kwargs)
        jobs.give_name(lane, self)

    for cls in classes:
        patch_method(cls, "__init__")(initialize)


def _install_connection(module: Any) -> None:
    @patch_method(module, "Pipe")
    def _(lane: Lane, pipe: Any, duplex: bool = True) -> Any:
        for end in (ends := pipe(duplex)):
            jobs.give_name(lane, end)
        return ends

    @patch_method(module, "wait")
    def _(lane: Lane, wait: Any, object_list: Any, timeout: float | None = None) -> Any:
        waited, sentinels = list(object_list), lane.run.state(jobs.Sharing).sentinels
        if not any(each in sentinels if type(each) is int else jobs.name_of(each) for each in waited):
            return wait(waited, timeout)
        ready = readiness.taped(lambda: list(map(waited.index, wait(waited, timeout))))
        return [waited[index] for index in ready if index < len(waited)]

    @patch_method(module.Connection, "recv_bytes_into")
    def _(lane: Lane, read_into: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if jobs.name_of(self):
            lane.run.uncaptured("`recv_bytes_into` on a pipe to a child", "use `recv_bytes`")
        return read_into(self, *args, **kwargs)


def _install_synchronize(module: Any) -> None:
    _name_instances(module.Event, module.Condition, module.Barrier)
    cls = module.SemLock

    @patch_method(cls, "__init__")
    def _(lane: Lane, initialize: Any, self: Any, *args: Any, ctx: Any) -> None:
        replaying = lane.run.replaying
        with context.passthrough():  # other start methods would start a process to track the semaphore
            initialize(self, *args, ctx=multiprocessing.get_context("fork") if replaying else ctx)
        jobs.give_name(lane, self)
        if not isinstance(self, module.Semaphore):
            self.acquire = _ordered(self._semlock.acquire, lambda real: real())
            return
        # Children change its count, so in a replay the real one means nothing.
        self.acquire = _ordered(self._semlock.acquire, lambda _: True, always=True)
        if replaying:
            self.release = lambda: None

    wrap(cls, "__enter__")(lambda self: self.acquire())
    wrap(cls, "__exit__")(lambda self, *_: self.release())


def _ordered(real: Callable[..., bool], take: Callable[[Any], bool], always: bool = False) -> Callable[..., bool]:
    def acquire(block: bool = True, timeout: float | None = None) -> bool:
        may_fail = not block or timeout is not None
        return in_order("shared lock", lambda: real(block, timeout), lambda got: got and take(real), always or may_fail)

    return acquire


def _install_sharedctypes(module: Any) -> None:
    _name_instances(module.SynchronizedBase)
    single, string = module.Synchronized, module.SynchronizedString
    for cls, name in ((single, "value"), (string, "value"), (string, "raw")):
        real = getattr(cls, name)
        setattr(cls, name, property(_taped(real.fget, f"read {name}", False), _taped(real.fset, f"write {name}", True)))

    def watch(owner: Any, name: str) -> None:
        real = getattr(owner, name)

        @wrap(owner, name)
        def _(*args: Any, **kwargs: Any) -> Any:
            result = real(*args, **kwargs)
            is_raw = sys._getframe(1).f_globals is not vars(module) and not isinstance(result, module.SynchronizedBase)
            if is_raw and (lane := here()) is not None:
                lane.run.state(jobs.Sharing).note(raw_memory=True)
            return result

    for name in ("RawValue", "RawArray", "Value", "Array", "copy"):
        watch(module, name)
    watch(module.SynchronizedBase, "get_obj")


def _allocate_buffer(lane: Lane | None, real: Any, self: Any, size: int) -> None:
    with context.passthrough():  # its file is only memory
        real(self, size)


def _allocate_block(lane: Lane | None, real: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    if lane is not None:
        lane.run.uncaptured("a block of `multiprocessing.shared_memory`")
    with context.passthrough():
        real(self, *args, **kwargs)
