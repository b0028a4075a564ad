"""A loopback server that plays a model provider and a few web services. No two answers are alike.

POST .../chat/completions   OpenAI chat. Calls every offered tool once, then answers in words. Streams if asked.
POST .../messages           Anthropic messages, likewise.
ANY  /random, /echo         {"value": random}; the same, with the request as it arrived.
GET  /bytes, /gzip          Random bytes; JSON with `content-encoding: gzip`.
GET  /stream?n=3            That many server-sent events.
ANY  /status/503, /redirect That status; a 302 to /random.
ANY  /flaky?fail=2          503 for that many requests, then as /random.
ANY  /drop, /cut, /hang     No reply; half a body; silence until the world stops.
GET  /open-stream           One event, then silence until the world stops.

A test adds its own with `@world.route("/path")`: a function from `Request` to a `Reply` or a JSON value.
"""

import gzip
import json
import random
import secrets
import socket
import ssl
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

_WORDS = ["amber", "birch", "cobalt", "dune", "ember", "fjord", "garnet", "heron", "indigo", "juniper", "kelp", "lark"]
_random = random.SystemRandom()


class HangUp(Exception):
    """Raised by a route, or by its body, to drop the connection there."""


@dataclass
class Request:
    method: str
    path: str
    query: dict[str, str]
    headers: Message
    body: bytes

    def json(self):
        return json.loads(self.body)


@dataclass
class Reply:
    """`body` is bytes, text, a dict or list to send as JSON, or an iterator of chunks to send as they come."""

    body: object = b""
    status: int = 200
    headers: dict[str, str] | list[tuple[str, str]] = field(default_factory=dict)


def words(count=5):
    return [f"{_random.choice(_WORDS)}{_random.randrange(100)} " for _ in range(count)]


def events(items: Iterable, named=False):
    """A reply of server-sent events, one chunk for each item."""

    def frame(item):
        name = f"event: {item['type']}\n" if named else ""
        return f"{name}data: {item if isinstance(item, str) else json.dumps(item)}\n\n".encode()

    return Reply(map(frame, items), headers={"content-type": "text/event-stream"})


def _invent(schema):
    if "enum" in schema:
        return _random.choice(schema["enum"])
    match schema.get("type"):
        case "object":
            return {name: _invent(part) for name, part in schema.get("properties", {}).items()}
        case "array":
            return [_invent(schema.get("items", {}))]
        case "integer" | "number":
            return _random.randrange(1, 1000)
        case "boolean":
            return _random.random() < 0.5
    return words(1)[0].strip()


def _openai(request):
    asked = request.json()
    calls = []
    if not any(message["role"] == "tool" for message in asked["messages"]):
        for tool in asked.get("tools") or ():
            arguments = json.dumps(_invent({"type": "object", **tool["function"].get("parameters", {})}))
            function = {"name": tool["function"]["name"], "arguments": arguments}
            calls.append({"id": f"call_{secrets.token_hex(6)}", "type": "function", "function": function})
    text = [] if calls else words()
    if not calls and (schema := asked.get("response_format", {}).get("json_schema")):
        text = [json.dumps(_invent(schema["schema"]))]
    finish = "tool_calls" if calls else "stop"
    head = {"id": f"chatcmpl-{secrets.token_hex(6)}", "created": 1_700_000_000, "model": asked["model"]}
    usage = {"prompt_tokens": 11, "completion_tokens": 5, "total_tokens": 16}
    if not asked.get("stream"):
        message = {"role": "assistant", "content": "".join(text) or None} | ({"tool_calls": calls} if calls else {})
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return head | {"object": "chat.completion", "choices": [choice], "usage": usage}

    def chunk(delta, reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return head | {"object": "chat.completion.chunk", "choices": [choice]}

    deltas = [{"role": "assistant"}, *({"content": word} for word in text)]
    for index, call in enumerate(calls):
        name, arguments = call["function"].values()
        deltas.append({"tool_calls": [call | {"index": index, "function": {"name": name, "arguments": arguments[:3]}}]})
        deltas.append({"tool_calls": [{"index": index, "function": {"arguments": arguments[3:]}}]})
    return events([*map(chunk, deltas), chunk({}, finish) | {"usage": usage}, "[DONE]"])


def _anthropic(request):
    asked = request.json()
    parts = [part for message in asked["messages"] for part in message["content"] if isinstance(part, dict)]
    tools = () if any(part["type"] == "tool_result" for part in parts) else asked.get("tools", ())
    blocks = [
        {
            "type": "tool_use",
            "id": f"toolu_{secrets.token_hex(6)}",
            "name": t["name"],
            "input": _invent(t["input_schema"]),
        }
        for t in tools
    ] or [{"type": "text", "text": "".join(words())}]
    stop = {"stop_reason": "tool_use" if tools else "end_turn", "stop_sequence": None}
    message = {"id": f"msg_{secrets.token_hex(6)}", "type": "message", "role": "assistant", "model": asked["model"]}
    message["usage"] = {"input_tokens": 11, "output_tokens": 5}
    if not asked.get("stream"):
        return message | stop | {"content": blocks}
    items = [{"type": "message_start", "message": message | {"content": [], "stop_reason": None}}]
    for index, block in enumerate(blocks):
        if tools:
            empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        else:
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": word} for word in words()]
        items.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        items += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        items.append({"type": "content_block_stop", "index": index})
    items += [{"type": "message_delta", "delta": stop, "usage": {"output_tokens": 5}}, {"type": "message_stop"}]
    return events(items, named=True)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _body(self):
        if "chunked" not in self.headers.get("transfer-encoding", ""):
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _serve(self):
        url = urlsplit(self.path)
        try:
            request = Request(self.command, url.path, dict(parse_qsl(url.query)), self.headers, self._body())
            reply = self.server.world.answer(request)
            self._send(reply if isinstance(reply, Reply) else Reply(reply))
        except (HangUp, OSError):
            self.close_connection = True

    def _send(self, reply):
        body = reply.body
        headers = list(reply.headers.items() if isinstance(reply.headers, dict) else reply.headers)
        given = {name.lower() for name, _ in headers}
        if isinstance(body, dict | list):
            body = json.dumps(body)
            headers += [] if "content-type" in given else [("content-type", "application/json")]
        if isinstance(body, str):
            body = body.encode()
        whole = isinstance(body, bytes)
        if "content-length" not in given:
            headers.append(("content-length", str(len(body))) if whole else ("transfer-encoding", "chunked"))
        self.send_response(reply.status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD" or reply.status in (204, 304):
            return
        framed = not whole and "content-length" not in given
        for chunk in filter(None, [body] if whole else body):
            data = chunk.encode() if isinstance(chunk, str) else chunk
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data) if framed else data)
        if framed:
            self.wfile.write(b"0\r\n\r\n")

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = _serve


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def process_request(self, request, client_address):
        self.world.connections.append(request)
        super().process_request(request, client_address)

    def finish_request(self, request, client_address):
        with suppress(OSError):  # a client may reset the connection, or refuse the certificate
            super().finish_request(request, client_address)


