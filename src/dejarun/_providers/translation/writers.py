"""Writes a question as the body of a request, in each format that a target is asked in."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from dejarun._providers import rewrite
from dejarun._providers.parts import UNSIGNED, Json, arguments, as_object
from dejarun._providers.translation import schemas
from dejarun._providers.translation.neutral import Media, Message, Question, Untranslatable
from dejarun._providers.translation.targets import Target
from dejarun._providers.write_request import inferred_tools

MAX_TOKENS = 8192  # for Anthropic, which must be given a limit
_REASONS = re.compile(r"o\d|gpt-([5-9]|\d\d(?!-turbo))")  # OpenAI's models that refuse to be told how to sample
_SAME = {name: name for name in ("temperature", "top_p", "seed", "stop", "frequency_penalty", "presence_penalty")}
_JSON_ONLY = "Reply with JSON only."


def _given(**fields: Any) -> Json:
    return {key: value for key, value in fields.items() if value is not None and value not in ("", [], {})}


def _system_apart(question: Question) -> tuple[str, list[Message]]:
    """For the formats whose system prompt is no message, and whose turns begin and end with the user."""
    system = [message for message in question.messages if message.role == "system"]
    rest = [message for message in question.messages if message.role != "system"]
    if question.messages[: len(system)] != system:
        question.lose("system messages amid the conversation are moved to its start")
    text = "\n\n".join(message.text for message in system)
    if not rest:
        return "", [Message("user", [text])]
    if rest[0].role != "user":
        question.lose("a user's turn is added before the assistant's first")
        rest.insert(0, Message("user", ["(The conversation begins.)"]))
    if rest[-1].role == "assistant":
        question.lose("a user's turn is added after the assistant's last")
        rest.append(Message("user", ["(Continue.)"]))
    return text, rest


def _media_after_results(messages: list[Message]) -> Iterator[Message]:
    """For the formats whose results are only text: their images follow in a message of the user's."""
    held: list[str | Media] = []
    for message in messages:
        if held and message.role != "tool":
            yield Message("user", held)
            held = []
        if message.role == "tool" and message.media:
            held += [f"The result of {message.answers.name} holds:", *message.media]
        yield message
    if held:
        yield Message("user", held)


def _turns(messages: list[Message], blocks: Callable[[Message], list[Json]], own: str, key: str) -> list[Json]:
    """Turns that alternate between the user and the model, whose role is `own`."""
    turns: list[Json] = []
    for message in messages:
        role = own if message.role == "assistant" else "user"
        if turns and turns[-1]["role"] == role:
            turns[-1][key] += blocks(message)
        else:
            turns.append({"role": role, key: blocks(message)})
    return turns


def _result_text(message: Message) -> str:
    """For the formats that cannot mark a result as a failure."""
    is_plain = not message.is_error or re.search(r"(?i)error|exception", message.text)
    return message.text if is_plain else f"Error: {message.text}"


def _inline(media: Media) -> str:
    if media.url:
        raise Untranslatable("an image or a file that is given by its URL")
    return media.data


def _lose_strictness(question: Question, enforced: Callable[[Json], bool] = lambda schema: False) -> None:
    for tool in question.tools:
        if tool["strict"] and not enforced(tool["parameters"]):
            tool["strict"] = False
            question.lose("the tools' schemas are given, and not enforced")


def _lose_one_call(question: Question) -> None:
    if question.one_call and question.tools:
        question.lose("the model may call several tools at once")


def _named(tool: Json) -> Json:
    return _given(name=tool["name"], description=tool["description"])


def _closed_schema(question: Question) -> Json | None:
    """The reply's schema, for Anthropic and Bedrock. Where they can enforce none, the prompt asks for it."""
    if question.schema is None:
        return None
    schema, told = schemas.closed(question.schema)
    if schema and "additionalProperties" not in told:
        if told:
            question.lose(f"the reply's schema is enforced without {', '.join(told)}, which the model is only told")
        return schema
    _ask_for_json(question)
    return None


def _ask_for_json(question: Question) -> None:
    """Put the reply's schema in the system prompt, for a model that cannot be held to it."""
    question.lose("JSON is asked for in the system prompt, and not enforced")
    fits = f" It must fit this JSON Schema: {json.dumps(question.schema)}" if question.schema else ""
    place = next((at for at, each in enumerate(question.messages) if each.role != "system"), len(question.messages))
    question.messages.insert(place, Message("system", [_JSON_ONLY + fits]))


