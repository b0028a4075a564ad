"""A request of an ASGI app: its scope is the step's request, and each message is one of that step's answers."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from dejarun._engine.startup import Episode
from dejarun._service.request import Handling, Host, is_within_a_request
from dejarun.ext import Call, Data, NotOnTape

Message = dict[str, Any]
App = Callable[[Message, Callable[[], Awaitable[Message]], Callable[[Message], Awaitable[None]]], Awaitable[None]]
_KEPT = ("type", "asgi", "http_version", "scheme", "root_path", "raw_path", "client", "server", "subprotocols")


def is_call(args: tuple[Any, ...]) -> bool:
    return len(args) == 3 and isinstance(args[0], dict) and "type" in args[0] and all(map(callable, args[1:]))


def _texts(headers: Any) -> list[list[str]]:
    return [[bytes(name).decode("latin-1"), bytes(value).decode("latin-1")] for name, value in headers]


def _describe(scope: Message) -> Call:
    method = scope.get("method", scope["type"].upper())
    extra = {key: list(value) if type(value := scope[key]) is tuple else value for key in _KEPT if key in scope}
    extra["extensions"] = [name for name in scope.get("extensions") or () if name == "websocket.http.response"]
    query = scope.get("query_string", b"").decode("latin-1")
    request = {"method": method, "path": scope["path"], "query": query, "headers": _texts(scope.get("headers", ()))}
    return Call("input", f"{method} {scope['path']}", request | {"extra": extra | {"interface": "asgi"}})


def scope_of(request: dict[str, Data], state: Message) -> Message:
    extra = request["extra"]
    scope = {key: extra[key] for key in _KEPT if key in extra}
    scope |= {key: tuple(scope[key]) for key in ("client", "server") if scope.get(key)}
    scope |= {"path": request["path"], "query_string": request["query"].encode("latin-1"), "state": dict(state)}
    scope["headers"] = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in request["headers"]]
    scope["extensions"] = {name: {} for name in extra["extensions"]}
    return scope | ({"method": request["method"]} if scope["type"] == "http" else {})


async def serve(host: Host, app: App, scope: Message, receive: Any, send: Any) -> None:
    if is_within_a_request():
        return await app(scope, receive, send)
    if scope["type"] == "lifespan":
        return await _run_lifespan(host, app, scope, receive, send)
    if (handling := host.open(lambda: _describe(scope))) is None:
        return await app(scope, receive, send)

    async def taped_receive() -> Message:
        if handling.run.finished:
            return await receive()  # type: ignore[no-any-return]
        return dict(await handling.crossing.answer_async("receive", receive))

    async def taped_send(message: Message) -> None:
        if handling.run.finished:
            return await send(message)  # type: ignore[no-any-return]
        _note(handling, message)
        with suppress(NotOnTape):  # edited code says more than was said
            await handling.crossing.answer_async("sent", lambda: _quietly(send(message)), optional=True)

    try:
        with handling:
            await handling.cancellable(app(scope, taped_receive, taped_send))
    except BaseException as error:
        handling.end(error)
        raise
    handling.end(None)


async def _quietly(sending: Awaitable[object]) -> None:
    await sending


def _note(handling: Handling, message: Message) -> None:
    try:
        if message["type"].endswith("http.response.start"):
            message["headers"] = list(message.get("headers", ()))  # it may be a generator
            handling.respond({"status": int(message["status"]), "headers": _texts(message["headers"])}, head=True)
        elif message["type"].endswith("http.response.body"):
            if body := message.get("body"):
                handling.respond(bytes(body))
        elif message["type"].startswith("websocket."):
            handling.respond({key: value for key, value in message.items() if key != "headers"})
    except Exception as error:
        handling.run.abandon_tape(error)


async def _run_lifespan(host: Host, app: App, scope: Message, receive: Any, send: Any) -> None:
    """Run a lifespan. All until the app says that it has started is set-up."""
    episode = Episode(host.note_lifespan())

    async def watched_send(message: Message) -> None:
        episode.finish()
        if message["type"].startswith("lifespan.shutdown"):
            host.close()  # uvicorn then ends by its signal, and no exit handler runs
        await send(message)

    with episode.entered():
        await app(scope, receive, watched_send)


async def start_up(app: App, state: Message) -> asyncio.Task[None]:
    """Start the app for a replay. Shutting down is no part of a request, so the returned task is never to end."""
    loop = asyncio.get_running_loop()
    started: asyncio.Future[Message] = loop.create_future()
    messages = [{"type": "lifespan.startup"}]

    async def receive() -> Message:
        return messages.pop() if messages else await loop.create_future()

    async def send(message: Message) -> None:
        started.set_result(message)

    async def live() -> None:
        with suppress(Exception):  # as a server does, for an app that knows no lifespan
            await app({"type": "lifespan", "asgi": {"version": "3.0"}, "state": state}, receive, send)

    task = loop.create_task(live())
    either: list[asyncio.Future[Any]] = [task, started]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    if started.done() and started.result()["type"].endswith("failed"):
        raise RuntimeError(f"the app failed to start: {started.result().get('message', '')}")
    return task
