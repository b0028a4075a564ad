"""An MCP server on stdio, in a fork. Once the run has left the recording, its requests are answered by content."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from dejarun._engine import context
from dejarun._engine.replay.crossing import TapedCrossing
from dejarun._engine.seam import PLAIN, Codec, Lane
from dejarun._fork.mcp_messages import parsed, with_id
from dejarun._tape.records import Answer
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._engine.record.crossing import LiveCrossing
    from dejarun._engine.replay.matching import Entry
    from dejarun._engine.replay.player import Player

T = TypeVar("T")
_STDOUT = "child.stdout"


def _written(entry: Entry) -> list[bytes]:
    return b"".join(sent.value for sent in entry.sent if sent.op == "stdin").splitlines()


def is_server(entry: Entry) -> bool:
    if entry.begin.kind != "process" or not any(answer.op == _STDOUT for answer, _ in entry.answers):
        return False
    return any(parsed(line).get("method") in ("initialize", "server/discover") for line in _written(entry)[:1])


class ChildCrossing(TapedCrossing):
    def __init__(self, run: Player, lane: Lane, entry: Entry, copy: LiveCrossing | None) -> None:
        super().__init__(run, lane, entry, copy)
        self._is_free = self._input_has_ended = False
        self._unused = _written(entry)
        self._used: list[bytes] = []
        self._unsent = b""
        self._to_come = [answer for answer, _ in entry.answers if answer.op.startswith("child.")]
        self._said = b"".join(answer.value for answer in self._to_come if answer.op == _STDOUT)
        self._heard = 0

    def _replies(self, request: bytes, start: int = 0) -> bytes:
        asked = parsed(request)
        lines = ((line, parsed(line)) for line in self._said[start:].splitlines(True)) if "method" in asked else ()
        return b"".join(line for line, said in lines if said and said["id"] == asked["id"] and "method" not in said)

    def _say(self, data: bytes) -> None:
        if data:
            self._push(Answer(0, _STDOUT, data, None, 0, None, False), None)

    def _is_delivered(self, answer: Answer, event: int | None) -> bool:
        if self._is_free:
            return event is None  # what has a place in the recorded order no longer fits
        self._to_come.remove(answer)
        self._heard += len(answer.value) if answer.op == _STDOUT else 0
        return True

    def leave_the_recording(self) -> None:
        """Stop following the recorded conversation, and finish the answers that are owed."""
        if self._is_free:
            return
        self._is_free = True
        self._sent.waive()
        self._run.matcher.skip(self.entry)
        line_end = self._said.find(b"\n", self._heard - 1) + 1 if self._heard else 0
        self._say(self._said[self._heard : line_end])
        self._say(b"".join(self._replies(request, line_end) for request in self._used))
        if self._input_has_ended:
            self.end_input()

    def send(self, op: str, value: Data, live: Callable[[], object] | None = None) -> None:
        super().send(op, value, live)
        if op != "stdin":
            return
        *lines, self._unsent = (self._unsent + value).split(b"\n")
        for line in lines:
            if self._is_free:
                with context.passthrough():
                    self._answer_by_content(line)
            elif self._unused:
                self._used.append(self._unused.pop(0))

    def _essence(self, line: bytes) -> Any:
        message = parsed(line)
        data = json.dumps(message | {"id": None}, sort_keys=True).encode() if message else line
        return self._run.comparer.redacted(data)

    def _answer_by_content(self, line: bytes) -> None:
        now, message = self._essence(line), parsed(line)
        if found := next((each for each in self._unused if self._essence(each) == now), None):
            self._unused.remove(found)
            self._used.append(found)
        elif str(message.get("method")).endswith(("/list", "ping")):
            found = next((each for each in reversed(self._used) if self._essence(each) == now), None)
        if found is None:
            what = message.get("method", "message")
            self._run.findings.differs("sent", self.entry, f"The tape has no answer of this MCP server to that {what}.")
        elif message:
            self._say(with_id(self._replies(found), parsed(found)["id"], message["id"]))

    def answer(self, op: str, live: Callable[[], T], codec: Codec[T] = PLAIN, **options: Any) -> T:
        if self._is_free and op == "written":
            return self._result(Answer(0, op, None, None, 0, None, False), None, codec)
        return super().answer(op, live, codec, **options)

    def end_input(self) -> None:
        self._input_has_ended = True
        while self._is_free and self._to_come:
            if (answer := self._to_come.pop(0)).op != _STDOUT:
                self._push(answer, None)
