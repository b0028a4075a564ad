"""Gemini's Interactions API."""

from dejarun._providers import parts
from dejarun._providers.formats import openai_chat
from dejarun._providers.parts import Json, Prompt, Reply, Turn, as_text, listed, mapping, objects, string

_ROLES = {"user_input": "user", "system_input": "system"}
_CONTENT = (None, "text", "image", "audio", "video", "document")
_OUTPUTS = ("model_output", "thought", "function_call")
_UNDER_WAY = ("", "in_progress", "queued")


def prompt(body: Json) -> Prompt:
    system = [parts.message("system", as_text(body["system_instruction"]))] if body.get("system_instruction") else []
    steps = listed(body.get("input"))
    if steps and mapping(steps[0]).get("type") in _CONTENT:
        steps = [{"type": "user_input", "content": steps}]
    messages: list[Json] = []
    turn = Turn()  # one reply is resent as several steps
    for step in objects(steps):
        kind = string(step.get("type"))
        if kind == "function_result":
            read, result = Turn(), step.get("result")
            content = parts.content(result if isinstance(result, list) else as_text(result))
            read.result(step.get("call_id"), step.get("name"), content, step.get("is_error"))
            found = read.results
        elif kind in _ROLES:
            found = parts.content(step.get("content")).messages(_ROLES[kind])
        else:
            _add(turn, step)
            continue
        messages += turn.spoken() + found
        turn = Turn()
    tools = [openai_chat.read_tool(item) for item in objects(body.get("tools"))]
    read_above = ("model", "system_instruction", "input", "tools", "previous_interaction_id", "generation_config")
    params = mapping(body.get("generation_config")) | parts.without(body, *read_above)
    continues = string(body.get("previous_interaction_id")) or None
    return Prompt(None, params, system + messages + turn.spoken(), tools, continues, len(system))


def _add(turn: Turn, step: Json) -> None:
    match step.get("type"):
        case "model_output":
            parts.content(step.get("content"), into=turn)
        case "thought":
            turn.reasoning += parts.content(step.get("summary")).text
        case "function_call":
            turn.calls.append(parts.call(step.get("id"), step.get("name"), step.get("arguments")))
        case _:  # the tools that the provider runs itself
            turn.attachments.append(step)


def recognises(event: Json) -> bool:
    if string(event.get("event_type")).startswith(("interaction.", "step.")) or event.get("object") == "interaction":
        return True
    return "status" in event and any(step.get("type") in _OUTPUTS for step in objects(event.get("steps")))


def gathered(events: list[Json]) -> tuple[Json, list[Json]]:
    """The interaction, and its steps."""
    whole: Json = {}
    started: dict[int | None, Json] = {}
    deltas: dict[int | None, list[Json]] = {}
    for event in events:
        kind, index = event.get("event_type"), parts.count(event.get("index"))
        whole |= {key: value for key, value in mapping(event.get("interaction", event)).items() if value}
        if kind == "step.start":
            started[index] = mapping(event.get("step"))
        elif kind == "step.delta":
            started.setdefault(index, {"type": "model_output"})
            deltas.setdefault(index, []).append(mapping(event.get("delta")))
    steps = [_joined(step, deltas.get(index, [])) for index, step in started.items()]
    return whole, steps or objects(whole.get("steps"))


def reply(events: list[Json]) -> Reply:
    whole, steps = gathered(events)
    turn = Turn()
    for step in steps:
        if step.get("type") in (*_ROLES, "function_result"):  # the input may be listed too
            turn = Turn()
        else:
            _add(turn, step)
    errors = [*objects(whole.get("errors")), *(step["error"] for step in steps if step.get("error"))]
    used, status = mapping(whole.get("usage")), string(whole.get("status"))
    found = Reply(
        id=string(whole.get("id")) or None,
        model=string(whole.get("model")) or None,
        usage=parts.usage(
            parts.total(used.get("total_input_tokens"), used.get("total_tool_use_tokens")),
            parts.total(used.get("total_output_tokens"), used.get("total_thought_tokens")),
            cache_read_tokens=used.get("total_cached_tokens"),
            reasoning_tokens=used.get("total_thought_tokens"),
        ),
        finish_reason=None if status in _UNDER_WAY else status,
        error=parts.failure(errors[0]) if errors and status != "completed" else None,
    )
    return turn.into(found)


def _joined(step: Json, deltas: list[Json]) -> Json:
    texts = [delta for delta in deltas if delta.get("type") == "text"]
    thoughts = [delta.get("content") for delta in deltas if delta.get("type") == "thought_summary"]
    given = "".join(string(delta.get("arguments")) for delta in deltas if delta.get("type") == "arguments_delta")
    joined = {
        "content": listed(step.get("content")) + texts,
        "summary": listed(step.get("summary")) + thoughts,
        "arguments": given and parts.arguments(given),
        "signature": "".join(string(delta.get("signature")) for delta in deltas),
    }
    return step | {key: value for key, value in joined.items() if value}
