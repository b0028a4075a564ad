"""A crossing's records, gathered into one step."""

from collections.abc import Iterable

from dejarun._analysis.jsonable import body, jsonable, moment, readable
from dejarun._providers.parts import count
from dejarun._redaction import http
from dejarun._tape.reader import Recording
from dejarun._tape.records import OTHER_PROMPT, SCRUBBED, Answer, Begin, Sent
from dejarun._values import Data


class Step:
    """One crossing of a boundary. Every attribute is a JSON value.

    Attributes:
        n: Its number, or None for housekeeping.
        id: The id of its `Begin` on the tape, or None if it is derived.
        inside: The number of the step that it ran in.
        ended: When it ended, or None if it never did.
        finish_order: Its place among the numbered steps that ended, from 1.
        error: `{type, message}`, if an exception ended it.
        retry_of: The number of the first attempt, if this repeats a request that had just failed.
        warning: Why a call to a model could not be read.
        derived: Nothing on the tape stands for it: it is known from the conversation alone.
        in_child: A child process made it, so a replay does not.

    The attributes that `ModelStep` and `ToolStep` add are absent from other steps.
    """

    derived = in_child = False
    _fields: tuple[str, ...] = (
        "n", "kind", "name", "origin", "inside", "lane", "site", "started", "ended", "finish_order",
        "request", "sent", "response", "error", "answered", "partial", "retry_of", "warning",
    )  # fmt: skip

    def __init__(self, recording: Recording, begin: Begin) -> None:
        self.n: int | None = None
        self.id: int | None = begin.id
        self.kind = begin.kind
        self.name = begin.name
        self.origin = "live"
        self.inside: int | None = None
        self.lane = begin.lane
        self.site = begin.site
        self.started = moment(begin.time)
        self.ended: str | None = None
        self.finish_order: int | None = None
        self.retry_of: int | None = None
        self.warning: str | None = None
        self._error: dict[str, Data] | None = None
        self._recording = recording
        self._begin = begin
        self._answers: list[Answer] = []
        self._sent: list[Sent] = []
        self._last: Answer | None = None

    def __repr__(self) -> str:
        return f"<Step {self.n} {self.kind} {self.name!r}>"

    @property
    def error(self) -> dict[str, Data] | None:
        return self._error

    @property
    def scrubbed(self) -> bool:
        """`dejarun scrub` has replaced something in it."""
        return str(self.id) in self._recording.facts.get(SCRUBBED, ())

    @property
    def other_prompt(self) -> str | None:
        """If `--loose` kept its reply for a changed prompt, the id of the run that holds the one it really answered."""
        asked_in = self._recording.facts.get(OTHER_PROMPT, {}).get(str(self.id))
        return None if asked_in is None else str(asked_in)

    @property
    def answered(self) -> bool:
        """False if it was sent and no answer was seen. Its effect may still have happened."""
        return bool(self._answers)

    @property
    def partial(self) -> bool:
        """The program let go of it early, or the tape ends amid its answers."""
        return self.answered if self._last is None else self._last.op == "closed"

    @property
    def seconds(self) -> float | None:
        return None if self._last is None else (self._last.time - self._begin.time) / 1e6

    @property
    def request(self) -> dict[str, Data]:
        """Built on each use, as the requests of a long conversation may not fit in memory together."""
        request = self._recording.request(self._begin)
        if self._begin.kind != "http":
            return {key: readable(value) for key, value in request.items()}
        content = request.get("body")
        if isinstance(content, bytes):
            content = http.decode_body(request.get("headers"), content)
        return {key: body(content) if key == "body" else jsonable(value) for key, value in request.items()}

    @property
    def sent(self) -> dict[str, Data]:
        """What the program sent after the request, by op."""
        return _by_op(self._sent)

    @property
    def response(self) -> Data:
        """For HTTP `{status, headers, body}`; else the one result, or the answers by op; None if there are none."""
        answers = [answer for answer in self._answers if answer.error is None]
        if head := self._head():
            return {"status": self.status, "headers": jsonable(head.get("headers")), "body": body(self._received())}
        by_op = _by_op(answers)
        return by_op["result"] if list(by_op) == ["result"] else by_op or None

    @property
    def status(self) -> Data:
        """The HTTP status, if it has one."""
        return jsonable(self._head().get("status"))

    @property
    def _refused(self) -> bool:
        return (count(self.status) or 0) >= 400

    def to_json(self) -> dict[str, Data]:
        return {field: getattr(self, field) for field in self._fields}

    def _take(self, answer: Answer) -> None:
        only_sent = self.kind == "http" and answer.op == "sent" and answer.error is None
        if not (only_sent or (answer.op == "closed" and answer.last)):
            self._answers.append(answer)
        if self._last is None:
            # An error that the program got past, such as one read's timeout, is not the step's.
            if answer.op != "closed":
                self._error = answer.error and {key: jsonable(answer.error.get(key)) for key in ("type", "message")}
            if answer.last:
                self._last, self.ended = answer, moment(answer.time)

    def _pieces(self) -> list[Answer]:
        return [a for a in self._answers if http.is_op(a.op, "body") and isinstance(a.value, bytes)]

    def _received(self) -> bytes:
        return http.decode_body(self._head().get("headers"), b"".join(piece.value for piece in self._pieces()))

    def _posted(self) -> bytes:
        request = self._recording.request(self._begin)
        content = request.get("body")
        return http.decode_body(request.get("headers"), content) if isinstance(content, bytes) else b""

    def _head(self) -> dict[str, Data]:
        heads = [a.value for a in self._answers if http.is_op(a.op, "head") and isinstance(a.value, dict)]
        return heads[-1] if heads and self._begin.kind == "http" else {}


def _by_op(records: Iterable[Answer | Sent]) -> dict[str, Data]:
    queues: dict[str, list[Data]] = {}
    for record in records:
        queues.setdefault(record.op, []).append(record.value)
    joined = {}
    for op, queue in queues.items():
        if pieces := [value for value in queue if value is not None]:
            if all(isinstance(piece, bytes) for piece in pieces):
                queue = [b"".join(pieces)]
            elif op != "result" and all(isinstance(piece, str) for piece in pieces):
                queue = ["".join(pieces)]
        joined[op] = readable(queue[0] if len(queue) == 1 else queue)
    return joined
