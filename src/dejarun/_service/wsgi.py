"""A request of a WSGI app: its variables are the step's request, and its body is that step's answers."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dejarun._service.request import Handling, Host, is_within_a_request
from dejarun.ext import Call, Data

Environ = dict[str, Any]
App = Callable[[Environ, Any], Iterable[bytes]]
# Some servers copy the whole of their own environment into `environ`.
_KEPT = ("CONTENT_", "REMOTE_", "SERVER_", "SCRIPT_NAME", "RAW_URI", "REQUEST_URI", "HTTPS", "wsgi.")


def is_call(args: tuple[Any, ...]) -> bool:
    return len(args) == 2 and isinstance(args[0], dict) and "wsgi.input" in args[0] and callable(args[1])


def _describe(environ: Environ) -> Call:
    method, path = environ["REQUEST_METHOD"], environ.get("PATH_INFO", "")
    headers = [[key[5:].lower().replace("_", "-"), str(value)] for key, value in environ.items() if key[:5] == "HTTP_"]
    extra = {key: value for key, value in environ.items() if key.startswith(_KEPT) and type(value) in (str, bool, int)}
    request = {"method": method, "path": path, "query": environ.get("QUERY_STRING", ""), "headers": headers}
    return Call("input", f"{method} {path}", request | {"extra": extra | {"interface": "wsgi"}})


def environ_of(request: dict[str, Data]) -> Environ:
    environ = {key: value for key, value in request["extra"].items() if key.startswith(_KEPT)}
    environ |= {f"HTTP_{name.upper().replace('-', '_')}": value for name, value in request["headers"]}
    environ |= {"REQUEST_METHOD": request["method"], "PATH_INFO": request["path"], "QUERY_STRING": request["query"]}
    return environ | {"wsgi.version": (1, 0), "wsgi.input": io.BytesIO(), "wsgi.errors": sys.stderr}


def serve(host: Host, app: App, environ: Environ, start_response: Any) -> Iterable[bytes]:
    if is_within_a_request() or (handling := host.open(lambda: _describe(environ))) is None:
        return app(environ, start_response)

    def start(status: str, headers: list[tuple[str, str]], *more: Any, **named: Any) -> Callable[[bytes], None]:
        write: list[Callable[[bytes], object]] = []
        handling.crossing.only_live(lambda: write.append(start_response(status, headers, *more, **named)))
        handling.respond({"status": int(status[:3]), "headers": [[str(k), str(v)] for k, v in headers]}, head=True)

        def taped_write(data: bytes) -> None:
            handling.respond(bytes(data))
            handling.crossing.only_live(lambda: write[0](data))

        return taped_write

    environ["wsgi.input"] = _Input(handling, environ["wsgi.input"])
    try:
        with handling:
            body = app(environ, start)
    except BaseException as error:
        handling.end(error)
        raise
    if type(body) not in (list, tuple):
        return _Body(handling, body)
    for piece in body:  # a server may take the length from a list
        handling.respond(piece)
    handling.end(None)
    return body


class _Input:
    def __init__(self, handling: Handling, real: Any) -> None:
        self._handling, self._real = handling, real

    def _taped(self, method: str, args: tuple[Any, ...]) -> Any:
        def live() -> Any:
            return getattr(self._real, method)(*args)

        return live() if self._handling.run.finished else self._handling.crossing.answer("body", live)

    def read(self, *size: Any) -> Any:
        return self._taped("read", size)

    def readline(self, *size: Any) -> Any:
        return self._taped("readline", size)

    def readlines(self, hint: int = -1) -> list[bytes]:
        return list(self)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.readline, b"")

    def __next__(self) -> bytes:
        return next(iter(self))

    def close(self) -> None:
        self._handling.crossing.only_live(getattr(self._real, "close", lambda: None))


class _Body:
    def __init__(self, handling: Handling, body: Iterable[bytes]) -> None:
        self._handling, self._body = handling, body
        self._pieces: Iterator[bytes] | None = None
        self._error: BaseException | None = None
        self._is_over = False

    def __iter__(self) -> _Body:
        return self

    def __next__(self) -> bytes:
        try:
            with self._handling:
                if not self._handling.is_wanted(True):
                    raise StopIteration
                self._pieces = iter(self._body) if self._pieces is None else self._pieces
                piece = next(self._pieces)
        except BaseException as error:
            self._is_over, self._error = True, None if isinstance(error, StopIteration) else error
            raise
        self._handling.respond(piece)
        return piece

    def close(self) -> None:
        try:
            with self._handling:
                if not self._is_over:  # the client has gone
                    self._is_over = not self._handling.is_wanted(False)
                getattr(self._body, "close", lambda: None)()
        except BaseException as error:
            self._error = error
            raise
        finally:
            self._handling.end(self._error)
