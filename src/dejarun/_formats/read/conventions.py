"""What one span says of a model or tool call, by the GenAI conventions of any age, OpenLLMetry or OpenInference.

The attributes of Google's ADK, Pydantic AI, the Vercel AI SDK and Langfuse's SDK fill what those leave out.
"""

from dejarun._formats.read import call_facts, messages
from dejarun._formats.read.coerce import as_text, integer, is_cut, parsed
from dejarun._formats.read.messages import Message
from dejarun._formats.read.spans import Span
from dejarun._providers.parts import first, listed, mapping
from dejarun._values import Data

_KINDS = {
    **dict.fromkeys(("chat", "generate_content", "llm", "generation"), "chat"),
    **dict.fromkeys(("text_completion", "completion"), "completion"),
    **dict.fromkeys(("embeddings", "embedding"), "embeddings"),
    **dict.fromkeys(("execute_tool", "tool"), "tool"),
}
_KIND = (
    "langfuse.observation.type", "openinference.span.kind", "gen_ai.operation.name", "llm.request.type",
    "traceloop.span.kind",
)  # fmt: skip
_INPUT = ("langfuse.observation.input", "input.value", "traceloop.entity.input")
_OUTPUT = ("langfuse.observation.output", "output.value", "traceloop.entity.output")
_PROMPT = ("gen_ai.input.messages", "gen_ai.prompt", "ai.prompt.messages", "gcp.vertex.agent.llm_request")
_REPLY = ("gen_ai.output.messages", "gen_ai.completion", "gcp.vertex.agent.llm_response")
_TOOLS = ("gen_ai.tool.definitions", "llm.tools", "llm.request.functions", "gen_ai.request.tools", "ai.prompt.tools")
_ARGUMENTS = (
    "gen_ai.tool.call.arguments", "tool_arguments", "gcp.vertex.agent.tool_call_args", "ai.toolCall.args",
    "ai.toolCall.input", *_INPUT,
)  # fmt: skip
_RESULT = (
    "gen_ai.tool.call.result", "tool_response", "gcp.vertex.agent.tool_response", "ai.toolCall.result",
    "ai.toolCall.output", *_OUTPUT,
)  # fmt: skip
# The first name of each is the one that an export writes.
USAGE = {
    "input_tokens": (
        "gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt", "ai.usage.promptTokens",
        "ai.usage.inputTokens",
    ),
    "output_tokens": (
        "gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion",
        "ai.usage.completionTokens", "ai.usage.outputTokens",
    ),
    "cache_read_tokens": (
        "gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_read_input_tokens",
        "llm.token_count.prompt_details.cache_read", "gen_ai.usage.details.cache_read_tokens",
        "gen_ai.usage.details.cache_read_input_tokens", "gen_ai.usage.input_tokens.cached",
        "ai.usage.cachedInputTokens",
    ),
    "cache_write_tokens": (
        "gen_ai.usage.cache_write.input_tokens", "gen_ai.usage.cache_creation.input_tokens",
        "gen_ai.usage.cache_creation_input_tokens", "llm.token_count.prompt_details.cache_write",
        "gen_ai.usage.details.cache_write_tokens", "gen_ai.usage.details.cache_creation_input_tokens",
    ),
    "reasoning_tokens": (
        "gen_ai.usage.reasoning.output_tokens", "gen_ai.usage.reasoning_tokens", "llm.usage.reasoning_tokens",
        "llm.token_count.completion_details.reasoning", "gen_ai.usage.details.reasoning_tokens",
        "gen_ai.usage.details.thoughts_tokens", "ai.usage.reasoningTokens",
    ),
}  # fmt: skip
_TOTAL = ("gen_ai.usage.total_tokens", "llm.usage.total_tokens", "llm.token_count.total", "ai.usage.totalTokens")
_ELIDED = "<elided>"  # what Google's ADK logs in place of a message that it was told not to keep
# Some instrumentations give a whole request or response as its parameters.
_NOT_PARAMS = frozenset((
    "model", "messages", "tools", "functions", "input", "instructions", "system", "id", "created_at", "completed_at",
    "object", "status", "usage", "output", "error", "billing", "model_name", "contents", "prompt",
))  # fmt: skip


def kind(span: Span) -> str | None:
    """`tool`, the operation of a model call, or None for any other span."""
    declared = [as_text(value).lower() for name in _KIND if (value := span.attributes.get(name))]
    if known := next((_KINDS[name] for name in declared if name in _KINDS), None):
        return known
    if span.name.startswith("claude_code."):  # each of its spans may name the model
        return {"llm_request": "chat", "tool": "tool"}.get(span.name.removeprefix("claude_code."))
    if set(declared) - {"span", "unknown"}:
        return None
    if span.get("gen_ai.tool.name", "ai.toolCall.name"):
        return "tool"
    told = any(name in ("gen_ai.choice", "gen_ai.client.inference.operation.details") for name, _ in span.events)
    names = ("gen_ai.request.model", "gen_ai.response.model", "llm.output_messages", *_REPLY)
    return "chat" if told or span.get(*names) else None


