"""Messages as logs and traces hold them, in the one shape that a model step has.

Such files do not say whose shape they use, and often mix several, so each message and part is read by its own look.
"""

import re

from dejarun._formats.read.coerce import as_text, parsed
from dejarun._providers import parts
from dejarun._providers.parts import first, listed, mapping
from dejarun._values import Data

Message = dict[str, Data]
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(
        (
            "assistant",
            "ai",
            "model",
            "gpt",
            "bot",
            "chatbot",
            "agent",
            "tool-call",
            "gemini",
            "chatgpt",
            "bard",
            "bing",
        ),
        "assistant",
    ),
    **dict.fromkeys(
        (
            "tool",
            "function",
            "ipython",
            "observation",
            "tool-response",
            "tool_response",
            "function_response",
            "toolresult",
        ),
        "tool",
    ),
}
_BUILT_IN = ("local_shell_call", "shell_call", "apply_patch_call", "computer_call", "tool_search_call")
_CALLS = ("tool_call", "tool_use", "tool-call", "toolCall", "function_call", "custom_tool_call", *_BUILT_IN)
_RESULTS = (
    "tool_call_response", "tool_result", "tool-result", "function_call_output", "custom_tool_call_output",
    "local_shell_call_output", "shell_call_output", "apply_patch_call_output", "computer_call_output",
    "tool_search_output",
)  # fmt: skip
_CONTENT = ("parts", "content", "contents", "value", "text", "refusal", "message")
_TAGGED_CALL = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)
_TAGGED_RESULT = re.compile(r"<tool_response>((?:(?!<tool_response>).)*?)</tool_response>", re.DOTALL)
_INSPECTS = {"mcp_call": "mcp_call", "code_execution": "code_execution_call"}  # its kinds of the provider's tools
_IMAGES = ("image", "input_image", "document")
_THOUGHTS = ("reasoning", "thinking", "redacted_thinking")
_TEXTS = ("text", "input_text", "output_text", "summary_text", "refusal", "")


def unwrapped(saved: Data) -> Message:
    """A message out of LangChain's two envelopes, or out of a log's line that holds it as `message`."""
    item = mapping(saved)
    if isinstance(item.get("kwargs"), dict) and isinstance(item.get("id"), list) and item["id"]:
        return {"role": as_text(item["id"][-1]).removesuffix("Chunk").removesuffix("Message"), **item["kwargs"]}
    if isinstance(item.get("data"), dict) and as_text(item.get("type")) in _ROLES:
        return {"role": item["type"], **item["data"]}
    if first(item.get("message"), "content", "parts", "tool_calls") is not None and "content" not in item:
        return parts.without(item, "message") | mapping(item["message"])
    return item


def _as_structured(item: Message) -> list[Message]:
    """Training sets write calls and results into the text: as a turn from `function_call`, or between tags."""
    named, text = as_text(first(item, "from", "role")).lower(), first(item, "value", "content")
    if named in _CALLS:
        calls = listed(parsed(text))
        if calls and all(first(call, "name", "function") for call in calls):
            return [{"role": "assistant", "tool_calls": calls}]
    if not isinstance(text, str) or not ("from" in item or named in _CALLS):
        return [item]
    if role_of(item) == "tool" and not _TAGGED_RESULT.sub("", text).strip() and text.strip():
        return [{"role": "tool", "content": result.strip()} for result in _TAGGED_RESULT.findall(text)]
    calls = [parsed(call.strip()) for call in _TAGGED_CALL.findall(text)]
    if role_of(item) == "assistant" and calls and all(first(call, "name") for call in calls):
        return [{"role": "assistant", "content": _TAGGED_CALL.sub("", text).strip(), "tool_calls": calls}]
    return [item]


def role_of(item: Data) -> str | None:
    """None if it is no message, or has a role that is not known."""
    item = unwrapped(item)
    named = as_text(first(item, "role", "from", "type")).lower().removeprefix("messagerole.")
    if named in _CALLS or named in _THOUGHTS or (named.endswith("_call") and "role" not in item):
        return "assistant"
    return "tool" if named in _RESULTS else _ROLES.get(named)


def read(items: Data, role: str = "user") -> list[Message]:
    """`role` is that of an item which names none."""
    found: list[Message] = []
    for group in grouped(items):
        new: list[Message] = []
        for item in group:
            item = unwrapped(item) if isinstance(item, dict) else {"content": item}
            for each in [{"role": role_of(item), "content": [item]}] if _is_piece(item) else _as_structured(item):
                new += _message(role_of(each) or role, each)
        found += new if len(group) == 1 else [merged(new), *(each for each in new if each["role"] != "assistant")]
    return found


