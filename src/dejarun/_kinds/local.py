"""The kinds of step that need few rules: files, processes, sockets, input, notes, tools and boundary functions."""

import re
from contextlib import suppress
from fnmatch import fnmatch
from typing import Any

from dejarun._kinds.database import READS
from dejarun._kinds.kind import WRITES, Answers, Call, Kind, Request, as_bytes, first_result
from dejarun._patterns import lazy
from dejarun._values import Data, values

# Temporary files are often named after a thread or an object, whose id is its address on a 64-bit machine.
_ADDRESS = lazy(r"(?<!\d)(?:1[0234]\d|281)\d{12}(?!\d)")
# On macOS one may be as short as a telephone number, so it counts only where the path says that it is temporary.
_SHORT_ADDRESS = lazy(r"(?<!\d)(?:[4-9]|1[0-2])\d{9}(?!\d)")
_TEMPORARY = lazy(r"(?i)(?<![a-z])(?:te?mp|thread|tid|lock|part)(?![a-z])|/var/folders/|(?:^|/)\.[^/]+$")
_NO_PROCESS = 2**22 + 1  # an id that no process can have


class File(Kind):
    step = "file"
    is_named_by_step = True

    def match_key(self, request: Request) -> Request:
        paths = {key: _without_addresses(request[key]) for key in ("path", "to") if key in request}
        return super().match_key(request | paths)

    def writes(self, request: Request) -> bool:
        return request.get("op") != "read"

    def only_reads(self, request: Request) -> bool:
        return not self.writes(request)

    def can_be_set(self, request: Request, value: Any) -> bool:
        return self.only_reads(request)

    def edited_answers(self, request: Request, value: Any, recorded: Answers) -> Answers:
        content = as_bytes(value)
        head = {"number": -1, "block": 4096, "folder": False, "stream": False, "seekable": True, "terminal": False}
        head |= first_result(recorded) | {"size": len(content)}
        if request["op"] in ("read", "update", "write"):
            return [("result", head), ("content", content), ("content", None)]
        return [("result", None)]

    def log_path(self, request: Request) -> str | None:
        path = str(request.get("path"))
        return path if is_opened_to("append", request) and path.endswith(".log") else None


def is_opened_to(action: str, request: Request) -> bool:
    """Whether a request opens a file with a flag such as "append". The flags of other calls are a number."""
    return isinstance(flags := request.get("flags"), list) and action in flags


def _without_addresses(path: str) -> str:
    path = _ADDRESS.sub(_without_address, path)
    return _SHORT_ADDRESS.sub(_without_address, path) if _TEMPORARY.search(path) else path


def _without_address(number: re.Match[str]) -> str:
    return number[0] if int(number[0]) % 16 else "<address>"  # objects are aligned to 16 bytes


class Process(Kind):
    step = "process"
    is_named_by_step = True

    def edited_answers(self, request: Request, value: Any, recorded: Answers) -> Answers:
        """The answers that `subprocess`, `os.system` and an event loop each take for a child that prints and ends."""
        if "argv" not in request:
            return super().edited_answers(request, value, recorded)
        parts = value if isinstance(value, dict) and value.keys() <= {"stdout", "stderr", "exit"} else {"stdout": value}
        if type(code := parts.get("exit", 0)) is not int:
            raise ValueError("`exit` must be a whole number")
        printed = [(name, as_bytes(parts.get(name, ""))) for name in ("stdout", "stderr")]
        pushed = [
            *printed,
            *(("closed", [fd, None]) for fd in range(3)),
            ("exit", code),
            ("waited", code),
            ("lost", None),
        ]
        ends: Answers = [("stdout", None), ("stderr", None), ("written", None), ("communicated", True), ("exit", code)]
        return [("start", _NO_PROCESS), *printed, *((f"child.{event}", data) for event, data in pushed), *ends]


