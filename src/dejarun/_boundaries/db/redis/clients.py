"""Patches `redis.Redis` and `redis.asyncio.Redis`, with their pipelines, scripts and subscribers.

Checked against redis-py 4.6 and 8.2.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from inspect import isawaitable
from types import ModuleType
from typing import Any

from dejarun._boundaries.db.redis import calls
from dejarun.ext import Lane, NotOnTape, Twin, passthrough, patch_method, patch_twin


def install(module: ModuleType) -> None:
    client, scripts = module.client, sys.modules["redis.commands.core"]
    is_async = module.__name__ == "redis.asyncio"
    patch_twin(client.Redis, "execute_command")(_command)
    patch_twin(client.Pipeline, "immediate_execute_command")(_command_while_watching)
    patch_twin(client.Pipeline, "execute")(_pipeline)
    patch_twin(client.PubSub, "execute_command")(_subscribers_command)
    patch_twin(client.PubSub, "parse_response")(_receive)
    _patch_script(scripts.AsyncScript if is_async else scripts.Script, client)
    (_patch_async_connections if is_async else _patch_blocking_connections)(module, client)


async def _value(real: Twin, reply: Any) -> Any:
    """The program's own parser may be async, if its client is."""
    return await reply if real.is_async and isawaitable(reply) else reply


async def _command(lane: Lane, real: Twin, self: Any, /, *words: Any, **options: Any) -> Any:
    parse = calls.own_callback(self, (words, options))
    sent = calls.unparsed(options) if parse else options
    crossing = calls.begin(lane, self, "command", [(words, options)], **({"parsed": False} if parse else {}))
    reply = await real.answer(crossing, "result", lambda: real(self, *words, **sent), calls.REPLY, last=True)
    return await _value(real, parse(reply)) if parse else calls.in_fixed_order(reply)


async def _command_while_watching(lane: Lane, real: Twin, self: Any, /, *words: Any, **options: Any) -> Any:
    """Also does what the pipeline does on reading the reply, which in a replay it does not read."""
    if real.is_async:
        setattr(self, calls.HOLDS_A_CONNECTION, True)
    try:
        reply = await _command(lane, real, self, *words, **options)
    except sys.modules["redis"].WatchError:  # the connection was lost
        calls.clear_pipeline(self)
        raise
    if words[0] == "WATCH" or words[0] in self.UNWATCH_COMMANDS:
        self.watching = words[0] == "WATCH"
    return reply


async def _pipeline(lane: Lane, real: Twin, self: Any, raise_on_error: bool = True) -> Any:
    if not (self.command_stack or self.watching):
        return await real(self, raise_on_error)
    replies = await calls.execute_pipeline(lane, real, self, raise_on_error)
    return [await _value(real, reply) for reply in replies]


async def _subscribers_command(lane: Lane, real: Twin, self: Any, *words: Any) -> Any:
    crossing = calls.begin(lane, self, "command", [(words, {})])
    return await real.answer(crossing, "result", lambda: real(self, *words), calls.REPLY, last=True)


async def _receive(lane: Lane, real: Twin, self: Any, *args: Any, **options: Any) -> Any:
    if getattr(self, "push_handler_func", None) is not None:
        lane.run.uncaptured("a Redis subscriber's `push_handler_func`", "pass the handler to `subscribe` instead")
    crossing = calls.begin(lane, self, "receive", [])
    return await real.answer(crossing, "result", lambda: real(self, *args, **options), calls.MESSAGE, last=True)


