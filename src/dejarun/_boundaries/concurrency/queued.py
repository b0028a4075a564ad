"""Carries a lane through a queue, from whoever puts an item to whoever gets it.

`_put` and `_get` of `queue.Queue` and `asyncio.Queue` were checked against CPython 3.11 to 3.14.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from dejarun._patching.patch import wrap

T = TypeVar("T")
LANE_LABEL = "queued work"  # tapes hold it


class Tags(Generic[T]):
    """What is known of the items in a queue. It is kept in the queue's attribute `name`, by the id of each item."""

    def __init__(self, name: str) -> None:
        self._name = name

    def add(self, queue: Any, item: Any, tag: T) -> None:
        vars(queue).setdefault(self._name, {}).setdefault(id(item), deque()).append(tag)

    def are_used_on(self, queue: Any) -> bool:
        return self._name in vars(queue)

    def take(self, queue: Any, item: Any) -> T | None:
        by_item: dict[int, deque[T]] = vars(queue).get(self._name, {})
        if not (tags := by_item.get(id(item))):
            return None
        if len(tags) == 1:
            del by_item[id(item)]
        return tags.popleft()


def watch_ends(cls: Any, on_put: Callable[[Any, Any], None], on_get: Callable[[Any, Any], None]) -> None:
    """Call these with the queue and the item after each put and get, under the queue's lock. Subclasses included."""

    def patch(each: Any, put: Callable[[Any, Any], None], get: Callable[[Any], Any]) -> None:
        @wrap(each, "_put")
        def _(self: Any, item: Any) -> None:
            put(self, item)
            on_put(self, item)

        @wrap(each, "_get")
        def _(self: Any) -> Any:
            on_get(self, item := get(self))
            return item

    for each in (cls, *cls.__subclasses__()):
        if "_put" in vars(each) and "_get" in vars(each):
            patch(each, each._put, each._get)
