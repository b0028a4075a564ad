"""Turns the messages of a transcript, given one by one, into model and tool steps."""

from dejarun._formats.read import messages
from dejarun._formats.read.messages import Message
from dejarun._formats.read.runs import ONLY_READABLE, Crossing, Run, model_step, tool_step
from dejarun._tape.records import Fact
from dejarun._values import Data


class Transcript:
    """One run, which may hold several conversations, as an agent's with its subagents' does."""

    def __init__(self, format: str) -> None:
        lacks = [ONLY_READABLE, "Each prompt is taken to be all the messages before its reply."]
        self.run = Run(format, [], lacks, overlapping=True)
        self.waiting: list[Crossing] = []  # the tool calls that have no result yet
        self._conversations: list[Conversation] = []
        self._unsent: list[Message] = []

    def begin(self, inside: Crossing | None = None) -> "Conversation":
        self._conversations.append(Conversation(self, inside))
        return self._conversations[-1]

    def keep(self, unsent: list[Message]) -> None:
        """Keep messages that no prompt holds."""
        self._unsent += unsent

    def finish(self) -> Run | None:
        """The run, or None if it has no step."""
        for conversation in self._conversations:
            conversation.restart([])
        # A call with no result is derived from its reply when the tape is read.
        unanswered = set(self.waiting) - {step.inside for step in self.run.crossings}
        self.run.crossings = [step for step in self.run.crossings if step not in unanswered]
        if self._unsent:
            self.run.facts.append(Fact("conversation", "after the last reply", self._unsent))
        return self.run if self.run.crossings else None


class Conversation:
    """A history that grows.

    Attributes:
        latest: The time of its latest message, which is when the next call is taken to begin.
        all_asked: The step of each tool call that was asked for in it.
    """

    def __init__(self, transcript: Transcript, inside: Crossing | None) -> None:
        self._transcript, self._inside = transcript, inside
        self.history: list[Message] = []
        self.latest: int | None = None
        self.all_asked: set[Crossing] = set()
        self._sent = 0  # how much of the history is in a step
        self._asked: list[Crossing] = []

    def restart(self, history: list[Message]) -> None:
        """Go on from another history, as after a compaction or a rewind."""
        self._transcript.keep(self.history[self._sent :])
        self.history, self._sent = history, len(history)

    def tell(self, told: list[Message], time: int | None = None) -> None:
        """Add messages that no model call made. A tool's result ends the step of its call."""
        self.history += told
        self.latest = time or self.latest
        for message in told:
            if message["role"] == "tool":
                self._answer(message, time)

    def reply(self, items: list[Data], fields: dict[str, Data], time: int | None = None) -> Crossing:
        """Add a model call, whose reply is these messages or pieces of one, with more of its step's `fields`."""
        found = messages.read(items, "assistant")
        said = found[0] if [each["role"] for each in found] == ["assistant"] else messages.merged(found)
        fields = fields | {"other_blocks": messages.hosted(items)}
        step = model_step(fields | said | {"messages": list(self.history), "text": said["content"]})
        self.add(step, (self.latest or time) if time else None, time)
        self.ask(said, time)
        self._sent = len(self.history)
        self.tell([each for each in found if each["role"] != "assistant"], time)
        return step

    def ask(self, said: Message, time: int | None) -> None:
        """Add the assistant's message, and begin a step for each tool that it calls."""
        self.history.append(said)
        calls = said.get("tool_calls", ())
        asked = [tool_step(call["name"], call["arguments"], None, call["id"]) for call in calls]
        for step in asked:
            self.add(step, time, None)
        self._asked = asked
        self.all_asked.update(asked)
        self._transcript.waiting += asked

    def add(self, step: Crossing, started: int | None, ended: int | None) -> None:
        step.started, step.ended, step.inside = started, ended, self._inside
        self._transcript.run.crossings.append(step)

    def _answer(self, result: Message, time: int | None) -> None:
        waiting, call_id = self._transcript.waiting, result.get("tool_call_id")
        latest = [step for step in self._asked if step in waiting]
        found = [step for step in (*latest, *waiting) if call_id and step.request["extra"].get("call_id") == call_id]
        if not found:
            latest = [step for step in latest if not (call_id and step.request["extra"])]
            found = [step for step in latest if step.name == result.get("name")] or latest
        if found:
            waiting.remove(step := found[0])
            step.ended, step.answers = time, [("result", result["content"])]
            if result.get("is_error"):
                step.answers, step.error = [], {"type": "ToolError", "message": result["content"]}
