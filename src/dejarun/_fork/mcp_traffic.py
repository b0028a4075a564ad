"""The messages under an MCP tool call. Another task sends them, so only their content says whose they are."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from dejarun._engine.replay.tape_index import Entry
from dejarun._tape.records import Answer
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._engine.replay.matching import Matcher
    from dejarun._engine.replay.tape_index import TapeIndex
    from dejarun._engine.seam import Call
    from dejarun._tape.reader import Recording


def is_mcp_tool(kind: str, request: dict[str, Data]) -> bool:
    return kind == "tool" and "extra" in request


def parsed(data: bytes) -> dict[str, Any]:
    try:
        message = json.loads(data) if b'"jsonrpc"' in data else None
    except ValueError:
        return {}
    return message if isinstance(message, dict) and "jsonrpc" in message and "id" in message else {}


def message_of(kind: str, request: dict[str, Data]) -> dict[str, Any]:
    """The numbered JSON-RPC request in an HTTP call, or nothing."""
    message = parsed(request["body"]) if kind == "http" and isinstance(request["body"], bytes) else {}
    return message if isinstance(message.get("method"), str) else {}


def tool_called(message: dict[str, Any]) -> str | None:
    params = message.get("params")
    return params.get("name") if message.get("method") == "tools/call" and isinstance(params, dict) else None


def has_session(request: dict[str, Data]) -> bool:
    return any(name.lower() == "mcp-session-id" for name, _ in request["headers"])


def with_id(body: bytes, old: Data, new: Data) -> bytes:
    """A reply, plain or of server-sent events, that answers request `new` in place of `old`."""

    def changed(data: bytes) -> bytes:
        message = parsed(data)
        is_reply = message and message["id"] == old and "method" not in message
        return json.dumps(message | {"id": new}).encode() + data[len(data.rstrip()) :] if is_reply else data

    if parsed(body):
        return changed(body)
    return b"".join(b"data:" + changed(line[5:]) if line[:5] == b"data:" else line for line in body.splitlines(True))


class Traffic:
    def __init__(self, recording: Recording, script: TapeIndex, matcher: Matcher) -> None:
        self._recording, self._index, self._matcher = recording, script, matcher

    def _requests(self, method: str) -> list[tuple[Entry, dict[str, Data], dict[str, Any]]]:
        requests = ((e, self._recording.request(e.begin)) for e in self._index.steps if e.begin.kind == "http")
        return [(e, sent, said) for e, sent in requests if (said := message_of("http", sent)).get("method") == method]

    def posts(self, tool: str) -> list[dict[str, Data]]:
        """The recorded HTTP requests that called a tool."""
        return [sent for _, sent, message in self._requests("tools/call") if tool_called(message) == tool]

    def is_in_a_child(self, tool: str) -> bool:
        """Whether a child process was asked for this tool, or offered it."""
        for entry in self._index.steps if not self.posts(tool) else ():
            if entry.begin.kind == "process":
                said = repr([[sent.value for sent in entry.sent], [answer.value for answer, _ in entry.answers]])
                if "jsonrpc" in said and f'"{tool}"' in said:
                    return True
        return False

    def take(self, call: Call, message: dict[str, Any]) -> Entry | None:
        """Use up the entry that differs from a call only in its number, which shifts when a call is added or left out.

        The entry then answers under the new number. A list of what the server offers may be asked for again.
        """

        def essence(request: dict[str, Data]) -> Any:
            whole = self._matcher.essence("http", request)
            return whole | {"body": whole["body"] | {"id": None}}

        now = essence(call.request)
        alike = [(e, said["id"]) for e, sent, said in self._requests(message["method"]) if essence(sent) == now]
        if unused := [each for each in alike if not each[0].used]:
            entry, number = unused[0]
        elif alike and message["method"].endswith("/list"):
            original, number = alike[-1]
            entry = Entry(original.begin, False)
            entry.over = original.over
            recorded = (each for each in self._recording.records if getattr(each, "id", None) == entry.begin.id)
            entry.answers = [(each, None) for each in recorded if isinstance(each, Answer) and each.op != "closed"]
        else:
            return None
        entry.used = True
        pieces = [index for index, (answer, _) in enumerate(entry.answers) if isinstance(answer.value, bytes)]
        rest = with_id(b"".join(entry.answers[index][0].value for index in pieces), number, message["id"])
        for index in pieces:
            answer, event = entry.answers[index]
            piece = answer.value if index != pieces[-1] and rest.startswith(answer.value) else rest
            rest = rest[len(piece) :]
            entry.answers[index] = (answer._replace(value=piece), event)
        return entry
