"""One request on a taped socket, with its replies read by their protocol."""

from dejarun._analysis.jsonable import jsonable, moment
from dejarun._analysis.steps import Step
from dejarun._providers import protocols
from dejarun._providers.protocols.base import END
from dejarun._redaction import http
from dejarun._tape.records import Answer
from dejarun._values import Data


class SocketStep(Step):
    """A socket does not say when a reply is whole, so the step ends with the last that came."""

    @property
    def answered(self) -> bool:
        return self._last is not None

    @property
    def partial(self) -> bool:
        return False

    @property
    def response(self) -> Data:
        replies = [a.value for a in self._answers if http.is_op(a.op, "body") and a.error is None and a.value != END]
        return jsonable(protocols.describe(self._begin.request["protocol"], replies)) if replies else None

    def _only_found_nothing(self, error: str) -> bool:
        """Whether a read that failed so was only a look for more."""
        if error.endswith("TimeoutError"):
            return any(http.is_op(answer.op, "body") and answer.error is None for answer in self._answers)
        return error.rpartition(".")[2].startswith(("BlockingIO", "SSLWant"))

    def _take(self, answer: Answer) -> None:
        if answer.op == "closed" and self._last is not None:
            return
        # The request was the last thing to happen if nothing answers it.
        self._last = answer._replace(time=self._begin.time) if answer.op == "closed" else answer
        self.ended = moment(self._last.time)
        self._answers.append(answer)
        error = answer.value if http.is_op(answer.op, "lost") else answer.error
        if not isinstance(error, dict):
            self._error = None
        elif not self._only_found_nothing(str(error.get("type"))):
            self._error = {key: jsonable(error.get(key)) for key in ("type", "message")}
