"""A run, as boundaries see it. The recorder and the player are the two kinds."""

from __future__ import annotations

import _thread
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from time import time_ns
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from dejarun._engine import callers, context
from dejarun._engine.seam import Call, Codec, Crossing, Lane, Reason
from dejarun._errors import USE_A_BOUNDARY
from dejarun._tape.records import RULES
from dejarun._values import Data

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from dejarun._engine.order.loops import LoopOrder
    from dejarun._engine.paths import Paths
    from dejarun._redaction.redactor import Redactor
    from dejarun._settings import Settings
    from dejarun._tape.reader import Recording

T = TypeVar("T")


def forwarded(path: str) -> Any:
    """A method or attribute that is another object's. `path` leads there from `self`, as in `"policy.begin"`."""
    return property(attrgetter(path))


class Run(ABC):
    """All the state of one recording or replay."""

    def __init__(self, paths: Paths, settings: Settings, redactor: Redactor) -> None:
        self.paths = paths
        self.settings = settings
        self.redactor = redactor
        self.root = Lane(self, 0, "main")
        self.threaded = False  # locks and prints are ordered once a second thread has joined the run
        self.started = time_ns()
        self.finished = False
        # What `here()` gives to its threads and tasks once it has finished. The seal sets it, to hold them back.
        self.afterwards: Lane | None = None
        self.generation = context.generation
        self.replaying = False  # answers come from a tape: in a replay, and in a fork
        self.shadow = ""  # in a replay, the folder that takes its writes
        self.is_fork = False
        self.goes_live = False  # a fork that may make some calls live
        self.absorbs = False  # it may absorb bookkeeping
        self.copy_of: Callable[[str], str | None] = lambda path: None  # a portable path's whole copy in the shadow
        self.is_removed: Callable[[str], bool] = lambda path: False  # in the shadow
        self.modes_of_new_files: dict[str, int] = {}  # in a live fork, by their portable paths
        self.imported = False  # the tape came from another tool, and holds little but HTTP
        self.id = ""  # of the recording
        self.rules = RULES  # a replay keeps to its tape's, so what a later version captures is not asked of it
        self.is_request = False  # it is one request of a service
        # For a request: a test of each task, thread and job that it started, which says if that has ended.
        self.unfinished: list[Callable[[], object]] = []
        self.episodes: set[Run] = set()  # of set-up, that are under way
        self.set_up_done: set[str] = set()  # the keys of `setting_up(once=...)`
        self.ignores_output = False  # what it prints is neither taped nor compared
        self.output_watchers: list[Callable[[bytes], object]] = []  # each sees what a recording prints
        self.before_calls: list[Callable[[Lane, Call], object]] = []  # each sees a call before the run does
        self.before_live_calls: list[Callable[[], object]] = []  # in a fork
        # Entered around the live side of an outside adapter, whose driver may leave its I/O to native threads.
        self.around_adapters: Callable[[], AbstractContextManager[object]] = nullcontext
        self.after_beginning: list[Callable[[Lane, Call, Crossing], object]] = []
        self._state: dict[Callable[[Run], Any], Any] = {}
        self.lock = _thread.RLock()  # held while state is made, or an entry of the tape is chosen
        self._at_finish: list[Callable[[], object]] = []

    def state(self, factory: Callable[[Run], T]) -> T:
        """A boundary's own state for this run, made by `factory` on first use."""
        found: T | None = self._state.get(factory)
        if found is None:
            with context.passthrough(), self.lock:
                if (found := self._state.get(factory)) is None:
                    found = self._state[factory] = factory(self)
        return found

    def at_finish(self, action: Callable[[], object]) -> None:
        """Call `action` just before the run ends, while it can still record. The latest goes first."""
        self._at_finish.append(action)

    def finish(self) -> None:
        """End the run. From now on `here()` is `afterwards` in its lanes."""
        while self._at_finish:
            self._at_finish.pop()()
        if self.threaded:  # daemon threads get as far as they did
            self.turn(self.root, "end", lambda: None, lambda _: None)
        self.finished = True

    def loop_order(self, loop: AbstractEventLoop, creator: Lane | None = None) -> LoopOrder:
        """What orders this run's work on `loop`. It is kept on the loop, and so goes when the loop does."""
        orders: dict[Run, LoopOrder] = vars(loop).setdefault("_dejarun_orders", {})
        if (order := orders.get(self)) is None:
            for over in [run for run in orders if run.finished]:
                del orders[over]
            order = orders.setdefault(self, self.new_loop_order((creator or self.root).child("loop"), loop))
        return order

    def spawned(self, has_ended: Callable[[], object]) -> None:
        """Note that the run has started work that may outlive the function that started it."""
        if self.is_request:
            self.unfinished.append(has_ended)

    def set_up(self) -> Run:
        """The run whose tape takes what `startup.setting_up` records."""
        return self

    def is_live(self, lane: Lane, kind: str) -> bool:
        """Whether a fork makes this kind of call live here and now. For a boundary that must know beforehand."""
        return False

    def keep_child_steps(self, process: int, tape: Recording) -> None:  # noqa: B027
        """Put what a real child recorded on this run's tape, inside the step whose id is `process`."""

    def release_turn(self) -> None:  # noqa: B027
        """Let the next waiting thread take its event. A replay runs one thread at a time between events."""

    def edited(self, why: str) -> None:  # noqa: B027
        """Note that the code or its surroundings are not the recording's, so other output is to be expected."""

    def is_edited(self) -> bool:
        """Whether a replay has a known cause to differ from its tape."""
        return False

    def has_absorbed(self) -> bool:
        """Whether it has written something else than its recording did, which no store has got."""
        return False

    def number(self, lane: Lane, source: str, native: Callable[[], T], clock: bool) -> T:
        """A faster `Lane.value`, for a native function that gives a number. Its stand-in must call this itself."""
        return lane.value(source, native, clock=clock)

    def site(self) -> str | None:
        """`"path:line"` of the innermost frame of the user's own code."""
        return callers.site(self.paths)

    @abstractmethod
    def fact(self, table: str, key: str, live: Callable[[], Data]) -> Data:
        """Something read once for the whole run, whichever lane asks. Where the tape lacks it, it is read live."""

    @abstractmethod
    def facts(self, table: str) -> dict[str, Data]:
        """A table's facts: all that the tape holds in a replay, and those stated so far in a recording."""

    @abstractmethod
    def declare(self, table: str, key: str, value: Data) -> None:
        """Put a fact on the tape, replacing any with the same key. A replay writes nothing."""

    @abstractmethod
    def source(self, path: str, content: bytes) -> None:
        """Note code or a project file that was read live, so that a replay can tell what was edited."""

    @abstractmethod
    def output(self, data: bytes) -> None:
        """Note the next bytes of standard output. The caller writes them."""

    @abstractmethod
    def uncaptured(self, what: str, cure: str = USE_A_BOUNDARY) -> None:
        """Note that the program is about to reach the world in a way that no boundary covers.

        A recording reports it at its end, with the line of code. A replay diverges.
        """

    def drift(self, reason: Reason, subject: str, summary: str, *, untried: bool = False) -> None:  # noqa: B027
        """Report a difference that the replay tolerates. Repeats are reported once. A recording has none.

        Args:
            subject: What differs: a step, a file, a function.
            summary: One sentence for people.
            untried: It is an edit that the replay had no way to run, so no check can judge it.
        """

    @abstractmethod
    def refuse(self, message: str) -> NoReturn:
        """Diverge: raise `Divergence`, and remember it. Only for code that a recording cannot reach."""

    @abstractmethod
    def abandon_tape(self, error: BaseException) -> None:
        """Give up the tape, since a boundary failed at its own work. A recording's program goes on."""

    @abstractmethod
    def turn(self, lane: Lane, key: str, live: Callable[[], T], forced: Callable[[T], T]) -> T:
        """A wait between threads, as a place in the order.

        A recording runs `live`, and notes when it returned and with what `Data`. A replay waits for that place
        and gives the result to `forced`; where the tape has no such wait it runs `live`.
        """

    @abstractmethod
    def number_lane(self, parent: Lane, label: str, ordinal: int) -> int: ...

    @abstractmethod
    def begin(self, lane: Lane, call: Call) -> Crossing: ...

    @abstractmethod
    def value(self, lane: Lane, source: str, live: Callable[[], T], codec: Codec[T], clock: bool) -> T: ...

    @abstractmethod
    def begin_set_up(self, lane: Lane, call: Call) -> Crossing:
        """A crossing that is no step and has no place in the order."""

    @abstractmethod
    def new_loop_order(self, lane: Lane, loop: AbstractEventLoop) -> LoopOrder:
        """Start ordering this run's work on an event loop. `lane` names the loop."""
