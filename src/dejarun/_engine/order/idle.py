"""Whether threads are working or blocked. Slowness, however great, must never look like a stall."""

import _thread
from os import O_RDONLY, close, listdir, read
from os import open as _open
from time import monotonic, process_time, sleep, thread_time

_TASKS = "/proc/self/task"
_BUSY_SHARE = 0.2  # of one core


def _read(path: str) -> bytes:
    try:
        descriptor = _open(path, O_RDONLY)
    except OSError:
        return b""
    try:
        return read(descriptor, 512)
    except OSError:
        return b""
    finally:
        close(descriptor)


def is_runnable(thread: int | str) -> bool:
    """Running, waiting for a core or the disk, or held by a debugger."""
    return _read(f"{_TASKS}/{thread}/stat").rpartition(b") ")[2][:1] in (b"R", b"D", b"t", b"T")


def wait_for_rest(longest: float) -> None:
    """Return when no other thread has worked for two samples in a row, or after that much processor time."""
    meter, end, calm = Meter(), process_time() + longest, 0
    while calm < 2 and process_time() < end:
        sleep(0.003)
        calm = 0 if meter.busy() else calm + 1


class Meter:
    """Samples the process from one thread, leaving that thread out."""

    def __init__(self) -> None:
        self._me = str(_thread.get_native_id())
        self._time, self._used = monotonic(), process_time() - thread_time()

    def busy(self) -> bool:
        """Whether any other thread has worked since the last sample, or could now."""
        now, used = monotonic(), process_time() - thread_time()
        worked = used - self._used > _BUSY_SHARE * (now - self._time)
        self._time, self._used = now, used
        if worked:
            return True
        try:
            return any(is_runnable(thread) for thread in listdir(_TASKS) if thread != self._me)
        except OSError:  # no /proc: time on the processor is all there is to go by
            return False
