"""The recorded order of events, enforced on a replay.

Events are numbered by their place on the tape. One is released when all before it have been, and when the thread that
took the last one (the *runner*) is waiting again: so threads run one at a time between events. An edit can leave events
that nobody will ask for. Once the whole process is at rest, they are passed over.

Say that threads A and B each ask a model and then append to a list under a lock. The tape holds: 0 B's reply, 1 B's
lock, 2 A's reply, 3 A's lock. In a replay A may ask first, but it waits for event 2. B takes 0 and 1 and appends, and
only when B waits or ends does A get its reply. So the list is in the recorded order.
"""

import _thread
from collections.abc import Callable
from time import monotonic, process_time, sleep, thread_time
from typing import NamedTuple, Protocol

from dejarun._engine import context
from dejarun._engine.order import idle

NEVER = 1 << 62  # the place of an event that the tape does not hold
_SAMPLE = 0.002  # seconds between looks at the process
_SAMPLES_FOR_BLOCKED = 2  # at rest for this long, the runner is blocked on something that is no event
_SAMPLES_FOR_STALL = 100
_SAMPLES_FOR_SURE_STALL = 5  # when every thread is known to be waiting for the order
_SPIN_SECONDS = 10  # an edited program that is busy for this long without an event may be polling for one
_DEADLOCK_SECONDS = 10  # nothing comes to a replay from outside, so after this long at rest it never will
_SIGNAL_SECONDS = 1  # a busy program gets a recorded signal after this much processor time


class Waiter(NamedTuple):
    event: int
    wake: Callable[[], object]
    lane: int | None = None  # set where the whole lane is held up
    needy: bool = True  # False for an idle loop with nothing to wait for


class Program(Protocol):
    """What the order needs to know of the replay."""

    @property
    def threaded(self) -> bool: ...

    @property
    def finished(self) -> bool: ...

    def is_paused(self) -> bool: ...

    def is_edited(self) -> bool: ...

    def on_deadlock(self) -> None: ...

    def on_stall(self, nothing_left: bool) -> bool:
        """Try to get the program going without passing over events; say whether anything was done."""


