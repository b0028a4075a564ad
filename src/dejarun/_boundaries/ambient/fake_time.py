"""Keeps time-machine and freezegun working beside the taped clocks.

The time that they pretend is the program's own doing, so it is not taped: an edit to it acts in a replay. What they
read of the real clock is taped. dejarun's own clocks never see their time.
"""

import sys
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from dejarun._boundaries.ambient import clock
from dejarun._engine import callers
from dejarun._patching import patch
from dejarun.ext import TYPED, here

_REAL_CALENDARS = ("now", "utcnow", "gmtime", "localtime", "strftime")
_REAL_CLOCKS = ("time", "time_ns", "clock_gettime", "clock_gettime_ns")


def install(module: ModuleType) -> None:
    if module.__name__ == "time_machine":
        _patch_time_machine(module)
    else:
        _patch_freezegun(module)


def _patch_time_machine(machine: Any) -> None:
    """Let time-machine find the C functions, which it overwrites. Private names were checked against 3.6."""
    native = machine._time_machine
    is_recent = hasattr(machine, "Traveller")
    clock.travels = machine.traveller_stack if is_recent else machine.coordinates_stack
    _spare_our_clocks(machine.Traveller if is_recent else machine.Coordinates, native.original_time_ns)
    for name in ("patch", "unpatch", "patch_if_needed"):
        if hasattr(native, name):
            setattr(native, name, clock.unpatched()(getattr(native, name)))
    for name in (*_REAL_CALENDARS, *_REAL_CLOCKS):
        if (real := getattr(native, f"original_{name}", None)) is not None:
            setattr(native, f"original_{name}", _taped(name, real))


def _taped(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    def read(*args: Any) -> Any:
        if (lane := here()) is None:
            return real(*args)
        return lane.value(f"real_{name}", lambda: real(*args), TYPED, clock=name in ("time", "time_ns"))

    return read


def _spare_our_clocks(traveller: Any, real: Callable[[], int]) -> None:
    pretended = traveller.time_ns

    @wraps(pretended)
    def time_ns(self: Any) -> Any:
        reader = sys._getframe(1)
        while reader.f_globals is pretended.__globals__ and reader.f_back is not None:
            reader = reader.f_back
        is_ours = callers.owner(reader) == callers.OURS and reader.f_globals is not vars(clock)
        return real() if is_ours else pretended(self)

    traveller.time_ns = time_ns


def _patch_freezegun(api: Any) -> None:
    """Have freezegun's search of all modules know our clocks, and skip ours. Checked against freezegun 1.5."""
    api._real_time_object_ids.update(id(each) for each in patch.replacements_of(api.real_date_objects))
    attributes = api._get_cached_module_attributes

    @patch.wrap(api, "_get_cached_module_attributes")
    def _(module: ModuleType) -> Any:
        return [] if module.__name__.startswith("dejarun.") else attributes(module)
