"""What a program asks about the state of a blocking gRPC channel. These are chores, and no steps."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import grpc  # type: ignore[import-untyped,unused-ignore]

from dejarun._boundaries.concurrency.locks import in_order
from dejarun._boundaries.grpc.calls import begin_chore
from dejarun._boundaries.network.names import taping
from dejarun._engine import context
from dejarun._engine.seam import TYPED, Crossing, NotOnTape
from dejarun._patching.patch import wrap


class _Ready:
    """The future of `channel_ready_future`. A replay has no channel to wait for."""

    def __init__(self, crossing: Any, make: Callable[[], Any]) -> None:
        self._crossing = crossing
        self._real: Any = None
        crossing.only_live(lambda: setattr(self, "_real", make()))

    def __getattr__(self, name: str) -> Any:
        def ask(*args: Any, **kwargs: Any) -> Any:
            if name == "add_done_callback":
                return threading.Thread(target=lambda: (self.exception(), args[0](self)), daemon=True).start()
            with suppress(NotOnTape):
                return self._crossing.answer(
                    name, lambda: getattr(self._real, name)(*args, **kwargs), TYPED, optional=True
                )
            return {"done": True, "running": False, "cancel": False, "cancelled": False}.get(name)

        return ask


class _Watcher:
    """Stands between a channel and one subscriber, whose code runs in a thread of the run."""

    def __init__(self, crossing: Crossing, callback: Callable[[Any], object]) -> None:
        self._crossing, self._callback = crossing, callback
        self._states: SimpleQueue[str | None] = context.call_through(SimpleQueue)

    def __call__(self, state: Any) -> None:
        """For the real channel to call. None ends the watch."""
        context.call_through(lambda: self._states.put(state and state.name))

    def deliver(self) -> None:
        with suppress(NotOnTape):
            while (name := self._crossing.answer("state", self._states.get, optional=True)) is not None:
                in_order("state", lambda: None, lambda _: None)
                try:
                    self._callback(grpc.ChannelConnectivity[name])
                except Exception:
                    grpc._channel._LOGGER.exception("Exception in channel subscription callback")


def _watchers(channel: Any) -> dict[Any, _Watcher]:
    return vars(channel).setdefault("_dejarun_watchers", {})  # type: ignore[no-any-return]


def patch(cls: Any) -> None:
    from grpc import _utilities

    ready, subscribe, unsubscribe, close = _utilities.channel_ready_future, cls.subscribe, cls.unsubscribe, cls._close

    @wrap(_utilities, "channel_ready_future")
    def _(channel: Any) -> Any:
        if (lane := taping()) is None:
            return ready(channel)
        return _Ready(begin_chore(lane, "ready"), lambda: ready(channel))

    @wrap(cls, "subscribe")
    def _(self: Any, callback: Any, try_to_connect: bool | None = None) -> None:
        if (lane := taping()) is None:
            return subscribe(self, callback, try_to_connect)  # type: ignore[no-any-return]
        crossing = begin_chore(lane, "subscribe")
        watcher = _watchers(self)[callback] = _Watcher(crossing, callback)
        crossing.only_live(lambda: subscribe(self, watcher, try_to_connect))
        threading.Thread(target=watcher.deliver, daemon=True).start()

    @wrap(cls, "unsubscribe")
    def _(self: Any, callback: Any) -> None:
        if (watcher := _watchers(self).pop(callback, None)) is None:
            return unsubscribe(self, callback)  # type: ignore[no-any-return]
        context.call_through(lambda: unsubscribe(self, watcher))
        watcher(None)

    @wrap(cls, "_close")
    def _(self: Any) -> None:
        """Closing takes locks that only a real call contends for."""
        with context.passthrough(context.PASSTHROUGH.get() or taping() is not None):
            close(self)
        while _watchers(self):
            _watchers(self).popitem()[1](None)