def _openai_format(question: Question) -> Json | None:
    """The fields of the reply's format, which Chat nests and Responses does not."""
    if question.schema:
        if not (is_strict := schemas.is_strict(question.schema)):
            question.lose("the reply's schema is given, and may not be enforced")
        name = re.sub(r"[^\w-]", "_", question.schema_name, flags=re.ASCII)[:64]
        return {"name": name, "schema": question.schema, "strict": is_strict}
    if question.schema is not None and not any("json" in message.text.lower() for message in question.messages):
        question.messages.insert(0, Message("system", [_JSON_ONLY]))  # OpenAI refuses a prompt without that word
    return None


def _chat(question: Question, target: Target) -> Json:
    def part(each: str | Media) -> Json:
        if isinstance(each, str):
            return {"type": "text", "text": each}
        if each.is_image:
            return {"type": "image_url", "image_url": {"url": each.as_url}}
        _inline(each)
        return {"type": "file", "file": {"filename": "document.pdf", "file_data": each.as_url}}

    def id_of(id: str) -> str:
        is_taken = target.provider != "mistral" or re.fullmatch(r"[a-zA-Z0-9]{9}", id)
        return id if is_taken else hashlib.sha256(id.encode()).hexdigest()[:9]

    def written(message: Message) -> Json:
        if message.role == "tool":
            return {"role": "tool", "tool_call_id": id_of(message.answers.id), "content": _result_text(message)}
        item: Json = {
            "role": message.role,
            "content": list(map(part, message.parts)) if message.media else message.text,
        }
        if message.calls:
            of_turn, of_call = rewrite.stand_ins(target.model)
            item |= of_turn | {"content": message.text or None}
            item |= {key: value for fields in message.reasoning for key, value in fields.items()}
            item["tool_calls"] = [
                {"id": id_of(call.id), "type": "function", "function": {"name": call.name, "arguments": call.as_text}}
                | (call.fields if call.signed else of_call)
                for call in message.calls
            ]
        return item

    format = _openai_format(question)
    _lose_strictness(question, schemas.is_strict)
    is_openais = rewrite.family_of(target.model) == "openai" or target.provider == "azure"
    names = {"seed": "seed"} if _REASONS.match(target.model) else dict(_SAME)
    names |= {"seed": "random_seed"} if target.provider == "mistral" else {}
    if is_openais and len(question.settings.get("stop", ())) > 4:
        raise Untranslatable("more than four stop sequences", question.origins["stop"])
    _cut_afterwards(question, names)
    body: Json = {"model": target.model, "messages": list(map(written, _media_after_results(question.messages)))}
    body |= question.settings_as(**names, max_tokens="max_completion_tokens" if is_openais else "max_tokens")
    if question.tools:
        functions = (_named(t) | _given(parameters=t["parameters"], strict=t["strict"] or None) for t in question.tools)
        body |= _given(
            tools=[{"type": "function", "function": function} for function in functions],
            tool_choice={"type": "function", "function": {"name": question.forced}}
            if question.forced
            else question.choice,
            parallel_tool_calls=False if question.one_call else None,
        )
    if question.schema is not None:
        kind: Json = {"type": "json_schema", "json_schema": format} if format else {"type": "json_object"}
        body |= {"response_format": kind}
    return body


def _cut_afterwards(question: Question, names: dict[str, str]) -> None:
    """A model that cannot be told where to stop writes on, and its reply is cut there afterwards."""
    if "stop" in question.settings and "stop" not in names:
        question.cut_at = question.settings.pop("stop")
        question.lose("the model writes past a stop sequence, and its reply is then cut there")