class Socket(Kind):
    step = "socket"

    def writes(self, request: Request) -> bool:
        return request.get("extra", {}).get(WRITES, False) is not False

    def only_reads(self, request: Request) -> bool:
        return False

    def edited_answers(self, request: Request, value: Any, recorded: Answers) -> Answers:
        if (protocol := request.get("protocol")) in (
            None,
            "mongodb",
            "mysql",
            "postgresql",
            "mqtt",
            "amqp",
            "websocket",
        ):
            raise ValueError(f"a reply of {protocol or 'this socket'} cannot be written by hand. Use --allow")
        return [("sent", None), ("body", as_bytes(value)), ("response.body", as_bytes(value))]

    def narrowest_what(self, call: Call) -> str:
        only_reads = call.request.get("extra", {}).get(WRITES) is False
        return READS if only_reads and self.what(call) == "db" else self.what(call)

    def what(self, call: Call) -> str:
        if "address" not in call.request:
            return "all"
        what = call.request.get("extra", {}).get("what")  # the protocol may be a database's or a model's
        return str(what) if what in ("db", "model") else f"socket:{call.request['address']}"

    def is_named(self, whats: list[str], call: Call) -> bool:
        if super().is_named(whats, call):
            return True
        if self.what(call) in ("all", "model"):
            return False
        address, extra = call.request["address"], call.request.get("extra", {})
        if READS in whats and self.what(call) == "db" and extra.get(WRITES, False) is False:
            return True
        places = (f"socket:{address}", f"socket:{address.rpartition(':')[0] or address}")
        return any(fnmatch(place, each) for each in whats if each.startswith("socket:") for place in places)


class Input(Kind):
    step = "input"
    takes_any_value = True

    def edited_answers(self, request: Request, value: Any, recorded: Answers) -> Answers:
        line = as_bytes(value).removesuffix(b"\n")
        forms = {"stdin": line + b"\n", "terminal": line.decode()}
        return [("result", forms.get(request["from"], {"password": line.decode()}))]


class Note(Kind):
    step = "note"
    is_compared = False


class Function(Kind):
    """A call of a function that is marked as a boundary."""

    takes_any_value = True

    def edited_answers(self, request: Request, value: Any, recorded: Answers) -> Answers:
        return [("result", {"value": values.dump(_shaped_like(value, first_result(recorded).get("value")))})]

    def what(self, call: Call) -> str:
        return f"call:{call.name}"

    def is_named(self, whats: list[str], call: Call) -> bool:
        """A method may be named without its class, and any function with its module."""
        others = (call.name.rpartition(".")[2], call.request["function"]) if "function" in call.request else ()
        return super().is_named(whats, call) or any(f"call:{name}" in whats for name in others)


class Tool(Function):
    step = "tool"
    has_body = True

    def match_key(self, request: Request) -> Request:
        return {**values.plain(request["arguments"]), "(tool)": request["name"]}

    def edited_answers(self, request: Request, value: Any, recorded: Answers) -> Answers:
        if any(op == "item" for op, _ in recorded):
            items = value if isinstance(value, list) else [value]
            return [*(("item", values.dump(item)) for item in items), ("result", None)]
        sample = next((result for op, result in recorded if op == "result"), None)
        return [("result", values.dump(_shaped_like(value, sample)))]

    def what(self, call: Call) -> str:
        return f"tool:{call.request['name']}"


def _shaped_like(value: Any, sample: Data) -> Any:
    """Turn JSON from a command line into the model or dataclass that the code expects, going by a recorded result."""
    import dataclasses

    like: Any = None
    with suppress(values.Unloadable):
        like = values.load(sample)
    if type(value) not in (dict, list, str, int, float, bool):
        return value
    if type(like).__name__ == "CallToolResult" and not (isinstance(value, dict) and "content" in value):  # of MCP
        structured = value if isinstance(value, dict) else {"result": value}
        value = {"content": [{"type": "text", "text": as_bytes(value).decode()}], "structuredContent": structured}
        return like.model_validate(value)
    if isinstance(value, dict):
        if hasattr(like, "model_validate"):
            return like.model_validate(dict(like) | value)
        if dataclasses.is_dataclass(like) and not isinstance(like, type):
            return dataclasses.replace(like, **value)
    return value