def is_cut_short(span: Span) -> bool:
    names = (*_PROMPT, *_REPLY, *_TOOLS, *_ARGUMENTS, *_RESULT)
    return span.dropped or any(is_cut(span.attributes.get(name)) for name in names)


def _whole(span: Span, *names: str) -> Data:
    """The first of these attributes that was not cut short, or else the first that is there."""
    found = [value for name in names if (value := span.get(name)) is not None]
    return next((value for value in found if not is_cut(value)), found[0] if found else None)


def _events(span: Span) -> tuple[list[Message], dict[str, Data]]:
    """The prompt and the first choice, where each message is an event."""
    inline = [(as_text(first(event, "event.name")), event) for event in listed(parsed(span.attributes.get("events")))]
    prompt: list[Data] = []
    choice: dict[str, Data] = {}
    for name, fields in span.events + inline:
        if name == "gen_ai.choice" and not choice:
            choice = fields
        elif name.startswith("gen_ai.") and name.endswith(".message"):
            prompt.append({"role": name.split(".")[1], **fields, "content": _blocks(fields.get("content"))})
    return prompt, choice


def _blocks(content: Data) -> Data:
    """An attribute can hold content blocks only as JSON. Other JSON is the message's text."""
    blocks = parsed(content)
    keys = ("text", "type", "toolUse", "toolResult", "reasoningContent")
    return blocks if isinstance(blocks, list) and blocks and all(first(b, *keys) for b in blocks) else content


def _inference(items: Data) -> list[Message]:
    """OpenInference's messages, out of their wrappers."""
    found: list[Message] = []
    for item in listed(parsed(items)):
        message = dict(mapping(first(item, "message") or item))
        if contents := listed(message.pop("contents", None)):
            blocks = [first(block, "message_content") or block for block in contents]
            message["content"] = blocks if not message.get("content") or len(blocks) > 1 else message["content"]
        if name := message.get("function_call_name"):
            message["function_call"] = {"name": name, "arguments": message.get("function_call_arguments_json")}
        if found and found[-1].get("role") == "assistant" and message.keys() == {"role", "tool_calls"}:
            # The calls of one Responses reply come as a message each.
            found[-1]["tool_calls"] = listed(found[-1].get("tool_calls")) + listed(message["tool_calls"])
        else:
            found.append(message)
    return found


def _prompt(span: Span, told: list[Message]) -> list[Message]:
    flat = messages.read(_inference(span.get("llm.input_messages")))
    raw = _whole(span, *_PROMPT, *_INPUT, "llm.prompts")
    if isinstance(raw, list):  # OpenLLMetry's flattened messages hold blocks as JSON
        raw = [item | {"content": _blocks(item["content"])} if first(item, "content") else item for item in raw]
    structured = isinstance(parsed(raw), dict | list)
    if flat or told:
        found = flat or _without_repeats(messages.read(told))
        # OpenInference leaves tool results out of some flattened prompts.
        other = messages.prompt(raw) if structured else []
        if sum(m["role"] == "tool" for m in other) > sum(m["role"] == "tool" for m in found):
            found = other if other[0]["role"] == "system" else [m for m in found if m["role"] == "system"] + other
    else:
        found = messages.prompt(raw)
    system = parsed(span.get("gen_ai.system_instructions")) or first(_invocation(span), "instructions", "system")
    return found if found and found[0]["role"] == "system" else messages.system(system) + found


def _without_repeats(told: list[Message]) -> list[Message]:
    """botocore's instrumentation reports a result as an event, and again in the user's message that carries it."""
    found: list[Message] = []
    results: set[str] = set()
    for message in told:
        call_id = as_text(message.get("tool_call_id"))
        if not call_id or call_id not in results:
            found.append(message)
        results = set() if message["role"] == "assistant" else results | {call_id}
    return found


def _reply(span: Span, choice: dict[str, Data]) -> tuple[Message | None, Data]:
    """The reply, if the span has one, and its finish reason."""
    if choice:
        said = parsed(choice.get("message"))
        said = said if isinstance(said, dict) else {"content": _blocks(choice.get("message"))}
        said = {"tool_calls": choice.get("tool_calls"), **said}
        reply = messages.merged(messages.read(said, "assistant"))
        return reply if len(reply) > 2 or reply["content"] else None, choice.get("finish_reason")
    raw = _whole(span, *_REPLY, *_OUTPUT)
    whole = parsed(raw)
    options = listed(first(whole, "choices", "candidates") or whole)
    reason = first(options[0], "finish_reason", "stop_reason", "finishReason") if options else None
    if flat := _inference(span.get("llm.output_messages")):
        return messages.merged(messages.read(flat, "assistant")), reason
    if span.get("ai.response.text", "ai.response.toolCalls") is not None:
        said = {"content": span.get("ai.response.text"), "tool_calls": span.get("ai.response.toolCalls")}
        return messages.merged(messages.read(said, "assistant")), span.get("ai.response.finishReason")
    if isinstance(whole, list) and span.get(*_REPLY[:2]) is not None:
        # Each of several choices has a finish reason; the pieces of one reply do not.
        choices = len(whole) > 1 and all(first(item, "finish_reason") for item in whole)
        if choices and not any(first(item, "tool_calls") for item in whole[1:]):
            whole = whole[:1]
        return messages.merged(messages.read(whole, "assistant")), reason
    return None if raw is None else messages.reply(raw), reason


