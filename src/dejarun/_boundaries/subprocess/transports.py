"""The subprocesses of asyncio's own loop and of uvloop.

The program's protocol gets a stand-in transport. While recording, the real one reports to a protocol of ours.
`_wait` was checked against CPython 3.11 to 3.14, and uvloop 0.18 and 0.24.
"""

import asyncio
import signal
import subprocess
from collections.abc import Callable
from types import ModuleType
from typing import Any

from dejarun._boundaries import native
from dejarun._boundaries.subprocess import command, descriptors, python_children
from dejarun._boundaries.subprocess.child import Child, number_of
from dejarun._engine.seam import Listener
from dejarun.ext import Data, Lane, patch_method, values

_STREAMS = ("stdin", "stdout", "stderr")


def install(module: ModuleType) -> None:
    cls = asyncio.BaseEventLoop if module is asyncio else module.Loop
    _patch(cls, "subprocess_exec", shell=False)
    _patch(cls, "subprocess_shell", shell=True)


def _patch(cls: Any, name: str, shell: bool) -> None:
    @patch_method(cls, name)
    async def _(lane: Lane, real: Any, self: Any, protocol_factory: Any, *args: Any, **kwargs: Any) -> Any:
        args = args or tuple(kwargs.pop(key) for key in ("cmd", "program") if key in kwargs)
        streams = [kwargs.get(stream, subprocess.PIPE) for stream in _STREAMS]
        descriptors.check(lane, given := [*streams, *(kwargs.get("pass_fds") or ())])
        child = command.begin(lane, args, shell, kwargs, streams)
        protocol, live = protocol_factory(), _Live(self)

        async def start() -> int:
            for fd in (1, 2):
                if (inherited := fd if streams[fd] is None else number_of(streams[fd])) in (1, 2):
                    kwargs[_STREAMS[fd]] = child.relay.instead_of(inherited)
            kwargs["env"] = python_children.environment_for(child, args, shell, kwargs.get("env"))
            try:
                starting = real(self, lambda: live, *args, **kwargs)
                is_native = cls is not asyncio.BaseEventLoop
                live.transport, _ = await (native.unwatched_on(self, starting) if is_native else starting)
            finally:
                child.relay.close()
            return live.transport.get_pid()  # type: ignore[no-any-return]

        child.started(await child.crossing.answer_async("start", start, last=lambda _: False))
        descriptors.give(child, given)
        transport = _Transport(self, child, live, protocol, [fd for fd in range(3) if streams[fd] == subprocess.PIPE])
        protocol.connection_made(transport)
        push = child.crossing.listen("child", self, transport.deliver)
        child.crossing.only_live(lambda: live.report_to(push))
        return transport, protocol


