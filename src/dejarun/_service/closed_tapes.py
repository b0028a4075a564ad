"""Takes a secret of a service's start-up off the tapes that were closed before a request showed it to be one."""

from __future__ import annotations

import _thread
import os
from collections import deque
from fcntl import LOCK_EX, flock
from typing import TYPE_CHECKING

from dejarun._engine import context
from dejarun._errors import DejarunError, say
from dejarun._session import signatures
from dejarun._tape import store
from dejarun._tape.header import is_request, read_header
from dejarun._tape.store import is_being_written

if TYPE_CHECKING:
    from dejarun._service.recorders import SetUpRecorder

_STARTED = store.new_id()[:15]  # ids start with their time. Forked workers share this, as they do the start-up.
_MOST_NAMED = 1000


class ClosedTapes:
    def __init__(self, folder: str, project: str) -> None:
        self._folder, self._project = folder, project
        self._own: deque[str] = deque(maxlen=_MOST_NAMED)
        self._known = 0  # how many late secrets the tapes are free of
        self._working: list[_thread.LockType] = []

    def add(self, run_id: str, is_behind: bool) -> None:
        self._own.append(run_id)
        self._known = 0 if is_behind else self._known

    def keep_up(self, set_up: SetUpRecorder) -> None:
        """Start on the tapes if there is a new secret. Requests do not wait for that."""
        if self._known != len(set_up.late):
            self._known = len(set_up.late)
            self._working.append(done := _thread.allocate_lock())
            done.acquire()
            _thread.start_new_thread(self._clean_all, (set_up, list(self._own)[:-1], done))

    def wait(self) -> None:
        while self._working:
            self._working.pop().acquire()

    def _clean_all(self, set_up: SetUpRecorder, own: list[str], done: _thread.LockType) -> None:
        with context.passthrough():
            try:
                missed = {run_id + store.SUFFIX for run_id in own}
                with open(os.path.join(self._folder, ".uploading"), "a") as lock:
                    flock(lock, LOCK_EX)  # nothing leaves for a bucket meanwhile
                    for name in sorted(os.listdir(self._folder)):
                        if name.endswith(store.SUFFIX) and name[:1].isdigit() and name >= _STARTED:
                            (missed.discard if self._clean(name, set_up) else missed.add)(name)
                if missed:
                    say(
                        "a value of start-up has proved to be a secret, and these tapes, which have left the store or "
                        f"cannot be rewritten, hold it{', as earlier ones may' * (len(own) >= _MOST_NAMED - 1)}: "
                        f"{', '.join(sorted(missed))}\n  Rotate it, and remove them with `dejarun erase --grep`."
                    )
            except OSError as error:
                say(f"a value of start-up has proved to be a secret, and earlier tapes may hold it: {error}")
            finally:
                done.release()

    def _clean(self, name: str, set_up: SetUpRecorder) -> bool:
        from dejarun._tape import late_secrets, signing

        path, settings = os.path.join(self._folder, name), set_up.settings
        try:
            if is_being_written(path) or not is_request(read_header(path)):
                return True
            if is_signed := signing.seems_signed(path):
                key, signature = signatures.signing_key(self._project, settings), signing.signature_of(path)
                if key is None or signature is None or signature.key != key.public_key().public_bytes_raw():
                    return False
            if late_secrets.clean(path, set_up.sweeper()) and is_signed:
                signatures.sign(path, self._project, settings)
        except (OSError, DejarunError):
            return False
        return True