def _responses(question: Question, target: Target) -> Json:
    def part(each: str | Media) -> Json:
        if isinstance(each, str):
            return {"type": "input_text", "text": each}
        if each.is_image:
            return {"type": "input_image", "image_url": each.as_url, "detail": "auto"}
        file = {"file_url": each.url} if each.url else {"filename": "document.pdf", "file_data": each.as_url}
        return {"type": "input_file"} | file

    def items(message: Message) -> Iterator[Json]:
        content = list(map(part, message.parts)) if message.media else _result_text(message)
        if message.role == "tool":
            yield {"type": "function_call_output", "call_id": message.answers.id, "output": content}
        elif content:
            yield {"role": message.role, "content": content}
        yield from message.reasoning
        for call in message.calls:
            named = {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.as_text}
            yield named | call.fields

    format, reasons = _openai_format(question), _REASONS.match(target.model)
    _lose_strictness(question, schemas.is_strict)
    names = {} if reasons else {"temperature": "temperature", "top_p": "top_p"}
    _cut_afterwards(question, names)
    body: Json = {"model": target.model, "input": [item for message in question.messages for item in items(message)]}
    body |= question.settings_as(**names, max_tokens="max_output_tokens") | {"store": False}
    if "max_output_tokens" in body:
        body["max_output_tokens"] = max(body["max_output_tokens"], 16)  # the least that OpenAI takes
    if reasons:
        body["include"] = ["reasoning.encrypted_content"]
    if question.tools:
        specs = (_named(tool) | {"parameters": tool["parameters"], "strict": tool["strict"]} for tool in question.tools)
        body |= _given(
            tools=[{"type": "function"} | spec for spec in specs],
            tool_choice={"type": "function", "name": question.forced} if question.forced else question.choice,
            parallel_tool_calls=False if question.one_call else None,
        )
    if question.schema is not None:
        body["text"] = {"format": {"type": "json_schema"} | format if format else {"type": "json_object"}}
    return body


def _anthropic(question: Question, target: Target) -> Json:
    def part(each: str | Media) -> Json:
        if isinstance(each, str):
            return {"type": "text", "text": each}
        inline = {"type": "base64", "media_type": each.type, "data": each.data}
        source = {"type": "url", "url": each.url} if each.url else inline
        return {"type": "image" if each.is_image else "document", "source": source}

    def blocks(message: Message) -> list[Json]:
        own = list(map(part, message.parts))
        if message.role == "tool":
            result = _given(content=own if message.media else message.text, is_error=message.is_error or None)
            return [{"type": "tool_result", "tool_use_id": message.answers.id} | result]
        uses = (
            {"type": "tool_use", "id": c.id, "name": c.name, "input": as_object(c.arguments)} for c in message.calls
        )
        return [*message.reasoning, *own, *uses]

    schema = _closed_schema(question)
    system, messages = _system_apart(question)
    _lose_strictness(question)
    if not all(map(str.strip, question.settings.get("stop", ()))):  # it refuses one that is only white space
        _cut_afterwards(question, {})
    choice: Json = {"type": {"required": "any"}.get(question.choice or "", question.choice or "auto")}
    choice |= {"type": "tool", "name": question.forced} if question.forced else {}
    choice |= {"disable_parallel_tool_use": True} if question.one_call and question.choice != "none" else {}
    return (
        {"model": target.model, "max_tokens": MAX_TOKENS}
        | question.settings_as(max_tokens="max_tokens", stop="stop_sequences")  # newer models refuse the others
        | _given(
            system=system,
            messages=_turns(messages, blocks, "assistant", "content"),
            tools=[_named(tool) | {"input_schema": tool["parameters"]} for tool in question.tools],
            tool_choice=choice if question.tools and (question.choice or question.one_call) else None,
            output_config=schema and {"format": {"type": "json_schema", "schema": schema}},
        )
    )


def _gemini(question: Question, target: Target) -> Json:
    def part(each: str | Media) -> Json:
        if isinstance(each, str):
            return {"text": each}
        if each.url:
            return {"fileData": {"mimeType": each.type, "fileUri": each.url}}
        return {"inlineData": {"mimeType": each.type, "data": each.data}}

    def blocks(message: Message) -> list[Json]:
        if message.role == "tool":
            parsed = arguments(message.text) if message.text.lstrip().startswith("{") else None
            is_object = isinstance(parsed, dict) and not message.is_error and "$ref" not in message.text
            response = parsed if is_object else {"error" if message.is_error else "output": message.text}
            return [
                {"functionResponse": {"id": message.answers.id, "name": message.answers.name, "response": response}}
            ]
        calls = (
            {"functionCall": {"id": call.id, "name": call.name, "args": as_object(call.arguments)}}
            | (call.fields if call.signed else {"thoughtSignature": UNSIGNED})
            for call in message.calls
        )
        return [*map(part, message.parts), *calls]

    # Before Gemini 3, a request with both functions and a JSON reply is refused.
    can_enforce = not (question.tools and re.search(r"gemini-[12]\b", target.model))
    if question.schema is not None and not can_enforce:
        _ask_for_json(question)
    system, messages = _system_apart(question)
    _lose_strictness(question)
    _lose_one_call(question)
    config = question.settings_as(
        temperature="temperature", top_p="topP", top_k="topK", seed="seed", stop="stopSequences",
        max_tokens="maxOutputTokens",
    )  # fmt: skip
    if question.schema is not None and can_enforce:
        config |= _given(responseMimeType="application/json", responseJsonSchema=question.schema)
    declared = [_named(tool) | {"parametersJsonSchema": tool["parameters"]} for tool in question.tools]
    mode = {"auto": "AUTO", "none": "NONE", "required": "ANY"}.get(question.choice or "")
    calling = _given(mode=mode, allowedFunctionNames=question.forced and [question.forced])
    return _given(
        systemInstruction=system and {"parts": [{"text": system}]},
        contents=_turns(list(_media_after_results(messages)), blocks, "model", "parts"),
        tools=declared and [{"functionDeclarations": declared}],
        toolConfig=declared and calling and {"functionCallingConfig": calling},
        generationConfig=config,
    )


