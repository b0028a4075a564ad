"""`subprocess.Popen`, and so all that is built on it. Its pipes and file objects stay the real ones.

The private names were checked against CPython 3.11 to 3.14.
"""

import os
import posix
import select
import selectors
import subprocess
from contextlib import suppress
from types import ModuleType
from typing import Any

from dejarun._boundaries.ambient.clock import real_monotonic
from dejarun._boundaries.subprocess import command, descriptors, python_children
from dejarun._boundaries.subprocess.child import Child, Children, Pipe
from dejarun._engine import context
from dejarun._patching.patch import wrap
from dejarun.ext import Codec, Lane, here, patch_method

_ENDS = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
_BLOCK = 1 << 16
_AS_BYTES: Codec[Any] = Codec(bytes, bytes)


def install(module: ModuleType) -> None:
    _patch_start(module.Popen)
    _patch_waits(module.Popen)


def _child_of(process: Any) -> Child | None:
    return getattr(process, "_dejarun_child", None)


def _patch_start(cls: Any) -> None:
    execute, get_handles = cls._execute_child, cls._get_handles
    parameters = execute.__code__.co_varnames[1 : execute.__code__.co_argcount]

    @wrap(cls, "_get_handles")
    def _(self: Any, *streams: Any) -> Any:
        if here() is not None:
            self._dejarun_streams = streams
        with context.passthrough():
            return get_handles(self, *streams)

    @patch_method(cls, "_execute_child")
    def _(lane: Lane, execute: Any, self: Any, *args: Any) -> None:
        given = dict(zip(parameters, args, strict=True))
        if not isinstance(given["args"], str | bytes | os.PathLike):
            given["args"] = list(given["args"])
        streams = vars(self).pop("_dejarun_streams", ())
        descriptors.check(lane, [*streams, *given["pass_fds"]])
        options = given | {"user": given["uid"], "group": given["gid"], "extra_groups": given["gids"]}
        child = command.begin(lane, given["args"], given["shell"], options, streams)
        ends = [given[name] for name in _ENDS]

        def start() -> int:
            for name, inherited in (("c2pwrite", 1), ("errwrite", 2)):
                if (fd := inherited if given[name] == -1 else given[name]) in (1, 2):
                    given[name] = child.relay.instead_of(fd)
            given["env"] = python_children.environment_for(child, given["args"], given["shell"], given["env"])
            execute(self, **given)
            return self.pid  # type: ignore[no-any-return]

        try:
            child.start(start)
        finally:
            if not child.is_real:
                self._close_pipe_fds(*ends)
        self.pid, self._dejarun_child = child.pid, child
        for name in ("stdin", "stdout", "stderr"):
            if (file := getattr(self, name)) is not None:
                pipe = lane.run.state(Children).pipes[file.fileno()] = Pipe(child, name, file.fileno())
                descriptors.intercept(file, pipe)
        descriptors.give(child, [*streams, *given["pass_fds"]])


