"""Serves the viewer on loopback, to whoever has its token. It only reads."""

import json
import re
import secrets
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any
from urllib.parse import parse_qsl

from dejarun._errors import DejarunError
from dejarun._viewer.library import Library
from dejarun._viewer.page import page, policy

_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")  # any port, as a tunnel may use another


class Server(ThreadingHTTPServer):
    """The token is in the path. A cookie would also go to every other port of this machine."""

    def __init__(self, library: Library, port: int) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except (OSError, OverflowError) as error:
            why = getattr(error, "strerror", None) or error
            raise DejarunError(f"cannot listen on port {port}: {why}. Choose another with --port.") from None
        self.library, self.turn, self.token = library, threading.Lock(), secrets.token_hex(16)
        self.url = f"http://127.0.0.1:{self.server_address[1]}/{self.token}/"

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # without the look-up of this machine's name

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 60

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        token, slash, rest = path.removeprefix("/").partition("/")
        host = self.headers.get("Host", "")
        if not _LOOPBACK.fullmatch(host) or self.headers.get("Origin") not in (None, f"http://{host}"):
            self._send(403, "text/plain", "The viewer answers only its own page, on loopback.")
        elif not slash or not secrets.compare_digest(token.encode(), self.server.token.encode()):
            self._send(403, "text/plain", "Open the whole address that `dejarun view` printed. It has a token.")
        elif not rest:
            self._send(200, "text/html", page())
        elif (question := self.server.library.questions.get(rest)) is None:
            self._send(404, "text/plain", "The viewer has no such page.")
        else:
            try:
                with self.server.turn:
                    answer = json.dumps(question(dict(parse_qsl(query))), separators=(",", ":"))
            except (DejarunError, OSError) as error:
                self._send(422, "text/plain", str(error))
            except RecursionError:
                self._send(422, "text/plain", "This tape holds data that is nested too deeply to show.")
            except Exception as error:
                self._send(500, "text/plain", f"dejarun could not show this: {error!r}. Try `dejarun show`.")
                raise
            else:
                self._send(200, "application/json", answer)

    def _send(self, status: int, kind: str, text: str) -> None:
        body = text.encode(errors="backslashreplace")
        self.send_response(status)
        for name, value in {
            "Content-Type": f"{kind}; charset=utf-8",
            "Content-Length": str(len(body)),
            "Content-Security-Policy": f"{policy(served=True)}; frame-ancestors 'none'",
            "X-Content-Type-Options": "nosniff",
            "Cross-Origin-Resource-Policy": "same-origin",
            "Cross-Origin-Opener-Policy": "same-origin",
            "Referrer-Policy": "no-referrer",
            "Cache-Control": "no-store",
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
