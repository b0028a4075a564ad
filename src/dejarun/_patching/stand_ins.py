"""A patch for the interpreter's own functions that must also see code outside any run."""

from __future__ import annotations

from collections.abc import Callable, Sized
from typing import Any

from dejarun._engine import context, pauses
from dejarun._patching.patch import is_async, put_in_place


def patch_unless_passing_through(owner: Any, name: str, *tables: Sized) -> Callable[[Callable[..., Any]], None]:
    """As `patch_method`, for a patch that also sees code which is in no run. It takes the real function, and no lane.

    A call in `passthrough` goes straight to the real function, unless a debugger's expression makes it.

    Args:
        tables: While any of these has an entry, the patch sees such a call too.
    """
    real, passing, beside = getattr(owner, name), context.PASSTHROUGH.get, pauses.BESIDE.get  # held for use at exit

    def install(patch: Callable[..., Any]) -> None:
        def blocking(*args: Any, **options: Any) -> Any:
            if passing() and beside() is None and not any(tables):
                return real(*args, **options)
            return patch(real, *args, **options)

        async def awaited(*args: Any, **options: Any) -> Any:
            return await blocking(*args, **options)

        put_in_place(owner, name, awaited if is_async(real) else blocking)

    return install
