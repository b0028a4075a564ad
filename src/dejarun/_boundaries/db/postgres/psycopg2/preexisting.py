"""A psycopg2 connection from before the first block is a native one, which cannot be taped. It can be stopped."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from dejarun.ext import here
from dejarun.ext._internal import live_objects

EARLIER: Any = SimpleNamespace(hollow=False, kept_attributes=())  # in place of a session


def is_earlier(session: object) -> bool:
    """If so, that is reported."""
    if session is EARLIER and (lane := here()) is not None:
        lane.run.uncaptured("a psycopg2 connection from before the block", "connect inside the block")
    return session is EARLIER


def guard(native: type, ours: Callable[[Any], Any]) -> None:
    """Give each such connection a cursor factory of `ours`."""
    for each in live_objects():
        if issubclass(type(each), native):
            each.cursor_factory = ours(each.cursor_factory)
