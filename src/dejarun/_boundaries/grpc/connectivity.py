"""What a program asks about the state of a blocking gRPC channel. This is housekeeping, and no steps."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import grpc  # type: ignore[import-untyped,unused-ignore]

from dejarun._boundaries.grpc.calls import begin_housekeeping, patch_taped
from dejarun.ext import TYPED, Crossing, Lane, NotOnTape, passthrough, patch_method
from dejarun.ext._internal import PASSTHROUGH, call_through
from dejarun.ext._sockets import in_order, taping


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
        self._states: SimpleQueue[str | None] = call_through(SimpleQueue)

    def __call__(self, state: Any) -> None:
        """For the real channel to call. None ends the watch."""
        call_through(lambda: self._states.put(state and state.name))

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

    @patch_taped(_utilities, "channel_ready_future")
    def _(lane: Lane, ready: Any, channel: Any) -> Any:
        return _Ready(begin_housekeeping(lane, "ready"), lambda: ready(channel))

    @patch_taped(cls, "subscribe")
    def _(lane: Lane, subscribe: Any, self: Any, callback: Any, try_to_connect: bool | None = None) -> None:
        crossing = begin_housekeeping(lane, "subscribe")
        watcher = _watchers(self)[callback] = _Watcher(crossing, callback)
        crossing.only_live(lambda: subscribe(self, watcher, try_to_connect))
        threading.Thread(target=watcher.deliver, daemon=True).start()

    @patch_method(cls, "unsubscribe", always=True)
    def _(lane: Lane | None, unsubscribe: Any, self: Any, callback: Any) -> None:
        if (watcher := _watchers(self).pop(callback, None)) is None:
            return unsubscribe(self, callback)  # type: ignore[no-any-return]
        call_through(lambda: unsubscribe(self, watcher))
        watcher(None)

    @patch_method(cls, "_close", always=True)
    def _(lane: Lane | None, close: Any, self: Any) -> None:
        """Closing takes locks that only a real call contends for."""
        with passthrough(PASSTHROUGH.get() or taping() is not None):
            close(self)
        while _watchers(self):
            _watchers(self).popitem()[1](None)
