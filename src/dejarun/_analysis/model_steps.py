"""Calls to a model. Replies are read on load, and prompts on use, as each repeats all that came before it."""

from bisect import bisect_left
from dataclasses import replace
from datetime import datetime
from urllib.parse import urlsplit

from dejarun._analysis.steps import Step
from dejarun._providers import endpoints, hosted_calls, parts, reading, rewrite
from dejarun._providers.history import Histories
from dejarun._providers.parts import Json, Prompt, Reply, Unreadable, mapping, objects, string

_KEPT_PROMPTS = 8


class Conversations:
    """What the model steps of one tape share."""

    def __init__(self) -> None:
        self.steps: list[ModelStep] = []
        self.by_reply: dict[str, list[ModelStep]] = {}
        self.prompts: dict[ModelStep, Prompt] = {}
        self.histories = Histories()


class ModelStep(Step):
    """A call to a model. docs/reference.md describes its attributes. Treat their values as read-only."""

    _fields = (
        *Step._fields, "provider", "requested_model", "model", "params", "messages", "tools", "text", "reasoning",
        "tool_calls", "usage", "usd", "finish_reason", "first_chunk_seconds", "other_prompt",
    )  # fmt: skip

    def __init__(self, step: Step, answered: reading.Answered, conversations: Conversations) -> None:
        vars(self).update(vars(step))
        reply = answered.reply
        self.kind, self.name = "model", answered.operation
        self.provider = answered.provider
        self.translated_to = answered.target  # the `PROVIDER:NAME` that a fork asked in place of the program's own
        self._take_reply(reply)
        self.calls_not_made: list[Json] = []  # those of `tool_calls` that the code is known not to have run
        self.calls_unseen: list[Json] = []  # those that are no steps either, but may have run in memory
        self._format = answered.format
        self._conversations = conversations
        self._place = len(conversations.steps)
        self._own: Prompt | None = None
        self._requested: tuple[str | None] | None = None  # outlasts the prompt, which is slow to read again
        # A fork keeps the program's own request, so that it replays, and beside it what was changed on the way out.
        self._rewritten = mapping(mapping(self._begin.request.get("extra")).get("rewritten"))
        conversations.steps.append(self)
        # A fork's live call is sent without the stored conversation that the program named.
        named = string(self._rewritten.get("conversation"))
        for key in filter(None, () if self._error else (reply.id, reply.conversation or named)):
            conversations.by_reply.setdefault(key, []).append(self)

    def _take_reply(self, reply: Reply) -> None:
        self.model = reply.model
        self.text = reply.text
        self.reasoning = reply.reasoning
        self.tool_calls = reply.tool_calls
        self.hosted_calls = hosted_calls.read(reply.other_blocks)
        self.usage = reply.usage
        self.finish_reason = reply.finish_reason
        self._error = reply.error or self._error
        self.reply_message = parts.message("assistant", self.text, reasoning=self.reasoning, tool_calls=self.tool_calls)

    @property
    def requested_model(self) -> str | None:
        return self._requested[0] if self._requested else self._prompt().requested_model

    @property
    def params(self) -> Json:
        return self._prompt().params

    @property
    def messages(self) -> list[Json]:
        """All that the model saw, with the turns that the provider kept for it. Built on each use."""
        return self._prompt().messages

    @property
    def tools(self) -> list[Json]:
        return self._prompt().tools

    @property
    def usd(self) -> float | None:
        """What it cost when it was made, or None if its price or its tokens are not known."""
        return self.price(
            self.usage, datetime.fromisoformat(self.started) if self._begin.time and self.started else None
        )

    def price(self, usage: Json, when: datetime | None = None) -> float | None:
        """What its model charges for some tokens, at a time or today."""
        from dejarun._providers import prices

        known = prices.of_this_project()
        # The requested model is in the prompt, which takes time to read.
        found = None if known.has_own else known.usd(self.provider, self.model, None, usage, when)
        return known.usd(self.provider, self.model, self._model_to_price, usage, when) if found is None else found

    @property
    def _model_to_price(self) -> str | None:
        """The requested model. Where a fork asked for the recorded snapshot, it is the name that the program gave."""
        is_chosen = self.translated_to or mapping(self._recording.header.get("changes")).get("model")
        is_pinned = self._rewritten.get("model") and not is_chosen
        return rewrite.requested_model(self._recording.request(self._begin)) if is_pinned else self.requested_model

    @property
    def expected_usage(self) -> Json:
        """Its usage, with a guess where the provider gave no count."""
        from dejarun._providers import prices

        asked = 0 if prices.is_counted(self.usage) else len(self._posted() or str(self.messages))
        return prices.counted_or_guessed(self.usage, asked, len(f"{self.text}{self.tool_calls}"))

    @property
    def first_chunk_seconds(self) -> float | None:
        """From the request to the first byte of the reply's body."""
        first = next((piece for piece in self._pieces() if piece.value), None)
        return None if first is None else (first.time - self._begin.time) / 1e6

    def _prompt(self) -> Prompt:
        kept = self._conversations.prompts
        if (prompt := kept.get(self)) is None:
            prompt = self._resolved()
            self._requested = (prompt.requested_model,)
            self._conversations.prompts = dict([*kept.items()][1 - _KEPT_PROMPTS :]) | {self: prompt}
        return prompt

    def _resolved(self) -> Prompt:
        own = link = self._as_sent()
        step, turns = self, []
        while link.continues:
            known = self._conversations.by_reply.get(link.continues, [])
            earlier = bisect_left(known, step._place, key=lambda other: other._place)
            if not earlier:
                if step not in known:  # a conversation's first turn continues nothing
                    self.warning = f"its prompt continues {link.continues}, which is not on this tape"
                break
            step = known[earlier - 1]
            link = step._as_sent()
            turns.append([*link.messages[link.instructions :], step.reply_message])
        if not turns:
            return own
        history = [message for turn in reversed(turns) for message in turn]
        system, tools = own.messages[: own.instructions], own.tools
        if own.inherits:
            system, tools = system or link.messages[: link.instructions], tools or link.tools
        return replace(own, messages=system + history + own.messages[own.instructions :], tools=tools)

    def _as_sent(self) -> Prompt:
        if self._own is not None:
            return self._own
        if self._begin.kind == "model":
            asked = self.request
            messages, tools = objects(asked.get("messages")), objects(asked.get("tools"))
            model, continues = string(asked.get("requested_model")) or None, string(asked.get("continues")) or None
            stored = Prompt(model, mapping(asked.get("params")), messages, tools, continues)
            self._own = stored if continues else None
            return stored
        try:
            url = string(self._begin.request.get("url"))
            prompt = reading.read_prompt(url, self._posted(), self._format, self._conversations.histories)
        except Unreadable as error:
            self.warning = str(error)
            return Prompt()
        other = self.translated_to.partition(":")[2] if self.translated_to else string(self._rewritten.get("model"))
        prompt.requested_model = other or prompt.requested_model
        prompt.params = prompt.params | mapping(self._rewritten.get("params"))
        if prompt.continues:  # it holds one turn, and every later turn needs it
            self._own = prompt
        return prompt

    def to_json(self) -> Json:
        self._prompt()  # which may set `warning`
        return super().to_json()