def grouped(items: Data) -> list[list[Data]]:
    """The items of each message. The Responses API spreads one reply over several."""
    groups: list[list[Data]] = []
    for item in listed(items):
        last = groups[-1][-1] if groups else None
        if role_of(last) == role_of(item) == "assistant" and (_is_piece(last) or _is_piece(item)):
            groups[-1].append(item)
        else:
            groups.append([item])
    return groups


def _is_piece(saved: Data) -> bool:
    item = unwrapped(saved)
    is_named = "role" in item or "from" in item or as_text(item.get("type")).lower() in _ROLES
    return not is_named and role_of(item) in ("assistant", "tool")


def _is_hosted(part: Message) -> bool:
    """Whether this is the call or the result of a tool that the provider ran."""
    kind = as_text(part.get("type"))
    is_inspects = kind == "tool_use" and "tool_type" in part
    return is_inspects or (kind.endswith(("_call", "tool_use", "tool_result")) and kind not in (*_CALLS, *_RESULTS))


def hosted(items: list[Data]) -> list[Message]:
    """The blocks of a reply that tell of tools that the provider ran."""
    blocks = [part for item in items for part in (item, *listed(first(item, "content"))) if _is_hosted(mapping(part))]
    return [
        part | {"type": _INSPECTS.get(as_text(part["tool_type"]), "server_tool_use")} if "tool_type" in part else part
        for part in blocks
    ]


def merged(messages: list[Message]) -> Message:
    """The assistant's messages, as one."""
    whole: Message = {"role": "assistant", "content": ""}
    for message in messages:
        for key in ("content", "reasoning", "tool_calls", "attachments"):
            if message["role"] == "assistant" and message.get(key):
                whole[key] = whole[key] + message[key] if key in whole else message[key]
    return whole


def _message(role: str, item: Message) -> list[Message]:
    texts: list[str] = []
    thoughts = [text for text in [first(item, "reasoning_content", "reasoning", "thinking")] if isinstance(text, str)]
    calls = [_call(call) for call in listed(parsed(first(item, "tool_calls", "toolCalls", "function_call")))]
    more = item.get("additional_kwargs")
    calls = calls or [_call(call) for call in listed(first(more, "tool_calls", "function_call"))]
    thoughts += [text for text in [first(more, "reasoning_content")] if isinstance(text, str)]
    results: list[Message] = []
    attachments: list[Data] = []
    content = first(item, *_CONTENT)
    for part in listed(content):
        if not isinstance(part, dict):
            texts.append(as_text(part))
            continue
        kind = as_text(part.get("type"))
        if _is_hosted(part) and role != "tool":
            continue
        if call := part if kind in _CALLS else first(part, "functionCall", "function_call", "toolUse"):
            if (call := _call(call))["id"] is None or all(call["id"] != known["id"] for known in calls):
                calls.append(call)
        elif result := part if kind in _RESULTS else first(part, "functionResponse", "function_response", "toolResult"):
            results.append(_result(mapping(result)))
        elif kind in _THOUGHTS or part.get("thought") is True or "reasoningContent" in part:
            inner = first(part.get("reasoningContent"), "reasoningText") or part
            thought = None if part.get("redacted") else first(inner, "thinking", "text", "content", "reasoning")
            thoughts.append(flattened(thought or inner.get("summary")))
        elif kind in _TEXTS and (text := first(part, "text", "content", "refusal")) is not None:
            texts.append(as_text(text))
        elif list(part) == ["json"]:
            texts.append(as_text(part["json"]))
        elif role == "tool" or not (kind or isinstance(content, list)):
            texts.append(as_text(part))
        else:
            attachments.append(part)
    message: Message = {"role": role, "content": ("" if role == "assistant" else "\n").join(texts)}
    extras: Message = {"reasoning": "".join(thoughts), "tool_calls": calls, "attachments": attachments}
    if role == "tool":
        extras["tool_call_id"] = first(item, "tool_call_id", "toolCallId", "call_id", "id")
        extras["is_error"] = bool(first(item, "is_error", "isError", "error")) or item.get("status") == "error"
        message["content"] = message["content"] or as_text(first(item.get("error"), "message"))
    extras["name"] = first(item, "name", "tool_name", "toolName") or parts.string(item.get("function"))
    message |= {key: value for key, value in extras.items() if value}
    return results if results and not (message["content"] or calls or attachments) else [*results, message]