def _patch_script(cls: Any, module: Any) -> None:
    """A script's call is one step, whether or not the server had to be sent the script first."""

    @patch_twin(cls, "__call__")
    async def _(lane: Lane, real: Twin, self: Any, keys: Any = None, args: Any = None, client: Any = None) -> Any:
        target = self.registered_client if client is None else client
        keys, args = tuple(keys or ()), tuple(args or ())
        # A pipeline only stacks the call, and another client may have code of its own before the reply.
        is_plain = all(
            getattr(type(target), n, None) is getattr(module.Redis, n) for n in ("evalsha", "execute_command")
        )
        if not is_plain or calls.own_callback(target, (("EVALSHA",), {})):
            return await real(self, keys, args, client)
        crossing = calls.begin(lane, target, "command", [(("EVALSHA", self.sha, len(keys), *keys, *args), {})])
        return await real.answer(crossing, "result", lambda: real(self, keys, args, client), calls.REPLY, last=True)


def _patch_blocking_connections(redis: Any, client: Any) -> None:
    @patch_method(client.Redis, "__init__")
    def _(lane: Lane, real: Any, self: Any, *args: Any, **options: Any) -> Any:
        """A client with a single connection opens it at once. In a replay it has none, and a fork uses its pool."""
        if not options.get("single_connection_client"):
            return real(self, *args, **options)
        with suppress(NotOnTape):
            call = calls.housekeeping(options.get("connection_pool"), "connect")
            lane.cross(call, lambda: real(self, *args, **options), calls.NO_REPLY)
        if not hasattr(self, "response_callbacks"):
            with passthrough():
                real(self, *args, **options | {"single_connection_client": False})

    @patch_method(client.Redis, "close")
    @patch_method(client.Pipeline, "reset")
    @patch_method(client.PubSub, "reset")
    @patch_method(redis.ConnectionPool, "disconnect")
    @patch_method(redis.BlockingConnectionPool, "disconnect")
    def _(lane: Lane, real: Any, *args: Any, **options: Any) -> Any:
        """These act on what connections there are, and a replay has none."""
        with passthrough():
            return real(*args, **options)


def _patch_async_connections(redis: Any, client: Any) -> None:
    @patch_method(client.PubSub, "connect")
    async def connect(lane: Lane, real: Any, self: Any) -> None:
        with suppress(NotOnTape):
            await lane.cross_async(calls.housekeeping(self, "connect"), lambda: real(self), calls.NO_REPLY)

    @patch_method(client.Redis, "initialize")
    async def _(lane: Lane, real: Any, self: Any) -> Any:
        await (connect(lane, real, self) if self.single_connection_client else real(self))
        return self

    has_aclose = hasattr(client.Redis, "aclose")  # from redis-py 5.0.1
    _patch_closing(client.Redis, "aclose" if has_aclose else "close")
    _patch_closing(client.Pipeline, "reset", may_wait=lambda self: vars(self).pop(calls.HOLDS_A_CONNECTION, False))
    _patch_closing(client.PubSub, "aclose" if has_aclose else "reset", is_subscriber=True)
    _patch_closing(redis.ConnectionPool, "disconnect")


def _patch_closing(
    cls: Any, name: str, may_wait: Callable[[Any], bool] | None = None, is_subscriber: bool = False
) -> None:
    """Closing or giving back connections is no step, but a place in the order: other tasks run meanwhile.

    A replay has no connections, so there the real method does its book-keeping without a wait. A subscriber's would
    wait even so, and is not called.
    """

    @patch_method(cls, name)
    async def _(lane: Lane, real: Any, self: Any, *args: Any, **options: Any) -> None:
        crossing = None
        with suppress(NotOnTape):
            if may_wait is None or may_wait(self):
                crossing = lane.begin(calls.housekeeping(self, name))
        try:
            if crossing is not None:
                await crossing.answer_async("result", lambda: real(self, *args, **options), calls.NO_REPLY, last=True)
        finally:
            if crossing is None or crossing.origin != "live":
                if is_subscriber and getattr(self, "connection", None) is None:
                    for kind in ("channels", "patterns", "shard_channels"):
                        vars(self).update({kind: {}, f"pending_unsubscribe_{kind}": set()})
                else:
                    with passthrough():
                        await real(self, *args, **options)
