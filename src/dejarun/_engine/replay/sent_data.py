"""Compares what a replay sends into a crossing with what the recording sent."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

from dejarun._engine import context
from dejarun._engine.replay import redacted_edits
from dejarun._kinds import KINDS
from dejarun._kinds.comparing import differences
from dejarun._tape.records import OWN_SECRETS
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._engine.replay.matching import Entry
    from dejarun._engine.replay.player import Player

_LONGEST_DOUBT = 4096  # bytes that may be the start of a secret or of a moved path, and so are not judged yet


class _Stream:
    def __init__(self, recorded: str) -> None:
        self.recorded = recorded
        self.matched = 0
        self.doubtful = b""


class SentCheck:
    def __init__(self, run: Player, entry: Entry) -> None:
        self._run, self._entry = run, entry
        self._is_settled = False  # it has differed, and that was tolerated
        self._streams: dict[str, _Stream] = {}
        self._recorded = iter(entry.sent)
        self._values: dict[str, deque[Data]] = {}
        for sent in entry.sent:
            if type(sent.value) is not bytes:
                self._values.setdefault(sent.op, deque()).append(sent.value)
        if run.is_request and entry in run.index.steps[:1]:
            self._is_settled = True  # a service's response is compared at the end, as output is
        elif entry.is_required or entry.log:
            run.sending.append(self)

    def _comparable(self, value: Data) -> Any:
        with context.passthrough():
            return self._run.comparer.redacted(value)

    def _stream(self, op: str) -> _Stream:
        if op not in self._streams:
            pieces = (sent.value for sent in self._entry.sent if sent.op == op and type(sent.value) is bytes)
            self._streams[op] = _Stream(self._run.comparer.comparable(b"".join(pieces)))
        return self._streams[op]

    def add(self, op: str, value: Data) -> None:
        if self._is_settled:
            return
        if self._run.facts(OWN_SECRETS) and (sent := next(self._recorded, None)) and sent.value != value:
            with context.passthrough():
                from dejarun._engine import own_secrets

                own_secrets.learn_by_place(self._run, value, sent.value)
        with context.passthrough():
            value = KINDS[self._entry.begin.kind].hidden_input(self._run.redactor, self._entry.begin.request, value)
        if type(value) is not bytes:
            queue = self._values.get(op)
            recorded = {op: self._comparable(queue.popleft())} if queue else {}
            if recorded != (now := {op: self._comparable(value)}):
                self._differs(recorded, now)
            return
        stream = self._stream(op)
        stream.doubtful += value
        if not self._accept(stream) and (len(stream.doubtful) > _LONGEST_DOUBT or value.endswith(b"\n")):
            self.settle()

    def _accept(self, stream: _Stream) -> bool:
        text = self._run.comparer.comparable(stream.doubtful)
        if not stream.recorded.startswith(text, stream.matched):
            text = self._comparable(stream.doubtful)
            if not stream.recorded.startswith(text, stream.matched):
                return False
            if self._run.is_edited() and not self._entry.log:
                with context.passthrough():
                    now, recorded = stream.doubtful, [sent.value for sent in self._entry.sent]
                    redacted_edits.check(self._run, self._entry, now, self._run.redactor.data(now), recorded)
        stream.matched += len(text)
        stream.doubtful = b""
        return True

    def settle(self) -> None:
        """Diverge if anything sent so far is not on the tape."""
        for op, stream in self._streams.items():
            if stream.doubtful:
                now, stream.doubtful = self._comparable(stream.doubtful), b""
                end = stream.recorded.find("\n", stream.matched + len(now) - 1) + 1 or None
                self._differs({op: stream.recorded[stream.matched : end]}, {op: now})

    def waive(self) -> None:
        """Compare no more."""
        self.settle()
        self._is_settled = True

    def finish(self) -> None:
        """Diverge, too, if anything on the tape was not sent."""
        self.settle()
        for op in () if self._is_settled else dict.fromkeys(sent.op for sent in self._entry.sent):
            stream = self._stream(op)
            if rest := stream.recorded[stream.matched :] or self._comparable(list(self._values.get(op, ()))):
                self._differs({op: rest}, {})

    def _differs(self, recorded: Any, now: Any) -> None:
        if (log := self._entry.log) and self._run.is_edited():
            return self._run.drift("miss", log, f"other lines were logged to {log}")
        self._run.findings.differs("sent", self._entry, "It is given other data.", [*differences(recorded, now)])
        self._is_settled = True
