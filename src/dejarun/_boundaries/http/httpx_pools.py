"""The pool of a blocking httpx transport. Making the first imports httpcore, and costs as much as a hundred requests.

A replay sends nothing. So where the code is unchanged, and the recording made its pools without any event, a replay
makes one only if the program looks into it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from dejarun._engine.context import here, process_lane
from dejarun._engine.run import Run
from dejarun._patching.patch import wrap

_FACT = ("httpx", "quiet pools")
_USUAL = {"verify": True, "cert": None, "proxy": None, "http2": False}  # others may read files, or warn


class _Unmade:
    def __init__(self, make: Callable[[], Any]) -> None:
        vars(self)["_made"] = cache(make)

    def __enter__(self) -> None: ...

    def close(self) -> None: ...

    def __getattr__(self, name: str) -> Any:
        return getattr(self._made(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._made(), name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._made())


class _Making:
    """Of a recording. With threads, closing a pool is a place in the order."""

    def __init__(self, run: Run) -> None:
        self.is_quiet = True
        run.at_finish(lambda: run.declare(*_FACT, self.is_quiet and not run.threaded))


def patch(transport: Any) -> None:
    real, leave = transport.__init__, transport.__exit__

    @wrap(transport, "__exit__")  # it too imports httpcore
    def _(self: Any, *args: Any, **kwargs: Any) -> None:
        if type(vars(self).get("_pool")) is not _Unmade:
            leave(self, *args, **kwargs)

    @wrap(transport, "__init__")
    def _(self: Any, *args: Any, **options: Any) -> None:
        def make() -> Any:
            real(self, *args, **options)
            return vars(self).get("_pool")

        is_usual = type(self) is transport and not args and all(options.get(k, v) is v for k, v in _USUAL.items())
        if (lane := here()) is None or not is_usual or process_lane() is None:  # a block's may be used after it
            make()
        elif not (run := lane.run).replaying:
            making, steps = run.state(_Making), getattr(run, "steps", None)
            was_quiet, making.is_quiet = making.is_quiet, False
            make()
            making.is_quiet = was_quiet and list(vars(self)) == ["_pool"] and getattr(run, "steps", 0) == steps
        elif run.facts(_FACT[0]).get(_FACT[1]) and not run.goes_live and not run.is_edited():
            self._pool = _Unmade(make)
        else:
            make()
