"""Does some work behind the kernel's fence, and leaves the main thread outside it.

The fence cannot be lifted, but it binds only the thread that raised it. So a warm parent imports on a thread that then
ends, and each of its children raises the fence that its own flags call for.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import contextvars
import gc
import threading
from collections.abc import Callable
from typing import Any

from dejarun._seal import kernel


def run(work: Callable[[], bool], writable: str) -> bool:
    """What `work` returns, or False if it raises.

    Its thread passes for the main one. Its signal handlers, context variables and thread-local values are handed over.
    """
    handlers: dict[int, Any] = {}
    left: list[tuple[_thread._local, dict[str, Any]]] = []
    variables, has_worked = contextvars.copy_context(), False
    threads: dict[int, threading.Thread] = threading._active  # type: ignore[attr-defined]
    set_handler, get_handler = _signal.signal, _signal.getsignal
    (done := _thread.allocate_lock()).acquire()

    def put_off(number: int, handler: Any) -> Any:
        previous, handlers[number] = handlers.get(number, get_handler(number)), handler
        return previous

    def behind_the_fence() -> None:
        nonlocal has_worked
        threads[_thread.get_ident()] = threading.main_thread()
        try:
            kernel.enforce(writable, in_program=True)
            is_well = variables.run(work)
            own = (each for each in gc.get_objects() if issubclass(type(each), _thread._local))
            left.extend((each, dict(_values_of(each))) for each in own)
            has_worked = is_well
        finally:
            del threads[_thread.get_ident()]
            done.release()

    _signal.signal = put_off
    _thread.start_new_thread(behind_the_fence, ())
    done.acquire()
    _signal.signal = set_handler
    for number, handler in handlers.items():
        set_handler(number, handler)
    for variable, value in variables.items():
        variable.set(value)
    for each, values in left:
        _values_of(each).update(values)
    return has_worked


def _values_of(local: _thread._local) -> dict[str, Any]:
    """Those of this thread. A subclass may have taken over the reading of attributes."""
    values: dict[str, Any] = _thread._local.__getattribute__(local, "__dict__")
    return values