class _Live(asyncio.SubprocessProtocol):
    """Turns what the real transport says into events."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.transport: Any = None
        self._loop = loop
        self._push: Listener | None = None
        self._early: list[tuple[str, Data]] = []

    def report_to(self, push: Listener) -> None:
        def catch_up() -> None:
            self._push = push
            while self._early:
                self._event(*self._early.pop(0))

        self._loop.call_soon(catch_up)
        # Loops differ in whether a wait also waits for the pipes. No task is used, since the program could see it.
        waited = self._waiting = self.transport._wait()
        try:
            future = waited.send(None) if asyncio.iscoroutine(waited) else waited
        except StopIteration:
            self._event("waited")
        else:
            future.add_done_callback(lambda _: self._event("waited"))

    def _event(self, name: str, value: Data = None) -> None:
        if self._push is None:
            self._early.append((name, value))
        else:
            self._push(name, self.transport.get_returncode() if name in ("exit", "waited") else value, name == "exit")

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._event(_STREAMS[fd], bytes(data))

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._event("closed", [fd, exc and values.dump_error(exc)])

    def process_exited(self) -> None:
        self._event("exit")

    def connection_lost(self, exc: Exception | None) -> None:
        self._event("lost")

    def pause_writing(self) -> None:
        # This comes from inside the program's own write, and an event has to fall between callbacks.
        self._loop.call_soon(self._event, "pause")

    def resume_writing(self) -> None:
        self._loop.call_soon(self._event, "resume")


class _Pipe(asyncio.Transport):
    def __init__(self, child: Child, live: _Live, fd: int) -> None:
        super().__init__()
        self._child, self._live, self._fd = child, live, fd
        self.closing = False
        self._paused = False

    def _do(self, action: Callable[[Any], object]) -> None:
        self._child.crossing.only_live(lambda: action(self._real()))

    def write(self, data: Any) -> None:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"data argument must be a bytes-like object, not {type(data).__name__!r}")
        self._child.crossing.send("stdin", bytes(data), lambda: None)
        self._child.crossing.answer("written", lambda: self._do(lambda pipe: pipe.write(data)))

    def can_write_eof(self) -> bool:
        return True

    def write_eof(self) -> None:
        self._end(lambda pipe: pipe.write_eof())

    def close(self) -> None:
        self._end(lambda pipe: pipe.close())

    def abort(self) -> None:
        self.closing = True
        self._do(lambda pipe: pipe.abort() if not pipe.is_closing() or pipe.get_write_buffer_size() else None)

    def _end(self, action: Callable[[Any], object]) -> None:
        if not self.closing:
            self.closing = True
            self._do(lambda pipe: pipe.is_closing() or action(pipe))
            if self._fd == 0:
                self._child.crossing.end_input()

    def is_closing(self) -> bool:
        return self.closing

    def pause_reading(self) -> None:
        self._paused = True
        self._do(lambda pipe: pipe.is_closing() or pipe.pause_reading())

    def resume_reading(self) -> None:
        self._paused = False
        self._do(lambda pipe: pipe.is_closing() or pipe.resume_reading())

    def is_reading(self) -> bool:
        return not self._paused and not self.closing

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._do(lambda pipe: pipe.set_write_buffer_limits(high, low))

    def get_write_buffer_size(self) -> int:
        return self._child.ask("buffered", lambda: self._real().get_write_buffer_size())  # type: ignore[no-any-return]

    def get_write_buffer_limits(self) -> tuple[int, int]:
        low, high = self._child.ask("limits", lambda: list(self._real().get_write_buffer_limits()))
        return low, high

    def _real(self) -> Any:
        return self._live.transport.get_pipe_transport(self._fd)

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        is_known = self._child.is_real and name != "peername"  # the seal asks each stream, even after the child's end
        return self._real().get_extra_info(name, default) if is_known else default


class _Transport(asyncio.SubprocessTransport):
    def __init__(
        self, loop: asyncio.AbstractEventLoop, child: Child, live: _Live, protocol: Any, fds: list[int]
    ) -> None:
        super().__init__()
        self._loop, self._child, self._live, self._protocol = loop, child, live, protocol
        self._pipes = {fd: _Pipe(child, live, fd) for fd in fds}
        self._waiters: list[asyncio.Future[int]] = []
        self._closed = False

    def deliver(self, event: str, value: Data) -> None:
        protocol = self._protocol
        if event in _STREAMS:
            if value:
                protocol.pipe_data_received(_STREAMS.index(event), value)
        elif event == "closed":
            if value[0] in self._pipes:
                self._pipes[value[0]].closing = True
                protocol.pipe_connection_lost(value[0], value[1] and values.load_error(value[1]))
        elif event == "exit":
            self._child.ended(value)
            protocol.process_exited()
        elif event == "waited":
            self._child.ended(value)
            for waiter in self._waiters:
                if not waiter.done():
                    waiter.set_result(value)
        elif event == "lost":
            protocol.connection_lost(None)
        elif event == "pause":
            protocol.pause_writing()
        elif event == "resume":
            protocol.resume_writing()

    async def _wait(self) -> int:
        if self._child.status is not None:
            return self._child.status
        waiter: asyncio.Future[int] = self._loop.create_future()
        self._waiters.append(waiter)
        return await waiter

    def get_pid(self) -> int:
        return self._child.pid

    def get_returncode(self) -> int | None:
        return self._child.status

    def get_pipe_transport(self, fd: int) -> _Pipe | None:
        return self._pipes.get(fd)

    def get_protocol(self) -> Any:
        return self._protocol

    def set_protocol(self, protocol: Any) -> None:
        self._protocol = protocol

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._live.transport.get_extra_info(name, default) if self._child.is_real else default

    def send_signal(self, signal: int) -> None:
        self._child.signal(signal, lambda: self._live.transport.send_signal(signal))

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def is_closing(self) -> bool:
        return self._closed

    def close(self) -> None:
        self._closed = True
        for pipe in self._pipes.values():
            pipe.closing = True
        self._child.crossing.only_live(lambda: self._live.transport.close())
