"""Writes out the turns that a provider kept for a request, in that provider's own types.

A stored reply may have expired, a stored conversation would grow with each trial, and neither can be blanked.
"""

from dejarun._analysis import ModelStep, Step, Tape
from dejarun._providers import framing, stored_conversations
from dejarun._providers.parts import Json, listed, mapping, objects, string, without
from dejarun._providers.rewrite import json_body

NOT_ON_THE_TAPE = "it continues a conversation that is not on the tape"
_NOTE = "Turns that the provider had stored were sent from the tape."
# The items of a Responses reply that can be sent back without their id.
_NEED_NO_ID = ("message", "function_call", "custom_tool_call", "apply_patch_call", "shell_call", "tool_search_call")
_CONTENT = (None, "text", "image", "audio", "video", "document")


class CannotAsk(Exception):
    """A step that is left out. The message says why."""


def write_out(tape: Tape, step: ModelStep, body: Json) -> list[str]:
    """Put the stored turns into a step's request, and return a note if there were any.

    Raises:
        CannotAsk: They are not all on the tape.
    """
    if body.get("previous_response_id") or body.get("conversation"):
        _responses(tape, step, body)
    elif mapping(body.get("thread")).get("previous_message_id"):
        _thread(step, body)
    elif body.get("previous_interaction_id"):
        try:
            _interactions(step, body)
        except CannotAsk:
            return ["The first turns are not on the tape. They are left to Gemini, which keeps them for a time."]
    else:
        return []
    return [_NOTE]


def without_reasoning(items: list[Json]) -> list[Json]:
    """Responses items without their reasoning, if they can do without it. An item with an id needs its own."""
    others = [item for item in items if item.get("type") != "reasoning"]
    if any(item.get("type") not in _NEED_NO_ID and string(item.get("type")).endswith("_call") for item in others):
        return items
    return [without(item, "id") if item.get("type") in _NEED_NO_ID else item for item in others]


def _asked(step: Step) -> Json:
    return mapping(step.request.get("body"))


def _chain(step: ModelStep, *field: str) -> list[ModelStep]:
    """The steps that lead to this one, oldest first. `field` is where a request names the reply before it."""
    chain = [step]
    while True:
        named: object = _asked(chain[0])
        for key in field:
            named = mapping(named).get(key)
        if not named:
            return chain[:-1]
        earlier = [each for each in step._conversations.by_reply.get(str(named), ()) if each._place < chain[0]._place]
        if not earlier or not _asked(earlier[-1]):
            raise CannotAsk(NOT_ON_THE_TAPE)
        chain.insert(0, earlier[-1])


def _responses(tape: Tape, step: ModelStep, body: Json) -> None:
    chain = _chain(step, "previous_response_id")
    items = _first_input(tape, chain[0] if chain else step)
    for earlier, later in zip(chain, [*chain, step][1:], strict=True):
        items += without_reasoning(_output(earlier)) + _as_items(_asked(later).get("input"))
    body.pop("previous_response_id", None)
    body.pop("conversation", None)
    body["input"] = items


def _as_items(given: object) -> list[Json]:
    return [item if isinstance(item, dict) else {"role": "user", "content": item} for item in listed(given)]


def _first_input(tape: Tape, step: ModelStep) -> list[Json]:
    """The input of a request that follows no other reply, after the items of the conversation that it names."""
    if not _asked(step).get("conversation"):
        return _as_items(_asked(step).get("input"))
    conversations = stored_conversations.Conversations()
    for earlier in tape.steps[: (step.n or 1) - 1]:
        if earlier._begin.kind == "http" and not earlier._refused:
            request = earlier._recording.request(earlier._begin)
            if stored_conversations.is_concerned(request):
                conversations.note(request, earlier._received)
    try:
        whole = conversations.detached(step._recording.request(step._begin))
    except stored_conversations.NotOnTheTape:
        raise CannotAsk(NOT_ON_THE_TAPE) from None
    return without_reasoning(objects(mapping(whole and json_body(whole)).get("input")))


def _output(step: ModelStep) -> list[Json]:
    events = framing.events(step._received())
    outputs = (objects(mapping(event.get("response", event)).get("output")) for event in reversed(events))
    streamed = [mapping(event.get("item")) for event in events if event.get("type") == "response.output_item.done"]
    if not (items := next(filter(None, outputs), streamed)):
        raise CannotAsk("it continues a reply that the tape does not hold")
    return items


def _thread(step: ModelStep, body: Json) -> None:
    """An Anthropic thread also keeps the system prompt and the tools of its first turn."""
    chain, messages = _chain(step, "thread", "previous_message_id"), list[Json]()
    for earlier in chain:
        said: list[Json] = [{"type": "text", "text": earlier.text}] if earlier.text.strip() else []
        for call in earlier.tool_calls:
            said.append({"type": "tool_use", "id": call["id"], "name": call["name"], "input": call["arguments"]})
        messages += objects(_asked(earlier).get("messages")) + [{"role": "assistant", "content": said}] * bool(said)
    body |= {key: value for key, value in _asked(chain[0]).items() if key in ("system", "tools") and not body.get(key)}
    body["messages"] = messages + objects(body.get("messages"))
    del body["thread"]


def _interactions(step: ModelStep, body: Json) -> None:
    steps: list[Json] = []
    for earlier in _chain(step, "previous_interaction_id"):
        steps += _as_steps(_asked(earlier).get("input"))
        steps += ({"type": "thought", "signature": each} for each in _signatures(earlier))  # Gemini insists on them
        steps += [{"type": "model_output", "content": [{"type": "text", "text": earlier.text}]}] * bool(earlier.text)
        steps += ({"type": "function_call"} | call for call in earlier.tool_calls)
    body["input"] = steps + _as_steps(body.get("input"))
    del body["previous_interaction_id"]


def _as_steps(given: object) -> list[Json]:
    items = [item if isinstance(item, dict) else {"type": "text", "text": item} for item in listed(given)]
    return [{"type": "user_input", "content": items}] if items and items[0].get("type") in _CONTENT else items


def _signatures(step: ModelStep) -> list[str]:
    found: dict[str, None] = {}
    for event in framing.events(step._received()):
        whole = mapping(event.get("interaction", event))
        for item in objects([event.get("step"), event.get("delta"), *listed(whole.get("steps"))]):
            if item.get("type") in ("thought", "thought_signature") and item.get("signature"):
                found[item["signature"]] = None
    return list(found)
