"""`redis.Redis`, with its pipelines, scripts and subscribers."""

from __future__ import annotations

from contextlib import suppress
from types import ModuleType
from typing import Any

from dejarun._boundaries.db.redis import calls
from dejarun._engine import context
from dejarun._engine.context import here
from dejarun._engine.seam import NotOnTape
from dejarun._patching.patch import wrap


def install(redis: ModuleType) -> None:
    client = redis.client
    _patch_connecting(client.Redis)
    _patch_command(client.Redis, "execute_command")
    _patch_command(client.Pipeline, "immediate_execute_command")
    _patch_watching(client.Pipeline, redis.WatchError)
    _patch_pipeline(client.Pipeline)
    _patch_script(redis.commands.core.Script, client)
    _patch_subscriber(client.PubSub)
    for cls, name in (
        (client.Redis, "close"),
        (client.Pipeline, "reset"),
        (client.PubSub, "reset"),
        (redis.ConnectionPool, "disconnect"),
        (redis.BlockingConnectionPool, "disconnect"),
    ):
        _patch_tidying(cls, name)


def _patch_connecting(cls: Any) -> None:
    """A client with a single connection opens it at once. In a replay it has none, and a fork uses its pool."""
    real = cls.__init__

    @wrap(cls, "__init__")
    def _(self: Any, *args: Any, **options: Any) -> None:
        if not options.get("single_connection_client") or (lane := here()) is None:
            return real(self, *args, **options)  # type: ignore[no-any-return]
        with suppress(NotOnTape):
            call = calls.housekeeping(options.get("connection_pool"), "connect")
            lane.cross(call, lambda: real(self, *args, **options), calls.NO_REPLY)
        if not hasattr(self, "response_callbacks"):
            with context.passthrough():
                real(self, *args, **options | {"single_connection_client": False})


def _patch_command(cls: Any, name: str) -> None:
    real = getattr(cls, name)

    @wrap(cls, name)
    def _(self: Any, *words: Any, **options: Any) -> Any:
        if (lane := here()) is None:
            return real(self, *words, **options)
        parse = calls.own_callback(self, (words, options))
        sent = calls.unparsed(options) if parse else options
        crossing = calls.begin(lane, self, "command", [(words, options)], **({"parsed": False} if parse else {}))
        reply = crossing.answer("result", lambda: real(self, *words, **sent), calls.REPLY, last=True)
        return parse(reply) if parse else calls.settled(reply)


def _patch_watching(cls: Any, watch_error: type[Exception]) -> None:
    real = cls.immediate_execute_command

    @wrap(cls, "immediate_execute_command")
    def _(self: Any, *words: Any, **options: Any) -> Any:
        if here() is None:
            return real(self, *words, **options)
        try:
            reply = real(self, *words, **options)
        except watch_error:  # the connection was lost
            self.reset()
            raise
        calls.note_watching(self, words)
        return reply


def _patch_pipeline(cls: Any) -> None:
    real = cls.execute

    @wrap(cls, "execute")
    def _(self: Any, raise_on_error: bool = True) -> Any:
        if (lane := here()) is None or not (self.command_stack or self.watching):
            return real(self, raise_on_error)
        batch = calls.Batch(lane, self, self.transaction, raise_on_error)

        def send() -> Any:
            with batch.sending():
                return real(self, raise_on_error)

        with batch.answering():
            replies = batch.crossing.answer("result", send, calls.REPLY, last=True)
        return list(batch.finish(replies))


def _patch_script(cls: Any, module: Any) -> None:
    """One step, whether or not the server had to be sent the script first."""
    real = cls.__call__

    @wrap(cls, "__call__")
    def _(self: Any, keys: Any = None, args: Any = None, client: Any = None) -> Any:
        target = self.registered_client if client is None else client
        keys, args = tuple(keys or ()), tuple(args or ())
        if (lane := here()) is None or not calls.runs_scripts_plainly(target, module):
            return real(self, keys, args, client)
        crossing = calls.begin(lane, target, "command", [(("EVALSHA", self.sha, len(keys), *keys, *args), {})])
        return crossing.answer("result", lambda: real(self, keys, args, client), calls.REPLY, last=True)


def _patch_subscriber(cls: Any) -> None:
    send, receive = cls.execute_command, cls.parse_response

    @wrap(cls, "execute_command")
    def _(self: Any, *words: Any) -> Any:
        if (lane := here()) is None:
            return send(self, *words)
        crossing = calls.begin(lane, self, "command", [(words, {})])
        return crossing.answer("result", lambda: send(self, *words), calls.REPLY, last=True)

    @wrap(cls, "parse_response")
    def _(self: Any, *args: Any, **options: Any) -> Any:
        if (lane := here()) is None:
            return receive(self, *args, **options)
        crossing = calls.begin_receiving(lane, self)
        return crossing.answer("result", lambda: receive(self, *args, **options), calls.MESSAGE, last=True)


def _patch_tidying(cls: Any, name: str) -> None:
    """It acts on what connections there are, and a replay has none."""
    real = getattr(cls, name)

    @wrap(cls, name)
    def _(*args: Any, _live: Any = context.passthrough, **options: Any) -> Any:  # finalizers call these at exit
        with _live():
            return real(*args, **options)
