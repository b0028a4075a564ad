"""Signs the tapes that a service's killed workers left open. The launcher outlives them."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dejarun import _settings
from dejarun._errors import TapeError
from dejarun._session import signatures
from dejarun._tape import signing, store
from dejarun._tape.header import read_header
from dejarun._tape.store import is_being_written

_EVERY = 2.0  # seconds; a tape is left alone for as long, since its worker may be about to sign it


@contextmanager
def signing_orphans(folder: str, project: str, launch: str) -> Iterator[None]:
    """While a service runs, and once more at its end. Its tapes are those whose header has this `launch`."""
    settings, over = _settings.load(project), threading.Event()
    done: set[str] = set()

    def sweep(is_last: bool) -> None:
        names = set()
        with suppress(OSError):
            names = {name for name in os.listdir(folder) if name.endswith(store.SUFFIX) and name > launch[:15]}
        done.intersection_update(names)
        for name in names - done:
            path = os.path.join(folder, name)
            with suppress(OSError, TapeError):
                if (is_last or time.time() - os.path.getmtime(path) > _EVERY) and not is_being_written(path):
                    done.add(name)
                    if not signing.seems_signed(path) and read_header(path).get("launch") == launch:
                        signatures.sign(path, project, settings)

    def keep_sweeping() -> None:
        while not over.wait(_EVERY):
            sweep(is_last=False)

    # Signals are the main thread's to pass on to the service.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    (thread := threading.Thread(target=keep_sweeping, daemon=True)).start()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        yield
    finally:
        over.set()
        thread.join()
        sweep(is_last=True)