def flattened(content: Data) -> str:
    """The text of a list of text parts; anything else as JSON."""
    blocks: list[Data] = content if isinstance(content, list) else [None]
    blocks = [{"text": as_text(part["json"])} if list(mapping(part)) == ["json"] else part for part in blocks]
    if all(isinstance(first(part, "text"), str) and part.get("type", "") in _TEXTS for part in blocks):
        return "\n".join(part["text"] for part in blocks)
    return as_text(content)


def _call(call: Data) -> dict[str, Data]:
    call = mapping(first(call, "tool_call") or call)
    function = mapping(first(call, "function", "custom")) or call
    kind = as_text(call.get("type"))
    built_in = kind.removesuffix("_call") if kind in _BUILT_IN else None
    return parts.call(
        first(call, "call_id", "toolUseId", "toolCallId", "tool_call_id", "id"),
        first(function, "name", "toolName", "function_name", "function") or built_in,
        first(function, "arguments", "args", "input", "parameters", "action", "operation"),
    )


def _result(part: Message) -> Message:
    content = flattened(first(part, "response", "result", "output", "content", "tools"))
    call_id = first(part, "tool_use_id", "call_id", "toolUseId", "toolCallId", "tool_call_id", "id")
    extras = {"tool_call_id": call_id, "name": first(part, "name", "toolName"), "attachments": part.get("attachments")}
    blocks = first(part, "content", "output")
    if isinstance(blocks, list) and (images := [each for each in blocks if first(each, "type") in _IMAGES]):
        content, extras["attachments"] = flattened([each for each in blocks if each not in images]), images
    extras["is_error"] = bool(part.get("is_error")) or part.get("status") == "error"
    return {"role": "tool", "content": content} | {key: value for key, value in extras.items() if value}


def tools(definitions: Data) -> list[dict[str, Data]]:
    """Tool schemas as `{name, description, parameters}`."""
    found = []
    for entry in map(parsed, listed(parsed(definitions))):
        if declared := first(entry, "function_declarations", "functionDeclarations", "json_schema"):
            found += tools(declared)
            continue
        tool = mapping(first(entry, "function", "toolSpec", "tool") or entry)
        if "json_schema" in tool:
            found += tools(tool["json_schema"])
        elif name := first(tool, "name", "type"):
            schema = parsed(first(tool, "parameters", "input_schema", "inputSchema", "parameters_json_schema"))
            schema = first(schema, "json") or schema
            found.append(parts.tool(name, tool.get("description"), schema))
    return found


def prompt(value: Data) -> list[Message]:
    """The messages of a model's input: a request's body, a list of messages, or text."""
    value = parsed(value)
    inner = first(value, "messages", "contents", "input", "prompt", "prompts")
    if inner is None or role_of(value):
        return read(value)
    if isinstance(inner, list) and len(inner) == 1 and isinstance(inner[0], list):  # a batch of one
        inner = inner[0]
    names = ("system", "instructions", "system_instruction", "systemInstruction")
    return system(first(value, *names) or first(value.get("config"), *names)) + read(inner)


def system(instructions: Data) -> list[Message]:
    if not instructions:
        return []
    return read({"role": "system", "content": first(instructions, "parts") or instructions})


def reply(value: Data) -> Message:
    """The assistant's message in a model's output: a response's body, messages, or text."""
    whole = parsed(value)
    if choices := listed(first(whole, "choices", "candidates", "generations")):
        choice = next(iter(listed(choices[0])), None)
        inner = first(choice, "message", "content", "text")
    elif role_of(whole) or (isinstance(whole, list) and all(map(role_of, whole))):
        inner = whole
    elif first(whole, "tool_calls", "parts") or first(first(whole, "content"), "parts"):
        inner = whole["content"] if first(whole.get("content"), "parts") else whole
    elif role_of(first(whole, "message")) or role_of(first(first(whole, "output"), "message")):
        inner = first(whole, "message") or whole["output"]["message"]
    elif first(whole, "object") == "response" or any(map(role_of, listed(first(whole, "output")))):
        inner = whole.get("output")
    elif (told := listed(first(whole, "messages"))) and role_of(told[-1]) == "assistant":
        inner = told[-1]
    elif isinstance(whole, list) and all(first(part, "type", "text", "toolUse") for part in whole):
        inner = {"content": whole}
    else:
        inner = as_text(value)  # an answer that happens to be JSON
    return merged(read(inner, "assistant"))
