"""Replays one request in a fresh process: the app is imported and started against the tape, and no server is."""

import ast
import asyncio
import importlib
import inspect
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from dejarun._engine import callers, context, culprits, startup
from dejarun._engine.replay.player import Player
from dejarun._engine.run import Run
from dejarun._errors import DejarunError
from dejarun._service import asgi, background_work, calls, celery_tasks, responses, shared, target_source, wsgi
from dejarun._service.request import Handling
from dejarun._service.target import Attached, Target
from dejarun._session import lifecycle
from dejarun.ext import Call, Divergence, values

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 0.05  # seconds between looks at the work that a request has left
_IDLE_SHARE = 0.1  # of one core
_QUIET = 0.5  # seconds without an event, after which work that was left running has come as far as it did


class Replay:
    """The replay of one request. `each` says where its entry is now, and `error` is what the request raised."""

    def __init__(self, player: Player, is_trusted: bool, each: dict[str, Any]) -> None:
        self._player, self._is_trusted = player, is_trusted
        self._each, was = each, Target.parse(player.recording.header["each"]["target"])
        self._target = Target.parse(self._each["target"])
        self._handling: Handling | None = None
        self._kept: list[object] = []  # the app's lifespan, and the loop: neither is ever closed
        self._progress = (0, 0.0)
        self._worked = 0.0  # the processor's time at that moment
        self.error: BaseException | None = None
        if not player.index.steps:
            raise DejarunError("the tape ends before its request, so there is nothing to replay.")
        begin = player.index.steps[0].begin
        self._has_moved = was != self._target
        self._call = Call(
            begin.kind, self._target.name if begin.name == was.name else begin.name, player.recording.request(begin)
        )
        if lost := self._call.request.get("unstorable"):
            raise DejarunError(f"this request cannot be made again, since the tape lacks {lost[0]}")
        player.is_request = True
        lifecycle.prepare(player)
        shared.install()

    def open(self, describe: Callable[[], Call]) -> Handling | None:
        if self._handling is not None:
            return None
        self._handling = Handling(self._player, self._call, self._on_end)
        return self._handling

    def warn(self, message: str) -> None:
        """Do nothing: the recording has said it."""

    def note_lifespan(self) -> Run:
        return self._player

    def close(self) -> None:
        """Do nothing: a replay never shuts its app down."""

    def _on_end(self, handling: Handling, error: BaseException | None) -> None:
        self.error = error

    def run(self) -> None:
        """Start the app and make the request. Raises what start-up raises. The request's own exception is `error`."""
        project = self._player.paths.project
        folders = [os.path.realpath(os.path.join(project, folder)) for folder in self._each["path"]]
        sys.path[:0] = [folder for folder in folders if not os.path.isabs(self._player.paths.portable(folder))]
        sys.argv[:] = self._each["argv"]
        startup.of_service = self._player
        module = self._run_script() if self._each["script"] else self._import()
        with context.passthrough():
            self._target.find(module, "--entry" if self._has_moved else "the entry")
            attached = Attached(self, self._target, module)
            interface = self._call.request.get("extra", {}).get("interface")
            if (self._target.is_factory or not interface) and not (self._is_trusted or _is_the_projects(attached.own)):
                raise DejarunError(f"{self._target} is not the project's own function. To run it, add: -- python")
        if self._target.is_factory:
            attached.call()
        with suppress(Divergence):
            if interface == "asgi":
                self._on_a_loop(self._asgi(attached.call))
            elif interface == "wsgi":
                self._wsgi(attached.call)
            else:
                self._function(attached)
            while not self._is_over():
                time.sleep(self._pause())
        if self._handling is not None:
            responses.show(self._handling)
            with suppress(Divergence), context.passthrough():
                responses.compare(self._player, self._handling, self.error)

    def _import(self) -> ModuleType:
        try:
            return importlib.import_module(self._target.module)
        except ModuleNotFoundError as error:
            if not f"{self._target.module}.".startswith(f"{error.name}."):
                raise
            raise DejarunError(f"the entry {self._target} was not found. Name it with --entry MODULE:NAME.") from None

    def _run_script(self) -> ModuleType:
        """Run the script as far as its start-up goes."""
        path = self._player.paths.of_source(self._each["file"])
        with context.passthrough():
            start_up = target_source.start_up(target_source.parse(path), self._target.name)
        self._kept.append(sys.modules["__main__"])
        module = sys.modules["__main__"] = ModuleType("__main__")
        module.__file__, module.__package__ = path, package if type(package := self._each["script"]) is str else None
        with startup.setting_up():
            exec(compile(ast.Module(start_up, []), path, "exec", dont_inherit=True), vars(module))
        return module

    def _on_a_loop(self, work: Any) -> None:
        async def to_the_end() -> None:
            try:
                await work
            except BaseException as error:
                self._expect(error)
            while not self._is_over():
                await asyncio.sleep(self._pause())

        self._kept.append(loop := self._new_loop())
        asyncio.set_event_loop(loop)
        loop.run_until_complete(to_the_end())

    def _new_loop(self) -> asyncio.AbstractEventLoop:
        """Of the recording's kind if that is installed, since values and waits are known by the code that asks."""
        maker = asyncio
        if self._each.get("uvloop"):
            with suppress(ImportError):
                maker = importlib.import_module("uvloop")
        return maker.new_event_loop()

    def _expect(self, error: BaseException) -> None:
        if error is not self.error:
            raise error

    async def _asgi(self, app: asgi.App) -> None:
        state: dict[str, Any] = {}
        if self._player.facts("service").get("lifespan"):
            self._kept.append(await asgi.start_up(app, state))
        await app(asgi.scope_of(self._call.request, state), _never, _never)

    def _wsgi(self, app: wsgi.App) -> None:
        try:
            body = app(wsgi.environ_of(self._call.request), _never)
            try:
                for _ in body:
                    pass
            finally:
                getattr(body, "close", lambda: None)()
        except BaseException as error:
            self._expect(error)

    def _function(self, attached: Attached) -> None:
        try:
            with context.passthrough():
                shared = (_shared_anywhere() if self._has_moved else {}) | attached.shared
                args = [values.load(each, shared) for each in self._call.request["args"]]
                kwargs = {k: values.load(each, shared) for k, each in self._call.request["kwargs"].items()}
        except values.Unloadable as why:
            self._player.refuse(f"The arguments cannot be rebuilt: {why}")
        with context.passthrough():
            celery_tasks.restore(attached.found, self._call.request.get("celery"))
        try:
            result = attached.call(*args, **kwargs)
            for _ in result if inspect.isgenerator(result) else ():
                pass
        except BaseException as error:
            return self._expect(error)
        if inspect.iscoroutine(result) or inspect.isasyncgen(result):
            self._on_a_loop(result if inspect.iscoroutine(result) else _drain(result))

    def _pause(self) -> float:
        """How long to wait before the next look. It grows while nothing happens, or looking would count as work."""
        return min(max(time.monotonic() - self._progress[1], _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def _is_over(self) -> bool:
        player, now = self._player, time.monotonic()
        if player.order.head != self._progress[0] or not self._progress[1] or player.stalls.is_paused():
            self._progress, self._worked = (player.order.head, now), player.order.work_done()
        # A worker that is started on first use waits for ever, and a warm recording knew nothing of it.
        is_idle = player.order.work_done() - self._worked < _IDLE_SHARE * (now - self._progress[1])
        may_be_left = player.facts("outcome").get("left running") or is_idle
        was_left = may_be_left and not next(player.index.unused_steps(), None)
        is_stuck = now - self._progress[1] > (_QUIET if was_left else background_work.LONGEST)
        return player.findings.divergence is not None or background_work.is_over(player) or is_stuck


def _shared_anywhere() -> dict[str, object]:
    """The objects that the user's modules know by one name. An entry that has moved may have left them behind."""
    found: dict[str, dict[int, object]] = {}
    for module in list(sys.modules.values()):
        if (file := culprits.file_of(module)) and callers.owner_of(file) == callers.USER:
            for name, each in calls.shared_objects(vars(module)).items():
                found.setdefault(name, {})[id(each)] = each
    return {name: each for name, objects in found.items() if len(objects) == 1 for each in objects.values()}


def _is_the_projects(function: Any) -> bool:
    return callers.owner_of(getattr(function, "__code__", _never.__code__).co_filename) == callers.USER


def _never(*_: object) -> Any:
    raise AssertionError("a replay has no server")


async def _drain(items: Any) -> None:
    async for _ in items:
        pass
