"""Moves closed tapes and summaries from the spool to the bucket. A file leaves the spool only once it is there.

`python -m dejarun._store.uploading PROJECT` does so until its standard input ends.
"""

import os
import select
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from dejarun import _settings
from dejarun._analysis import Tape
from dejarun._analysis.summary import row_of
from dejarun._errors import DejarunError, TapeError, say
from dejarun._store import summary_files
from dejarun._store.archive import PINS, Archive, tape_ids
from dejarun._store.backends import Bucket
from dejarun._tape import signing, store, summaries
from dejarun._tape.header import holds_no_run, is_request
from dejarun._tape.locks import LOCK_EX, LOCK_NB, flock
from dejarun._tape.store import is_being_written

_SETTLING = 10.0  # seconds in which a launcher may still add a tape's end and signature
_EVERY, _SUMMARIES_EVERY = 1.0, 30.0  # seconds
_TRY_AGAIN = 60.0  # seconds
_OUTBOX = "outbox"


class Uploader:
    def __init__(self, project: str, keeps_copies: bool) -> None:
        self._archive, self._keeps_copies = Archive(project), keeps_copies
        assert self._archive.bucket is not None
        self._spool, self._bucket = self._archive.folder, self._archive.bucket
        self._awaits_signature = bool(_settings.load(project).sign_key)
        self._rows = summaries.Appender(self._spool.path)
        self._is_out_of_reach = False  # which is said once, until a sweep has worked again
        self._refused: dict[str, float] = {}  # when each file that the bucket refused is to be tried again

    def sweep(self, is_last: bool, with_summaries: bool = True) -> int:
        """Returns how many tapes went. Only the last sweep waits for another uploader of this spool."""
        sent = 0
        if is_last:
            self._refused = dict.fromkeys(self._refused, 0.0)
        try:
            with open(os.open(os.path.join(self._spool.path, ".uploading"), os.O_CREAT | os.O_RDWR, 0o600)) as lock:
                flock(lock, LOCK_EX if is_last else LOCK_EX | LOCK_NB)
                for run_id in sorted(tape_ids(self._spool)):
                    with suppress(FileNotFoundError):
                        sent += self._send_tape(run_id)
                if with_summaries:
                    self._send_summaries()
            self._is_out_of_reach = False
        except BlockingIOError:
            pass
        except (DejarunError, OSError) as error:
            if not self._is_out_of_reach:
                say(f"nothing is lost, and tapes wait in {self._spool.path}, but {error}")
            self._is_out_of_reach = True
        return sent

    def _send_tape(self, run_id: str) -> bool:
        path = self._spool.file(name := run_id + store.SUFFIX)
        is_fresh = abs(time.time() - os.path.getmtime(path)) < _SETTLING
        if is_being_written(path) or self._refused.get(name, 0) > time.monotonic() or holds_no_run(path):
            return False
        try:
            tape = Tape(path)
        except TapeError as error:
            if not is_fresh and os.path.exists(path):
                self._pass_over(name, str(error))
            return False
        is_signed = signing.TABLE in tape.facts
        if is_fresh and not (is_signed or (tape.complete and not self._awaits_signature)):
            return False
        if not self._send(name, name):
            return False
        is_of_a_service = is_request(tape.header) and tape.parent is None and tape.replaces is None
        if not (tape.complete and is_of_a_service):  # else its service wrote one
            self._rows.append(row_of(tape) | {"id": run_id})
        if self._keeps_copies:
            os.makedirs(self._bucket.cache.path, 0o700, exist_ok=True)
            os.replace(path, self._bucket.cache.file(name))
        else:
            self._spool.delete(name)
        return True

    def _send(self, name: str, to: str) -> bool:
        """Whether a file of the spool is in the bucket now. Raises `DejarunError` if the bucket is out of reach."""
        try:
            if _put(self._bucket, to, self._spool.read(name)):
                return True
            self._pass_over(name, "the store has another tape of that name. Rename this one.")
        except DejarunError as error:
            self._bucket.names(PINS)  # if this works, the trouble is with that one file
            self._pass_over(name, f"it waits there, and the others go on. The bucket refuses it: {error}")
        return False

    def _pass_over(self, name: str, why: str) -> None:
        if name not in self._refused:
            say(f"{self._spool.file(name)} is not uploaded: {why}")
        self._refused[name] = time.monotonic() + _TRY_AGAIN

    def _send_summaries(self) -> None:
        for name in summary_files.names(self._spool):
            if _OUTBOX not in name:  # from here on no appender knows its name
                with suppress(FileNotFoundError), summary_files.held(self._spool, name):
                    day = name.rpartition("/")[2][:8]
                    os.rename(self._spool.file(name), self._spool.file(summaries.new_name(f"{day}-{_OUTBOX}")))
        for name in summary_files.names(self._spool):
            if _OUTBOX in name:
                with suppress(FileNotFoundError), summary_files.held(self._spool, name):
                    if self._send(name, name.replace(f"-{_OUTBOX}", "")):
                        self._spool.delete(name)

    def keep_going(self, wait: Callable[[float], object]) -> None:
        """Until `wait`, which is given seconds, returns true."""
        due = 0.0
        while not wait(_EVERY):
            self.sweep(False, with_summaries=(is_due := time.monotonic() > due))
            due = time.monotonic() + _SUMMARIES_EVERY if is_due else due
        self.sweep(True)


def _put(bucket: Bucket, name: str, content: bytes) -> bool:
    """False if the name is another file's. An earlier upload may have arrived without our hearing of it."""
    try:
        bucket.create(name, content)
    except FileExistsError:
        return bucket.read(name) == content
    return True


def send_pending(project: str) -> None:
    """At the end of a command, which fails no more for a store that is out of reach."""
    with suppress(DejarunError, OSError):
        spool = Archive(project).folder
        if (tape_ids(spool) or summary_files.names(spool)) and (sent := Uploader(project, True).sweep(True)):
            say(f"uploaded {sent} tape{'s' * (sent != 1)} to {store.url()}")


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # the service's end is the sign to stop, after a last sweep
        signal.signal(number, signal.SIG_IGN)
    Uploader(sys.argv[1], keeps_copies=False).keep_going(lambda seconds: select.select([0], [], [], seconds)[0])
