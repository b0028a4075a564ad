"""Makes it safe on CPython 3.11 for a finalizer to set a context variable, as each boundary does.

That version may start a collection amid another `set` or `reset`. This goes on to read a table that the finalizer's own
`set` has freed, and may leave a stale value cached. A copy of the context keeps the table. Entering one clears caches.
"""

import gc
from collections import deque
from contextvars import Context, copy_context

# The context as each of the latest collections found it. One `set` allocates too little to start more than these.
_kept: deque[Context | None] = deque([None], maxlen=16)


def guard(phase: str, _: object) -> None:
    """A callback for the cycle collector."""
    now = copy_context()
    if phase == "start":
        _kept.append(now)
    elif (before := _kept[-1]) is not None and _table_of(before) is _table_of(now):
        _kept[-1] = None  # nothing was set, and no value must live longer than it would have
    else:
        now.run(int)


def _table_of(context: Context) -> object:
    return gc.get_referents(context)[-1]
