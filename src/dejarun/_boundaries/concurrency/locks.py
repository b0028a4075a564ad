"""The order in which threads take locks.

Events, semaphores, queues and futures are all built on locks and conditions, so ordering those two orders them all.
A lock is ordered if it was made in a run, and only once that run has a second thread.
The private names were checked against CPython 3.11 to 3.14.
"""

import _thread
import threading
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, TypeVar

from dejarun._boundaries import telemetry
from dejarun._engine import callers, context
from dejarun._engine.context import here
from dejarun._patching.patch import replace, wrap

T = TypeVar("T")


def in_order(what: str, live: Callable[[], T], forced: Callable[[Any], T], alone_too: bool = False) -> T:
    """Run `live` as a place in the order, if there is one to keep here."""
    lane = here()
    if lane is None or not (lane.run.threaded or alone_too) or context.collecting():
        return live()
    caller = callers.caller()
    return live() if caller.importing else lane.run.turn(lane, f"{what} {caller.key}", live, forced)


class OrderedLock:
    """A `Lock` or an `RLock`."""

    __slots__ = ("__weakref__", "real")

    def __init__(self, real: Any) -> None:
        self.real = real

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        real = self.real
        lane = here()
        if lane is None or not lane.run.threaded or (type(real) is _thread.RLock and real._is_owned()):  # type: ignore[attr-defined]
            return real.acquire(blocking, timeout)  # type: ignore[no-any-return]
        got: list[bool] = []

        def take(*args: Any) -> bool:
            got.append(real.acquire(*args))
            return got[0]

        try:
            return in_order("lock", lambda: take(blocking, timeout), lambda taken: taken and take())
        except BaseException:  # Ctrl-C in our own code must not leave the lock held
            if any(got):
                real.release()
            raise

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self.real.release()

    def _is_owned(self) -> bool:
        return self.real._is_owned() if type(self.real) is _thread.RLock else self.real.locked()  # type: ignore[attr-defined,no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def __repr__(self) -> str:
        return repr(self.real)

    def __reduce__(self) -> Any:
        raise TypeError(f"cannot pickle '_thread.{type(self.real).__name__}' object")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.real)


def _ordered(real: Any) -> Any:
    return real if (lane := here()) is None or telemetry.is_making_a_lock(lane) else OrderedLock(real)


def _waiter_lock() -> Any:
    """What a condition that is not ordered blocks on, as when `Thread.start` waits for its thread.

    Whether it has to wait at all is a race that the tape does not settle, so this lock is no place in the order.
    Under the first rules it was one, before Python 3.13.
    """
    is_ordered = (lane := here()) is not None and lane.run.rules < 2 and not isinstance(threading.Lock, type)
    return OrderedLock(_thread.allocate_lock()) if is_ordered else _thread.allocate_lock()


class _LockType(type):
    def __call__(cls) -> Any:
        return _ordered(_thread.allocate_lock())

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _thread.LockType)


def install(module: ModuleType) -> None:
    if module is not threading:
        return _patch_simple_queue(module)
    if isinstance(threading.Lock, type):  # from Python 3.13
        threading.Lock = _LockType("Lock", (), {"__module__": "threading"})  # type: ignore[assignment,misc,unused-ignore]
    else:
        replace(threading, "Lock", lambda: _ordered(_thread.allocate_lock()))
    reentrant = threading.RLock
    replace(threading, "RLock", lambda *args, **kwargs: _ordered(reentrant(*args, **kwargs)))
    threading._allocate_lock = _waiter_lock  # type: ignore[attr-defined]
    _patch_condition()
    is_set = threading.Event.is_set

    @wrap(threading.Event, "is_set")  # it takes no lock
    def _(self: Any) -> bool:
        if type(self._cond._lock) is not OrderedLock:
            return is_set(self)
        return in_order("flag", lambda: is_set(self), lambda was: was)


def _patch_condition() -> None:
    real_wait = threading.Condition.wait

    @wrap(threading.Condition, "wait")
    def _(self: Any, timeout: float | None = None) -> bool:
        if type(self._lock) is not OrderedLock or here() is None or not self._is_owned():
            return real_wait(self, timeout)
        waiter = _thread.allocate_lock()
        waiter.acquire()
        self._waiters.append(waiter)
        saved = self._release_save()
        held = notified = False

        def take_lock_back() -> None:
            nonlocal held
            with context.passthrough():
                self._acquire_restore(saved)
            held = True

        def live() -> bool:
            nonlocal notified
            try:
                notified = waiter.acquire() if timeout is None else waiter.acquire(True, max(timeout, 0))
            finally:
                take_lock_back()
            return notified

        try:
            return in_order("wait", live, lambda was_notified: was_notified and live(), alone_too=True)
        finally:
            if not held:
                take_lock_back()
            if not notified:
                with suppress(ValueError):
                    self._waiters.remove(waiter)


def _patch_simple_queue(queue: Any) -> None:
    """Order `SimpleQueue`, which uses no lock of Python's. Items are numbered, and the tape says who got which."""
    native = queue.SimpleQueue

    class SimpleQueue(native):  # type: ignore[misc,valid-type]
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            self = super().__new__(cls)
            self._putting, self._count = _ordered(_thread.RLock()), 0
            return self

        def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
            with self._putting:
                self._count += 1
                super().put((self._count, item))

        def get(self, block: bool = True, timeout: float | None = None) -> Any:
            got: list[Any] = []

            def live() -> int:
                try:
                    number, item = native.get(self, block, timeout)
                except queue.Empty:
                    return 0
                got.append(item)
                return number  # type: ignore[no-any-return]

            in_order("get", live, lambda number: number and (self._pick(number, got) or live()), alone_too=True)
            if not got:
                raise queue.Empty
            return got.pop()

        def _pick(self, wanted: int, into: list[Any]) -> int:
            with context.passthrough(), self._putting:
                passed: list[Any] = []
                with suppress(queue.Empty):
                    while not into or passed:  # if it is not the first, all go round once, to keep their order
                        entry = native.get(self, False)
                        into.append(entry[1]) if entry[0] == wanted else passed.append(entry)
                for entry in passed:
                    native.put(self, entry)
            return wanted if into else 0

        def put_nowait(self, item: Any) -> None:
            self.put(item)

        def get_nowait(self) -> Any:
            return self.get(False)

        def qsize(self) -> int:
            return in_order("size", super().qsize, lambda size: size)  # type: ignore[no-any-return]

        def empty(self) -> bool:
            return not self.qsize()

    SimpleQueue.__module__, SimpleQueue.__qualname__ = "queue", "SimpleQueue"
    queue.SimpleQueue = SimpleQueue