def _patch_waits(cls: Any) -> None:
    poll, wait, communicate = cls._internal_poll, cls._wait, cls._communicate

    def outside(process: Any, child: Child) -> int:
        """Count a replayed child as killed once its run is over, so that nothing signals its id."""
        process.returncode = -9 if child.status is None else child.status
        return process.returncode  # type: ignore[no-any-return]

    @wrap(cls, "_internal_poll")
    def _(self: Any, _deadstate: int | None = None, **kwargs: Any) -> Any:
        if (child := _child_of(self)) is None:
            return poll(self, _deadstate, **kwargs)
        if _deadstate is not None or child.lane() is None:  # the first is the clean-up of a dropped object
            with context.passthrough():
                return poll(self, _deadstate, **kwargs) if child.is_real else outside(self, child)
        if (status := child.wait(lambda: poll(self), forever=False)) is not None:
            self.returncode = status
        return status

    @wrap(cls, "_wait")
    def _(self: Any, timeout: float | None) -> Any:
        if (child := _child_of(self)) is None:
            return wait(self, timeout)
        if child.lane() is None:
            return wait(self, timeout) if child.is_real else outside(self, child)

        def live() -> Any:
            with suppress(subprocess.TimeoutExpired):
                return wait(self, timeout)

        if (status := child.wait(live, forever=timeout is None)) is None:
            # What is left of a time-out differs from run to run, and it shows in the message.
            raise subprocess.TimeoutExpired(self.args, child.ask("timeout", lambda: timeout))
        self.returncode = status
        return status

    @wrap(cls, "_communicate")
    def _(self: Any, input: Any, endtime: float | None, orig_timeout: float | None) -> Any:
        if (child := _child_of(self)) is None or (child.lane() is None and not hasattr(self, "_dejarun_exchange")):
            return communicate(self, input, endtime, orig_timeout)
        if not hasattr(self, "_dejarun_exchange"):
            self._dejarun_exchange = _Exchange(self, child, input)
        exchange = self._dejarun_exchange
        finished = exchange.run(endtime)
        stdout, stderr = map(exchange.received.get, ("stdout", "stderr"))
        if not finished:
            raise subprocess.TimeoutExpired(self.args, orig_timeout or 0, stdout or None, stderr or None)
        self.wait(timeout=self._remaining_time(endtime))
        return tuple(
            self._translate_newlines(data, file.encoding, file.errors) if self.text_mode and file else data
            for data, file in ((stdout, self.stdout), (stderr, self.stderr))
        )


class _Exchange:
    """What `communicate` has done so far; after a time-out it may be called again."""

    def __init__(self, process: Any, child: Child, data: Any) -> None:
        self._child, self._stdin = child, process.stdin
        self._outputs = {name: file for name in ("stdout", "stderr") if (file := getattr(process, name))}
        self._reading = {file.fileno(): name for name, file in self._outputs.items() if not file.closed}
        self._fresh = {name: bytearray() for name in self._outputs}
        self.received = dict.fromkeys(self._outputs, b"")
        self._unsent = memoryview(b"")
        if self._stdin and not self._stdin.closed:
            with suppress(BrokenPipeError):
                self._stdin.flush()
            if data:
                data = data.encode(self._stdin.encoding, self._stdin.errors) if process.text_mode else data
                self._unsent = memoryview(data).cast("B")
                child.crossing.send("stdin", bytes(self._unsent), lambda: None)
            else:
                self._close_stdin()

    def _close_stdin(self) -> None:
        with suppress(BrokenPipeError):
            self._stdin.close()

    def run(self, deadline: float | None) -> bool:
        """Says whether every pipe came to its end in time."""
        finished: bool = self._child.ask("communicated", lambda: self._pump(deadline))
        for name, fresh in self._fresh.items():
            self.received[name] += self._child.crossing.answer(name, fresh.copy, _AS_BYTES)
            fresh.clear()
        if finished:
            for file in self._outputs.values():
                file.close()
            if self._stdin:
                self._close_stdin()
        return finished

    def _pump(self, deadline: float | None) -> bool:
        with selectors.PollSelector() as selector:
            for fd in self._reading:
                selector.register(fd, selectors.EVENT_READ)
            if self._unsent:
                selector.register(self._stdin.fileno(), selectors.EVENT_WRITE)
            while selector.get_map():
                left = None if deadline is None else deadline - real_monotonic()
                if left is not None and left < 0:
                    return False
                for key, _ in selector.select(left):
                    if not (self._read(key.fd) if key.fd in self._reading else self._write(key.fd)):
                        selector.unregister(key.fd)
        return True

    def _read(self, fd: int) -> bool:
        data = posix.read(fd, _BLOCK)
        self._fresh[self._reading[fd] if data else self._reading.pop(fd)] += data
        return bool(data)

    def _write(self, fd: int) -> bool:
        try:
            self._unsent = self._unsent[posix.write(fd, self._unsent[: select.PIPE_BUF]) :]
        except BrokenPipeError:
            self._unsent = memoryview(b"")
        if not self._unsent:
            self._close_stdin()
        return bool(self._unsent)