class World:
    """Attributes: `url`, `port`, `requests`, `hits`, `connections`, `stopped` (an event), and with TLS `ca_file`."""

    def __init__(self, tls_folder=None):
        self.requests, self.connections = [], []
        self.stopped = threading.Event()
        self.ca_file = None
        self._routes = {}
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.world = self
        self.port = self._server.server_port
        self.url = f"{'https' if tls_folder else 'http'}://127.0.0.1:{self.port}"
        if tls_folder:
            self._use_tls(tls_folder)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def _use_tls(self, folder):
        import trustme

        authority = trustme.CA()
        self.ca_file = str(folder / "ca.pem")
        authority.cert_pem.write_to_path(self.ca_file)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1", "localhost").configure_cert(tls)
        self._server.socket = tls.wrap_socket(self._server.socket, server_side=True, do_handshake_on_connect=False)

    @property
    def hits(self):
        return len(self.requests)

    def route(self, path, handler=None):
        """Answer `path` with `handler`, whatever the method. Also a decorator."""
        if handler is None:
            return lambda handler: self.route(path, handler)
        self._routes[path] = handler
        return handler

    def stop(self):
        """Take the world away. Safe to repeat."""
        if self.stopped.is_set():
            return
        self.stopped.set()
        self._server.shutdown()
        self._server.server_close()
        for connection in self.connections:
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def _then_hang_up(self, item, wait):
        yield item
        if wait:
            self.stopped.wait()
        raise HangUp

    def answer(self, request):
        self.requests.append(request)
        if request.path in self._routes:
            return self._routes[request.path](request)
        value = {"value": secrets.token_hex(8)}
        match request.path.strip("/").split("/"):
            case [*_, "chat", "completions"]:
                return _openai(request)
            case [*_, "messages"]:
                return _anthropic(request)
            case ["random"]:
                return value
            case ["echo"]:
                return value | {
                    "method": request.method,
                    "query": request.query,
                    "body": request.body.decode("latin-1"),
                }
            case ["bytes"]:
                return Reply(secrets.token_bytes(int(request.query.get("n", 256))))
            case ["gzip"]:
                headers = {"content-encoding": "gzip", "content-type": "application/json"}
                return Reply(gzip.compress(json.dumps(value).encode()), headers=headers)
            case ["stream"]:
                return events(words(int(request.query.get("n", 3))))
            case ["status", status]:
                return Reply(value, int(status))
            case ["redirect"]:
                return Reply(status=302, headers={"location": "/random"})
            case ["flaky"]:
                failing = sum(seen.path == "/flaky" for seen in self.requests) <= int(request.query.get("fail", 1))
                return Reply(value, 503, {"retry-after": "0"}) if failing else value
            case ["cut"]:
                return Reply(self._then_hang_up(secrets.token_hex(8), wait=False))
            case ["open-stream"]:
                return events(self._then_hang_up(value, wait=True))
            case ["hang"]:
                self.stopped.wait()
                raise HangUp
            case ["drop"]:
                raise HangUp
        return Reply({"error": "no such route"}, 404)