class Order:
    def __init__(self, program: Program) -> None:
        self.head = 0
        self.is_recorded = True
        self.signals: dict[int, int] = {}  # event -> signal number
        self.hurried = False  # after a divergence, nothing is worth waiting for
        self.ends_with_the_run = False  # the process goes on afterwards, so no thread may be left waiting
        self._program = program
        self._lanes: list[int | None] = []
        self._done = bytearray()
        self._lock = _thread.RLock()
        self._runner: int | None = None
        self._waiters: dict[int, Waiter] = {}
        self._progress = 0
        self._last_event = 0.0
        self._used = 0.0  # the processor time of the process at the last event
        self._watching = False
        self._used_in_watching = 0.0

    def work_done(self) -> float:
        """The processor time of the process, without what looking out for stalls has cost."""
        return process_time() - self._used_in_watching

    def add(self, lane: int | None, count: int = 1) -> int:
        """Append events, and give the first. `lane` is given if only that lane can take them."""
        self._lanes += [lane] * count
        self._done += bytes(count)
        return len(self._done) - count

    def choose(self, events: list[int]) -> int:
        """Which of these, that are all asked for, is to go first."""
        return min(events)

    def is_past(self, event: int) -> bool:
        return event < self.head or (event != NEVER and bool(self._done[event]))

    def take(self, waiter: Waiter) -> bool:
        """Take an event if its time has come. If not, the thread is waiting, and is woken when it may have."""
        me = _thread.get_ident()
        with self._lock:
            self._waiters[me] = waiter
            if self._runner == me:
                self._runner = None
            if waiter.event != self.head:
                self._pass_orphans(waiter)
            if self._runner is None and waiter.event <= self.head:
                del self._waiters[me]
                self._runner = me
                self._mark(waiter.event)
                return True
            self._wake_next()
            self.watch()
            return False

    def go_on(self, event: int, count: int = 1) -> bool:
        """Take events in a row if they are the next, this thread took the last, and nobody waits."""
        with self._lock:
            if event != self.head or self._waiters or self._runner != _thread.get_ident():
                return False
            self._done[event : event + count] = b"\1" * count
            self._mark(event)
            return True

    def wait(self, event: int, lane: int | None, until: Callable[[], bool] | None = None) -> None:
        """Block until `event` is taken, or `until()` holds when the thread is woken."""
        if context.collecting():  # the collector keeps no order
            return self.drop(event)
        if until is None and self.go_on(event):
            return None
        gate = _thread.allocate_lock()

        def wake() -> None:
            if gate.locked():
                gate.release()

        waiter = Waiter(event, wake, lane)
        interrupted = self._waiters.get(_thread.get_ident())  # by a signal handler, which is waiting in its turn
        try:
            while True:
                gate.acquire(False)
                is_over = self.ends_with_the_run and self._program.finished
                if is_over or (until is not None and until()) or self.take(waiter):
                    return None
                gate.acquire()
        except BaseException:
            self.drop(event)
            raise
        finally:
            self.stop_waiting()
            if interrupted is not None:
                interrupted.wake()

    def stop_waiting(self) -> None:
        with self._lock:
            self._waiters.pop(_thread.get_ident(), None)

    def release_turn(self) -> None:
        """Let others take events, since this thread will take none for a while."""
        with self._lock:
            if self._runner == _thread.get_ident():
                self._runner = None
                self._wake_next()

    def drop(self, event: int, count: int = 1) -> None:
        """Pass over an event, or several in a row, so that nobody waits for it."""
        with self._lock:
            if count > 1:
                self._done[event : event + count] = b"\1" * count
            self._mark(event)
            self._wake_next()

    def wake_all(self) -> None:
        with self._lock:
            for waiter in list(self._waiters.values()):
                waiter.wake()

    def _mark(self, event: int) -> None:
        self._progress += 1
        self._last_event = monotonic()
        done = self._done
        if event < len(done):
            done[event] = 1
            if self.signals:
                self.signals.pop(event, None)
        following = done.find(0, self.head)
        self.head = len(done) if following < 0 else following

    def _pass_orphans(self, waiter: Waiter) -> None:
        """Pass over events that certainly will not be asked for: their lane is held up by a later one."""
        alone = waiter.lane is not None and not self._program.threaded and waiter.event != NEVER
        while self.head < min(waiter.event, len(self._done)) and self.head not in self.signals:
            lane = self._lanes[self.head]
            if not alone and not (lane is not None and self._is_held_up(lane)):
                break
            self._mark(self.head)

    def _is_held_up(self, lane: int) -> bool:
        return any(other.lane == lane and other.event > self.head for other in self._waiters.values())

    def _wake_next(self) -> None:
        if self._runner is None and self._waiters:
            first = min(self._waiters.values(), key=lambda waiter: waiter.event)
            if first.event <= self.head:
                first.wake()

    def watch(self) -> None:
        """Start the thread that looks out for stalls. A program that never waits has no need of it."""
        if not self._watching:
            self._watching = True
            _thread.start_new_thread(self._watch, ())

    def _watch(self) -> None:
        context.PASSTHROUGH.set(True)
        meter = idle.Meter()
        progress, since, at_rest = -1, monotonic(), 0
        worked, self._used = since, process_time()
        while not self._program.finished:
            needed = any(waiter.needy for waiter in list(self._waiters.values())) or self.head in self.signals
            sleep(_SAMPLE if needed else 10 * _SAMPLE)
            self._used_in_watching = thread_time()
            if self._program.is_paused():
                progress, worked = -1, monotonic()
                continue
            if progress != self._progress:
                progress, since, at_rest = self._progress, monotonic(), 0
                self._used = process_time()
                continue
            if meter.busy():
                at_rest, worked = max(0, at_rest - 10), monotonic()
            else:
                at_rest += needed
            with self._lock:
                if needed and progress == self._progress and not self._program.finished:
                    self._intervene(at_rest, monotonic() - since)
            if monotonic() - max(worked, self._last_event) > _DEADLOCK_SECONDS:
                worked = monotonic()
                self._program.on_deadlock()

    def _intervene(self, at_rest: int, seconds: float) -> None:
        first = min(self._waiters.values(), key=lambda waiter: waiter.event, default=None)
        if self._runner is not None and first is not None and first.event <= self.head:
            if at_rest >= _SAMPLES_FOR_BLOCKED or seconds > _SIGNAL_SECONDS:  # it may be spinning on a flag
                self._runner = None
                self._progress += 1
                first.wake()
        elif self.head in self.signals:
            if at_rest >= _SAMPLES_FOR_SURE_STALL or process_time() - self._used > _SIGNAL_SECONDS:
                self._signal(self.signals.pop(self.head))
        elif first is not None and (at_rest >= self._patience() or self._is_spinning(seconds)):
            self._progress += 1
            self._runner = None
            if first.event != NEVER and self.head < first.event and self._lanes[self.head] is not None:
                # A thread's wait that nobody asks for is likelier than a timer that has to fire.
                while self.head < first.event and self._lanes[self.head] is not None:
                    self._mark(self.head)
                self._wake_next()
            elif not self._program.on_stall(nothing_left=first.event == NEVER) and first.event != NEVER:
                while self.head < first.event and self.head not in self.signals:
                    self._mark(self.head)
                first.wake()

    def _patience(self) -> int:
        sure = self.hurried or len(self._waiters) >= _thread._count()  # it counts this thread, but not the main one
        return _SAMPLES_FOR_SURE_STALL if sure else _SAMPLES_FOR_STALL

    def _is_spinning(self, seconds: float) -> bool:
        return seconds > _SPIN_SECONDS and self._program.is_edited()

    def _signal(self, number: int) -> None:
        import signal
        import threading

        self._progress += 1
        # The handler takes the event. Without one the signal could do anything, so it is not sent.
        if callable(signal.getsignal(number)):
            signal.pthread_kill(threading.main_thread().ident or 0, number)
