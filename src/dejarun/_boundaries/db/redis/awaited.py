"""`redis.asyncio.Redis`, with its pipelines, scripts and subscribers."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from inspect import isawaitable
from types import ModuleType
from typing import Any

from dejarun._boundaries.db.redis import calls
from dejarun._engine import context
from dejarun._engine.context import here
from dejarun._engine.seam import NotOnTape
from dejarun._patching.patch import wrap


def install(module: ModuleType) -> None:
    from redis.commands.core import AsyncScript

    client = module.client
    _patch_command(client.Redis, "execute_command")
    _patch_command(client.Pipeline, "immediate_execute_command")
    _patch_watching(client.Pipeline, module.WatchError)
    _patch_pipeline(client.Pipeline)
    _patch_script(AsyncScript, client)
    _patch_subscriber(client.PubSub)
    _patch_connecting(client.Redis, "initialize", lambda self: self.single_connection_client, lambda self: self)
    _patch_connecting(client.PubSub, "connect", lambda _: True, lambda _: None)
    has_aclose = hasattr(client.Redis, "aclose")  # from redis-py 5.0.1
    _patch_tidying(client.Redis, "aclose" if has_aclose else "close", lambda _: True)
    _patch_tidying(client.Pipeline, "reset", lambda self: vars(self).pop(calls.HOLDS_A_CONNECTION, False))
    _patch_tidying(client.PubSub, "aclose" if has_aclose else "reset", lambda _: True, _forget_subscriptions)
    _patch_tidying(module.ConnectionPool, "disconnect", lambda _: True)


async def _value(reply: Any) -> Any:
    return await reply if isawaitable(reply) else reply


def _patch_command(cls: Any, name: str) -> None:
    real = getattr(cls, name)

    @wrap(cls, name)
    async def _(self: Any, *words: Any, **options: Any) -> Any:
        if (lane := here()) is None:
            return await real(self, *words, **options)
        parse = calls.own_callback(self, (words, options))
        sent = calls.unparsed(options) if parse else options
        crossing = calls.begin(lane, self, "command", [(words, options)], **({"parsed": False} if parse else {}))
        reply = await crossing.answer_async("result", lambda: real(self, *words, **sent), calls.REPLY, last=True)
        return await _value(parse(reply)) if parse else calls.settled(reply)


def _patch_watching(cls: Any, watch_error: type[Exception]) -> None:
    real = cls.immediate_execute_command

    @wrap(cls, "immediate_execute_command")
    async def _(self: Any, *words: Any, **options: Any) -> Any:
        if here() is None:
            return await real(self, *words, **options)
        setattr(self, calls.HOLDS_A_CONNECTION, True)
        try:
            reply = await real(self, *words, **options)
        except watch_error:  # the connection was lost
            calls.clear_pipeline(self)
            raise
        calls.note_watching(self, words)
        return reply


def _patch_pipeline(cls: Any) -> None:
    real = cls.execute

    @wrap(cls, "execute")
    async def _(self: Any, raise_on_error: bool = True) -> Any:
        if (lane := here()) is None or not (self.command_stack or self.watching):
            return await real(self, raise_on_error)
        batch = calls.Batch(lane, self, self.is_transaction, raise_on_error)

        async def send() -> Any:
            with batch.sending():
                return await real(self, raise_on_error)

        with batch.answering():
            replies = await batch.crossing.answer_async("result", send, calls.REPLY, last=True)
        return [await _value(reply) for reply in batch.finish(replies)]


def _patch_script(cls: Any, module: Any) -> None:
    """One step, whether or not the server had to be sent the script first."""
    real = cls.__call__

    @wrap(cls, "__call__")
    async def _(self: Any, keys: Any = None, args: Any = None, client: Any = None) -> Any:
        target = self.registered_client if client is None else client
        keys, args = tuple(keys or ()), tuple(args or ())
        if (lane := here()) is None or not calls.runs_scripts_plainly(target, module):
            return await real(self, keys, args, client)
        crossing = calls.begin(lane, target, "command", [(("EVALSHA", self.sha, len(keys), *keys, *args), {})])
        return await crossing.answer_async("result", lambda: real(self, keys, args, client), calls.REPLY, last=True)


def _patch_subscriber(cls: Any) -> None:
    send, receive = cls.execute_command, cls.parse_response

    @wrap(cls, "execute_command")
    async def _(self: Any, *words: Any) -> Any:
        if (lane := here()) is None:
            return await send(self, *words)
        crossing = calls.begin(lane, self, "command", [(words, {})])
        return await crossing.answer_async("result", lambda: send(self, *words), calls.REPLY, last=True)

    @wrap(cls, "parse_response")
    async def _(self: Any, *args: Any, **options: Any) -> Any:
        if (lane := here()) is None:
            return await receive(self, *args, **options)
        crossing = calls.begin_receiving(lane, self)
        return await crossing.answer_async("result", lambda: receive(self, *args, **options), calls.MESSAGE, last=True)


def _patch_connecting(cls: Any, name: str, connects: Callable[[Any], bool], result: Callable[[Any], Any]) -> None:
    real = getattr(cls, name)

    @wrap(cls, name)
    async def _(self: Any) -> Any:
        if (lane := here()) is None or not connects(self):
            return await real(self)
        with suppress(NotOnTape):
            await lane.cross_async(calls.housekeeping(self, "connect"), lambda: real(self), calls.NO_REPLY)
        return result(self)


def _forget_subscriptions(subscriber: Any) -> None:
    for kind in ("channels", "patterns", "shard_channels"):
        vars(subscriber).update({kind: {}, f"pending_unsubscribe_{kind}": set()})


def _patch_tidying(
    cls: Any, name: str, may_wait: Callable[[Any], bool], unconnected: Callable[[Any], None] | None = None
) -> None:
    """No step, but a place in the order: other tasks run while connections are closed or given back.

    A replay has no connections, so there the real method does its book-keeping without a wait. Where it would wait
    even so, `unconnected` does that instead.
    """
    real = getattr(cls, name)

    @wrap(cls, name)
    async def _(self: Any, *args: Any, **options: Any) -> None:
        if (lane := here()) is None:
            return await real(self, *args, **options)  # type: ignore[no-any-return]
        done = False

        def live() -> Any:
            nonlocal done
            done = True
            return real(self, *args, **options)

        try:
            if may_wait(self):
                with suppress(NotOnTape):
                    await lane.cross_async(calls.housekeeping(self, name), live, calls.NO_REPLY)
        finally:
            if not done and unconnected is not None and getattr(self, "connection", None) is None:
                unconnected(self)
            elif not done:
                with context.passthrough():
                    await live()