def _converse(question: Question, target: Target) -> Json:
    documents = iter(range(1, 1 << 20))

    def part(each: str | Media) -> Json:
        if isinstance(each, str):
            return {"text": each}
        file = {"format": each.type.partition("/")[2], "source": {"bytes": _inline(each)}}
        return {"image": file} if each.is_image else {"document": file | {"name": f"document {next(documents)}"}}

    def blocks(message: Message) -> list[Json]:
        own = list(map(part, message.parts))
        if message.role == "tool":
            status = _given(status="error" if message.is_error else None)
            return [{"toolResult": {"toolUseId": message.answers.id, "content": own or [{"text": ""}]} | status}]
        uses = (
            {"toolUse": {"toolUseId": c.id, "name": c.name, "input": as_object(c.arguments)}} for c in message.calls
        )
        return [*message.reasoning, *own, *uses]

    schema = _closed_schema(question)
    system, messages = _system_apart(question)
    _lose_strictness(question)
    _lose_one_call(question)
    earlier = [{"name": call.name, "arguments": call.arguments} for message in messages for call in message.calls]
    tools = [] if question.choice == "none" else question.tools
    if earlier and not tools:  # it refuses calls in a history unless tools are offered
        if question.tools:
            raise Untranslatable("a tool choice of none, after calls", question.origins["choice"])
        tools = [tool | {"description": ""} for tool in inferred_tools(earlier)]
        question.lose("the tools that were called earlier are offered again")
    choice: Json = {"tool": {"name": question.forced}} if question.forced else {"any": {}}
    sampling = {} if "anthropic." in target.model else {"temperature": "temperature", "top_p": "topP"}
    structure = {"jsonSchema": {"name": question.schema_name, "schema": json.dumps(schema)}}
    specs = [{"toolSpec": _named(tool) | {"inputSchema": {"json": tool["parameters"]}}} for tool in tools]
    return _given(
        system=system and [{"text": system}],
        messages=_turns(messages, blocks, "assistant", "content"),
        inferenceConfig=question.settings_as(**sampling, max_tokens="maxTokens", stop="stopSequences"),
        toolConfig=specs and _given(tools=specs, toolChoice=choice if question.choice == "required" else None),
        outputConfig=schema and {"textFormat": {"type": "json_schema", "structure": structure}},
    )


def _ollama(question: Question, target: Target) -> Json:
    def written(message: Message) -> Json:
        if message.role == "tool":
            return {"role": "tool", "tool_name": message.answers.name, "content": _result_text(message)}
        if not all(media.is_image for media in message.media):
            raise Untranslatable("a PDF")
        calls = [{"function": {"name": call.name, "arguments": as_object(call.arguments)}} for call in message.calls]
        item = {"role": message.role, "content": message.text}
        item |= {key: value for fields in message.reasoning for key, value in fields.items()}
        return item | _given(images=list(map(_inline, message.media)), tool_calls=calls)

    if question.choice == "required" and question.tools:
        raise Untranslatable("a tool choice that forces a call", question.origins["choice"])
    _lose_strictness(question)
    _lose_one_call(question)
    tools = [] if question.choice == "none" else question.tools
    return _given(
        model=target.model,
        messages=list(map(written, _media_after_results(question.messages))),
        tools=[{"type": "function", "function": _named(tool) | {"parameters": tool["parameters"]}} for tool in tools],
        format=None if question.schema is None else question.schema or "json",
        options=question.settings_as(**_SAME, top_k="top_k", max_tokens="num_predict"),
    ) | {"stream": False}


WRITERS: dict[str, Callable[[Question, Target], Json]] = {
    "openai": _chat,
    "responses": _responses,
    "anthropic": _anthropic,
    "gemini": _gemini,
    "converse": _converse,
    "ollama": _ollama,
}