def _invocation(span: Span) -> dict[str, Data]:
    return mapping(parsed(span.get("llm.invocation_parameters", "langfuse.observation.model.parameters")))


def model_fields(span: Span) -> dict[str, Data]:
    """A model step's fields. `messages`, `text` and `usage` are None where the span does not hold them."""
    for name, fields in span.events:
        if name.startswith(("gen_ai.client.inference.", "gen_ai.content.")):
            span.attributes = fields | span.attributes
    told, choice = _events(span)
    reply, reason = _reply(span, choice)
    invocation, body = _invocation(span), parsed(_whole(span, *_INPUT, *_PROMPT[-1:]))
    response = parsed(_whole(span, *_OUTPUT))
    given = invocation | span.below("gen_ai.request")
    params = {name: parsed(value) for name, value in given.items() if name.split(".")[0] not in _NOT_PARAMS}
    if "dejarun.params" in span.attributes:
        params = mapping(parsed(span.attributes["dejarun.params"]))
    counts = {key: integer(first(span.attributes, *names)) for key, names in USAGE.items()}
    in_response = call_facts.of(response)
    used = span.usage or in_response.get("usage")
    if any(count is not None for count in counts.values()):
        own_count = call_facts.inclusive(counts, integer(first(span.attributes, *_TOTAL)))
        # The response may tell the parts of the same count.
        used = used | own_count if first(used, "input_tokens") == own_count["input_tokens"] and used else own_count
    elif not used and "cache_creation_tokens" in span.attributes:  # Claude Code's own, in Anthropic's sense
        cached = {f"cache_{way}_input_tokens": span.get(f"cache_{way}_tokens") for way in ("read", "creation")}
        used = call_facts.usage(span.attributes | cached)
    prompt = _prompt(span, told)
    own = mapping(parsed(span.get("model_request_parameters")))
    tools = (
        span.get(*_TOOLS) or first(body, "tools") or first(first(body, "config"), "tools") or invocation.get("tools")
    )
    tools = tools or listed(own.get("function_tools")) + listed(own.get("output_tools")) or first(response, "tools")
    reasons = listed(parsed(span.get("gen_ai.response.finish_reasons", "gen_ai.response.finish_reason")))
    names = {
        "provider": span.get("gen_ai.provider.name", "gen_ai.system", "llm.provider", "llm.system"),
        "requested_model": span.get("gen_ai.request.model") or invocation.get("model") or first(body, "model"),
        "model": span.get(
            "gen_ai.response.model", "llm.model_name", "embedding.model_name", "langfuse.observation.model.name"
        )
        or in_response.get("model"),
        "finish_reason": reason or (reasons[0] if reasons else in_response.get("finish_reason")),
        "id": span.get("gen_ai.response.id") or first(response, "id"),
    }
    return {key: as_text(value) or None for key, value in names.items()} | {
        "params": params,
        "messages": prompt if any(message["content"] != _ELIDED for message in prompt) else None,
        "tools": messages.tools(tools),
        "text": None if reply is None else reply["content"],
        "reasoning": first(reply, "reasoning"),
        "tool_calls": first(reply, "tool_calls"),
        "usage": used,
    }


def tool_fields(span: Span) -> dict[str, Data]:
    told, choice = _events(span)
    name = span.get("gen_ai.tool.name", "tool.name", "ai.toolCall.name", "traceloop.entity.name", "tool_name")
    arguments, result = parsed(_whole(span, *_ARGUMENTS)), _whole(span, *_RESULT)
    if arguments is None and told:
        arguments = parsed(told[0]["content"])
    if result is None and choice:
        result = messages.flattened(parsed(choice.get("message")))
    if isinstance(arguments, dict) and "kwargs" in arguments and not arguments.get("args", True):
        arguments = arguments["kwargs"]  # a decorator's view of the call
    call_id = span.get("gen_ai.tool.call.id", "tool_call.id", "tool.id", "ai.toolCall.id")
    told_model = messages.unwrapped(parsed(result))
    if "tool_call_id" in told_model and "content" in told_model:  # LangChain's ToolMessage around the result
        result, call_id = told_model["content"], call_id or told_model["tool_call_id"]
    return {
        "name": as_text(name) or span.name.removeprefix("execute_tool ").removeprefix("running tool: "),
        "arguments": arguments,
        "result": parsed(result),
        "id": call_id,
    }
