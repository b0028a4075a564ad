"""The first step of a service's tape: the request, and what it was answered with."""

from dejarun._analysis.jsonable import body, jsonable, readable
from dejarun._analysis.steps import Step
from dejarun._tape.records import RESPONSE, RESPONSE_HEAD
from dejarun._values import Data


class RequestStep(Step):
    """For an app, its `request` has the body, and its `response` is `{status, headers, body}`."""

    def __init__(self, step: Step) -> None:
        vars(self).update(vars(step))

    @property
    def request(self) -> dict[str, Data]:
        request = super().request
        given = [each.value.get("body") if isinstance(each.value, dict) else each.value for each in self._answers]
        return request | ({"body": body(_joined(given))} if "path" in request else {})

    @property
    def sent(self) -> dict[str, Data]:
        return {}

    @property
    def response(self) -> Data:
        """For a function, what it returned, or the list of what it yielded."""
        pieces = [each.value for each in self._sent if each.op == RESPONSE]
        if head := self._head():
            return {"status": self.status, "headers": jsonable(head.get("headers")), "body": body(_joined(pieces))}
        return readable(pieces[0]) if len(pieces) == 1 else list(map(readable, pieces)) or None

    def _head(self) -> dict[str, Data]:
        heads = [each.value for each in self._sent if each.op == RESPONSE_HEAD and isinstance(each.value, dict)]
        return heads[-1] if heads else {}


def _joined(pieces: list[Data]) -> bytes:
    return b"".join(piece for piece in pieces if isinstance(piece, bytes))