def as_model_step(step: Step, conversations: Conversations) -> Step:
    """The step as a `ModelStep` if it is a model call that can be read. If it cannot be, it gains a warning."""
    if step.kind == "model":
        return ModelStep(step, _stored(step), conversations)
    request = step._begin.request
    if step.kind == "http" and conversations.by_reply:
        _finish_from_poll(step, conversations)
    if step.kind != "http" or string(request.get("method")).upper() != "POST":
        return step
    try:
        answered = reading.read_reply(
            string(request.get("url")), step._posted, parts.count(step.status), step._head().get("headers"),
            step._received(), cut=step.partial or step.error is not None,
        )  # fmt: skip
    except Unreadable as error:
        step.warning = str(error)
        return step
    return step if answered is None else ModelStep(step, answered, conversations)


def _finish_from_poll(poll: Step, conversations: Conversations) -> None:
    """A reply that runs in the background comes, with its tokens, in a later step."""
    asked = conversations.by_reply.get(endpoints.reply_fetched_from(string(poll._begin.request.get("url"))) or "")
    if asked and asked[-1].finish_reason is None and (reply := reading.read_fetched(poll._received())):
        asked[-1]._take_reply(reply)


def _stored(step: Step) -> reading.Answered:
    result = mapping(step.response)
    used = mapping(result.get("usage"))
    reply = Reply(
        id=string(result.get("id")) or None,
        model=string(result.get("model")) or None,
        text=string(result.get("text")),
        reasoning=string(result.get("reasoning")),
        tool_calls=[
            parts.call(c.get("id"), c.get("name"), c.get("arguments")) for c in objects(result.get("tool_calls"))
        ],
        usage=used | parts.usage(used.get("input_tokens"), used.get("output_tokens")),
        finish_reason=string(result.get("finish_reason")) or None,
        other_blocks=objects(result.get("other_blocks")),
    )
    return reading.Answered(string(step._begin.request.get("provider")), step.name, "", reply)


def model_endpoints(steps: list[Step]) -> dict[str, bool]:
    """Whether a model answers there, by the path of each endpoint that has answered a POST."""
    found: dict[str, bool] = {}
    for step in steps:
        request = step._begin.request
        is_posted = request.get("method") == "POST" and "url" in request  # a service's own request has no URL
        if is_posted and (step.kind == "model" or (step.answered and not step._refused)):
            path = urlsplit(request["url"]).path
            found[path] = found.get(path, False) or step.kind == "model"
    return found
