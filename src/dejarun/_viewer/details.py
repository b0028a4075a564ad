"""One step in full."""

from itertools import accumulate

from dejarun._analysis import ModelStep, Step, Tape, ToolStep, labels
from dejarun._analysis.jsonable import jsonable
from dejarun._analysis.prompts import PromptChange, Prompts
from dejarun._analysis.timeline.failures import fatal_step
from dejarun._providers.parts import Json
from dejarun._viewer.outline import problem_of, start_of
from dejarun._viewer.source import Source

_NEARBY, _IN_LANE = 24, 3  # the earlier prompts among which one that is opened out of turn finds its conversation
_MOST_CHUNKS = 200


class Details:
    def __init__(self, tape: Tape, source: Source) -> None:
        self._tape, self._source, self._start = tape, source, start_of(tape)
        self._models = [step for step in tape.steps if isinstance(step, ModelStep)]
        self._prompts, self._next = Prompts(), 0
        self._fatal = fatal_step(tape)

    def of(self, step: Step) -> Json:
        detail: Json = {
            "n": step.n,
            "problem": problem_of(step),
            "scrubbed": step.scrubbed,
            "partial": step.partial,
            "site": step.site,
            "source": self._source.around(step.site),
            "traceback": self._traceback() if step is self._fatal else [],
        }
        if isinstance(step, ModelStep):
            detail["model"] = self._model(step)
        elif isinstance(step, ToolStep):
            detail["tool"] = {"arguments": step.arguments, "result": step.result, "asked_by": step.asked_by}
        else:
            detail["other"] = {"request": step.request, "sent": step.sent or None, "response": step.response}
        return detail | {"warning": step.warning or labels.other_prompt(step)}

    def raw(self, step: Step) -> Json:
        """HTTP as it crossed, but for its content encoding. Any other step as the tape stores it."""
        request = self._tape._recording.request(step._begin)
        if step._begin.kind != "http":
            answers = [{"op": each.op, "value": each.value, "error": each.error} for each in step._answers]
            sent = [{"op": each.op, "value": each.value} for each in step._sent]
            return {"stored": None if step.derived else jsonable({"request": request, "sent": sent, "got": answers})}
        head = step._head()
        status = f"{head.get('status')} {head.get('reason') or ''}"
        return {
            "request_head": _head(f"{request.get('method')} {request.get('url')}", request.get("headers")),
            "request_body": jsonable(step._posted()),
            "response_head": _head(status, head.get("headers")) if head else "",
            "response_body": jsonable(step._received()),
        }

    def _traceback(self) -> list[Json]:
        """The frames that `show` prints. The innermost of the program's own comes with its lines."""
        frames = labels.frames(self._tape)
        own = next((frame for frame in reversed(frames) if frame.own), None)
        return [
            frame._asdict() | {"source": self._source.around(frame.site) if frame is own else None} for frame in frames
        ]

    def _model(self, step: ModelStep) -> Json:
        change = self._change(step)
        return {
            "provider": step.provider,
            "requested": step.requested_model,
            "snapshot": step.model,
            "params": step.params,
            "messages": step.messages,
            "tools": step.tools,
            "reply": step.reply_message,
            "usage": step.usage,
            "finish_reason": step.finish_reason,
            "chunks": self._chunks(step),
            "base": change.base and change.base.n,
            "added": change.added,
            "dropped": change.dropped,
            "tools_added": change.tools[0] if change.base else [],
            "tools_removed": change.tools[1],
            "params_changed": {name: list(pair) for name, pair in change.params.items()},
        }

    def _change(self, step: ModelStep) -> PromptChange:
        place = step._place
        if place != self._next:
            self._prompts, earlier = Prompts(), self._models[:place]
            own = [other for other in earlier if other.lane == step.lane][-_IN_LANE:]
            for other in sorted({*own, *earlier[-_NEARBY:]}, key=lambda other: other._place):
                self._prompts.change(other)
        self._next = place + 1
        return self._prompts.change(step)

    def _chunks(self, step: Step) -> list[list[float]]:
        """When the reply's pieces came, each with the share of its bytes that had come by then."""
        pieces = [piece for piece in step._pieces() if piece.value]
        sizes = list(accumulate(len(piece.value) for piece in pieces))
        stride = len(pieces) // _MOST_CHUNKS + 1
        places = reversed(range(len(pieces) - 1, -1, -stride))
        return [[(pieces[at].time - self._start) / 1e6, round(sizes[at] / sizes[-1], 3)] for at in places]


def _head(first: str, headers: object) -> str:
    pairs = jsonable(headers) if isinstance(headers, list) else []
    return "\n".join([first.rstrip(), *(": ".join(map(str, pair)) for pair in pairs if isinstance(pair, list))])
