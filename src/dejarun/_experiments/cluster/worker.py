"""What a Dask worker runs. A job needs a working directory, so each is done by a child that lives in a project's copy.

A child serves one suite, one job at a time, and keeps its warm parents between jobs.
"""

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import closing, suppress
from hashlib import sha256
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import NamedTuple

from dejarun import __version__
from dejarun._errors import DejarunError
from dejarun._experiments.cluster.project_copy import OVERRIDES, PYTHON, Copy
from dejarun._experiments.suite import trial
from dejarun._experiments.suite.jobs import Job, Result, execute

_IDLE_SECONDS = 120  # after which a child's suite is taken to be gone
_children: dict["_Child", threading.Timer | None] = {}  # an idle one has a timer
_lock = threading.Lock()


class Order(NamedTuple):
    """Attributes: `ticket`, the name of a queue on the scheduler, whose one item is the right to start this job."""

    version: str
    suite: str
    ticket: str
    job: Job
    tape: bytes
    timeout: float | None


def version() -> str:
    return __version__


def work(copy: bytes, pickled: bytes) -> Result | None:
    """None if the job was started and its result is lost. Dask repeats a lost worker's tasks, but not their tickets."""
    from distributed import Queue, get_client

    order: Order = pickle.loads(pickled)
    if order.version != __version__:
        raise DejarunError(f"a worker has dejarun {__version__}. Install {order.version} on every worker.")
    with closing(Queue(order.ticket, get_client())) as ticket:
        if not ticket.get(batch=True):
            return None
    child = _take(order.suite, copy)
    try:
        child.line.send(order)
        result: Result = child.line.recv()
    except (EOFError, OSError):
        _end(child)
        return None
    with _lock:
        if child in _children:
            timer = _children[child] = threading.Timer(_IDLE_SECONDS, _end, [child, True])
            timer.daemon = True
            timer.start()
    return result


def release(suite: str) -> None:
    """End a suite's children, and the jobs that they are doing."""
    with _lock:
        own = [child for child in _children if child.suite == suite]
    for child in own:
        _end(child)


class _Child:
    def __init__(self, suite: str, copy: bytes) -> None:
        self.suite = suite
        self.line, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        self.line.send_bytes(copy)


def _take(suite: str, copy: bytes) -> _Child:
    with _lock:
        for child, timer in _children.items():
            if child.suite == suite and timer is not None and child.process.poll() is None:
                timer.cancel()
                break
        else:
            child = _Child(suite, copy)
        _children[child] = None
    return child


def _end(child: _Child, only_if_idle: bool = False) -> None:
    with _lock:
        if child not in _children or (only_if_idle and _children[child] is None):
            return
        if timer := _children.pop(child):
            timer.cancel()
    child.process.terminate()
    try:
        child.process.wait(5)
    except subprocess.TimeoutExpired:
        child.process.kill()
        child.process.wait()


def _serve(line: Connection) -> None:
    """The child. It ends with its worker, even amid a job, so that a run that was given up does not go on acting."""
    orders: SimpleQueue[Order] = SimpleQueue()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                orders.put(line.recv())
        os.kill(os.getpid(), signal.SIGTERM)

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise KeyboardInterrupt  # which no check or job swallows

    signal.signal(signal.SIGTERM, stop)
    copy: Copy = pickle.loads(line.recv_bytes())
    threading.Thread(target=listen, daemon=True).start()
    with tempfile.TemporaryDirectory(prefix="dejarun-worker-", ignore_cleanup_errors=True) as folder:
        folder = os.path.realpath(folder)
        top = os.path.join(folder, "copy", os.path.basename(copy.top)).rstrip(os.sep)
        _move_in(copy, top)
        order = orders.get()
        with trial.Runner(timeout=order.timeout) as runner:
            while True:
                line.send(_do(order, runner, folder, copy.top, top))
                order = orders.get()


def _move_in(copy: Copy, top: str) -> None:
    copy.unpack(top)
    os.chdir(os.path.join(top, copy.cwd))
    for name in (*OVERRIDES, "DEJARUN_STORE"):
        os.environ.pop(name, None)
    os.environ.update(copy.overrides)
    if own := [os.path.normpath(os.path.join(top, name)) for name in copy.python_path]:
        sys.path[:0] = own  # ahead of any older copy that the worker has installed
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*own, os.environ.get("PYTHONPATH")]))


def _do(order: Order, runner: trial.Runner, folder: str, their_top: str, top: str) -> Result:
    tape = os.path.join(folder, f"{sha256(order.tape).hexdigest()}.tape")
    if not os.path.exists(tape):
        with open(tape, "wb") as file:
            file.write(order.tape)
    moved = re.compile(rf"(?<![^=:,\s]){re.escape(their_top)}(?![^/])")
    command = [sys.executable if word == PYTHON else moved.sub(lambda _: top, word) for word in order.job.command]
    result = execute(order.job._replace(tape=tape, command=command), runner)
    summary, message, brief = (
        text.replace(tape, order.job.tape).replace(top, their_top)
        for text in (result.verdict.summary, result.verdict.message, result.verdict.brief)
    )
    return result._replace(verdict=result.verdict._replace(summary=summary, message=message, brief=brief))


if __name__ == "__main__":
    with suppress(KeyboardInterrupt, EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
