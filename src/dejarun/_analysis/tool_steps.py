"""Calls of tools: those that were recorded, and those that only the conversation tells of."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from dejarun._analysis.jsonable import readable
from dejarun._analysis.model_steps import ModelStep
from dejarun._analysis.steps import Step
from dejarun._providers import hosted_tools
from dejarun._providers.hosted_calls import HostedCall
from dejarun._providers.parts import Json, mapping, objects, string
from dejarun._tape.records import Begin
from dejarun._values import Data

# How many later prompts are searched for a result, in the call's lane and again in the others.
_BY_ID, _BY_CONTENT = 512, 64


class ToolStep(Step):
    """A call of a tool.

    Attributes:
        call_id: The id that the model gave the call, if it has one.
        asked_by: The number of the model step that asked for it.
        ran: True if the tape shows that it was made. None if it was only asked for: the code may have declined it.
        hosted: The provider ran it, during the model step that asked for it.
    """

    ran: bool | None = True
    hosted = False
    _fields = (*Step._fields, "arguments", "result", "call_id", "asked_by", "derived", "ran", "hosted")

    def __init__(self, step: Step) -> None:
        vars(self).update(vars(step))
        request = step._begin.request
        self.call_id: str | None = (
            string(request.get("call_id") or mapping(request.get("extra")).get("call_id")) or None
        )
        self._asker: ModelStep | None = None
        self._renamed: Json | None = None

    @property
    def asked_by(self) -> int | None:
        return None if self._asker is None else self._asker.n

    @property
    def arguments(self) -> Data:
        """By the names that the model used. `request` has them by the function's."""
        return self._renamed or self.request.get("arguments", {})

    @property
    def result(self) -> Data:
        """What it returned, or for a generator the list of what it yielded."""
        answers = [answer for answer in self._answers if answer.error is None]
        items = [answer.value for answer in answers if answer.op == "item"]
        returned = next((answer.value for answer in answers if answer.op == "result"), None)
        return readable(items or returned)


class HostedToolStep(ToolStep):
    """A call of a tool that the provider ran, as the model's reply tells of it."""

    derived = hosted = True

    def __init__(self, asker: ModelStep, call: HostedCall) -> None:
        time = (asker._last or asker._begin).time
        begin = Begin(-1, asker.lane, "tool", call.name, {}, None, time, True, asker._begin.inside)
        super().__init__(Step(asker._recording, begin))
        self.id, self.call_id, self._asker, self.ended = None, call.id, asker, self.started
        self._call, self.in_child = call, asker.in_child
        self._error = None if call.error is None else {"type": "ToolError", "message": call.error}
        self.only_reads = not hosted_tools.acts(call.kind) and not call.kind.endswith("code_execution")

    @property
    def request(self) -> Json:
        return {"name": self.name, "arguments": self._call.arguments}

    @property
    def result(self) -> Data:
        return self._call.result

    @property
    def response(self) -> Data:
        return self.result

    @property
    def answered(self) -> bool:
        return self._call.ended

    @property
    def partial(self) -> bool:
        return False


class DerivedToolStep(ToolStep):
    """A call that a model asked for and no recorded step answers. Its result is the text that a later prompt holds."""

    derived, ran = True, None

    def __init__(self, asker: ModelStep, index: int) -> None:
        self._call, self._index = asker.tool_calls[index], index
        time = (asker._last or asker._begin).time
        begin = Begin(-1, asker.lane, "tool", self._call["name"], {}, None, time, True, asker._begin.inside)
        super().__init__(Step(asker._recording, begin))
        self.id, self.call_id, self._asker, self.ended = None, self._call["id"], asker, self.started
        self.in_child = asker.in_child

    @property
    def request(self) -> Json:
        return {"name": self.name, "arguments": self._call["arguments"]}

    @property
    def result(self) -> Data:
        return self._message.get("content")

    @property
    def response(self) -> Data:
        return self.result

    @property
    def error(self) -> Json | None:
        return {"type": "ToolError", "message": self.result} if self._message.get("is_error") else None

    @property
    def answered(self) -> bool:
        return bool(self._message)

    @property
    def partial(self) -> bool:
        return False

    @cached_property
    def _message(self) -> Json:
        assert self._asker is not None
        call_id = self.call_id or ""
        # Short ids, such as "call_0", come again in other turns and other conversations.
        unique = len(call_id) >= 12 and call_id.isascii()
        for step in _later(self._asker, _BY_ID if unique else 0):
            if step._begin.kind != "http" or call_id.encode() in step._posted():
                _, message = self._find(step.messages)
                if message.get("tool_call_id") == call_id or (message := _named(step.messages, call_id)):
                    return message
        before = self._asker.messages
        fallback: Json = {}
        for rank, step in enumerate(_later(self._asker, _BY_CONTENT)):
            messages = step.messages
            if messages[: len(before)] == before:
                rest = messages[len(before) :]
                if message := self._find(rest)[1] or _named(rest, call_id):
                    return message
                continue
            # The history was trimmed or summarised, or the system prompt changed.
            at, message = self._find(messages)
            if message and messages[:at][-1:] == before[-1:]:
                return message
            if rank == 0 and step.lane == self.lane:
                fallback = message or _named(messages[-len(self._asker.tool_calls) :], call_id)
        return fallback

    def _find(self, messages: list[Json]) -> tuple[int, Json]:
        """Where this call was last made among the messages, and its result."""
        assert self._asker is not None
        twins = sum(_same(call, self._call) for call in self._asker.tool_calls[: self._index])
        for at in reversed(range(len(messages))):
            calls = objects(messages[at].get("tool_calls"))
            places = [place for place, call in enumerate(calls) if _same(call, self._call)]
            if places:
                place = next((p for p in places if self.call_id and calls[p].get("id") == self.call_id), None)
                place = places[min(twins, len(places) - 1)] if place is None else place
                return at, _result(calls, place, messages[at + 1 :])
        return 0, {}


def _named(messages: list[Json], call_id: str) -> Json:
    return next((message for message in reversed(messages) if message.get("tool_call_id") == call_id), {})


def _same(a: Json, b: Json) -> bool:
    """Ids are not compared, as frameworks make up their own."""
    return a.get("name") == b.get("name") and a.get("arguments") == b.get("arguments")


def _result(calls: list[Json], place: int, after: list[Json]) -> Json:
    results = [message for message in after if message.get("role") == "tool"]
    for key, field in (("id", "tool_call_id"), ("name", "name")):
        if wanted := calls[place].get(key):
            found = [message for message in results if message.get(field) == wanted]
            rank = sum(call.get(key) == wanted for call in calls[:place])
            if rank < len(found):
                return found[rank]
            if any(message.get(field) for message in results):
                return {}
    return results[place] if place < len(results) else {}


def _later(asker: ModelStep, limit: int) -> Iterator[ModelStep]:
    steps = asker._conversations.steps
    for same in (True, False):
        following = (steps[at] for at in range(asker._place + 1, len(steps)))
        yield from islice((s for s in following if (s.lane == asker.lane) == same and s.name != "embeddings"), limit)
