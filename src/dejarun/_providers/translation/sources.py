"""Reads what a program asks, in any format that dejarun knows, into a question."""

import hashlib
import json
import mimetypes
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

from dejarun._providers import reading
from dejarun._providers.endpoints import format_of
from dejarun._providers.parts import Json, Unreadable, as_text, first, mapping, objects, snake, string
from dejarun._providers.translation import options, schemas
from dejarun._providers.translation.neutral import Call, Media, Memory, Message, Question, Untranslatable

_FUNCTIONS = ("function", "function_declarations", "tool_spec", "cache_point")
_SPECS = ("function", "toolSpec")
_MAGIC = {"/9j/": "image/jpeg", "R0lG": "image/gif", "UklG": "image/webp", "JVBE": "application/pdf"}
_NOTES = {
    "cache_control": "cache marks are left out",
    "cachePoint": "cache marks are left out",
    "citations": "citations are left out",
}


def format_of_source(url: str) -> str:
    """The format of a model request. Raises `Untranslatable` unless it is a chat over HTTP."""
    address = urlsplit(url)
    path, format = unquote(address.path).rstrip("/"), format_of(address.path)
    if not address.scheme.startswith("http"):
        raise Untranslatable(f"a model call over {'gRPC' if address.scheme == 'grpc' else 'a WebSocket'}")
    if format == "invoke" and "anthropic." in path:
        return "anthropic"
    if format == "embeddings":
        raise Untranslatable("a request for embeddings")
    if path.endswith("/completions") and not path.endswith("/chat/completions"):
        raise Untranslatable("a text completion")
    if format is None or format == "invoke":
        raise Untranslatable(f"the format of {path}")
    return format


def of_request(url: str, body: Json, memory: Memory) -> Question:
    """The question of a request's body."""
    format = format_of_source(url)
    if "messages" not in body and format == "anthropic":
        raise Untranslatable("a text completion")
    if body.get("functions"):
        raise Untranslatable("the old parameter functions")
    specs = [*objects(body.get("tools")), *objects(mapping(body.get("toolConfig")).get("tools"))]
    for kind in (kind for spec in specs for kind in _other_kinds(spec, format)):
        raise Untranslatable(f"the {kind} tool", "toolConfig" if format == "converse" else "tools")
    try:
        prompt = reading.read_prompt(url, json.dumps(_a_block_each(body)).encode(), format)
    except Unreadable as error:
        raise Untranslatable(f"a request that dejarun cannot read ({error})") from None
    if prompt.continues:
        raise Untranslatable("a conversation whose earlier turns the provider keeps")
    strict = {spec.get("name") for each in specs if (spec := mapping(first(each, *_SPECS)) or each).get("strict")}
    tools: list[Json] = [tool | {"strict": tool["name"] in strict} for tool in prompt.tools]
    if any("parameter_definitions" in spec for spec in specs):
        tools = [tool | {"parameters": schemas.of_definitions(tool["parameters"])} for tool in tools]
    question = of_prompt(prompt.messages, tools, prompt.params, memory, refuses_unknown=True)
    last = question.messages[-1]
    is_begun = format in ("anthropic", "converse") or any(each.get("prefix") for each in objects(body.get("messages")))
    if last.role == "assistant" and is_begun:
        raise Untranslatable("a reply that the prompt begins for the model (a prefill)")
    text = json.dumps(body)
    for key, sentence in _NOTES.items():
        if re.search(rf'(?<!\\)"{key}": (?!null|\[\])', text):
            question.lose(sentence)
    return question


def _other_kinds(tool: Json, format: str) -> list[str]:
    """The kinds that a request's tool has, other than a function with a schema."""
    if format in ("gemini", "converse"):
        return [kind for kind, spec in tool.items() if snake(kind) not in _FUNCTIONS and spec is not None]
    kind = string(tool.get("type")) or "function"
    return [] if kind == "function" or (kind == "custom" and format == "anthropic") else [kind]


def _a_block_each(body: Json) -> Json:
    """The body with a user's message for each block, since the readers part a message's text from its images."""

    def split(item: Any) -> list[Any]:
        key = "parts" if "parts" in mapping(item) else "content"
        is_a_users = isinstance(mapping(item).get(key), list) and item.get("role", "user") == "user"
        return [item | {key: [block]} for block in item[key]] if is_a_users and "id" not in item else [item]

    histories = (key for key in ("messages", "contents", "input") if isinstance(body.get(key), list))
    return body | {key: [piece for item in body[key] for piece in split(item)] for key in histories}


def of_prompt(messages: list[Json], tools: list[Json], params: Json, memory: Memory, refuses_unknown: bool) -> Question:
    """The question of a model step's normalised messages, tools and parameters."""
    question = Question()
    for tool in tools:
        schema = {"type": "object", "properties": {}} | schemas.standard(tool.get("parameters"))
        named = {"name": string(tool.get("name")), "description": string(tool.get("description"))}
        question.tools.append(named | {"parameters": schema, "strict": bool(tool.get("strict"))})
    options.read(params, question, refuses_unknown)
    for message in _linked(messages, question, memory):
        last = question.messages[-1] if question.messages else None
        if last and last.role == message.role == "user":
            last.parts += message.parts
        elif message.parts or message.calls or message.role == "tool":
            question.messages.append(message)
    if not question.messages:
        raise Untranslatable("a request with no prompt")
    return question


def _linked(messages: list[Json], question: Question, memory: Memory) -> Iterator[Message]:
    """The messages, with each call's result right after its turn, in the order of the calls. Providers insist on it."""
    waiting: list[tuple[Any, Message]] = []  # with the id that the program knows
    results: list[Message] = []
    held: list[Message] = []
    ids: set[str] = set()
    turn = Message("assistant")
    for place, given in enumerate([*messages, {"role": "assistant"}]):
        message = _message(given, question)
        if message.role == "tool" and waiting:
            by_id = (each for each in waiting if each[0] and each[0] == given.get("tool_call_id"))
            by_name = (each for each in waiting if each[1].answers.name == given.get("name"))
            waiting.remove(found := next(by_id, None) or next(by_name, waiting[0]))
            found[1].parts, found[1].is_error = message.parts, bool(given.get("is_error"))
            continue
        calls = objects(given.get("tool_calls"))
        if message.role == "assistant" and results and len(waiting) == len(results) and calls and not held:
            turn.parts += message.parts  # one reply that is resent as several messages
        elif message.role == "assistant":
            yield from (*results, *held)
            waiting, results, held, turn = [], [], [], message
        else:
            message.role = "system" if message.role == "system" else "user"
            held.append(message)
            continue
        for index, call in enumerate(calls):
            signed, id = memory.recall(call), string(call.get("id"))
            if signed and signed.id and signed.id not in ids:
                id = signed.id
            elif id in ids or not re.fullmatch(r"[\w-]{1,40}", id, re.ASCII):
                id = hashlib.sha256(f"{place} {index}".encode()).hexdigest()[:9]
            ids.add(id)
            turn.calls.append(made := Call(id, string(call.get("name")), call.get("arguments", {}), signed))
            results.append(Message("tool", answers=made))
            waiting.append((call.get("id"), results[-1]))
        if turn is message:
            yield message


def _message(given: Json, question: Question) -> Message:
    text, role = as_text(given.get("content")), string(given.get("role"))
    message = Message(role, [text] if text.strip() else [])
    if given.get("reasoning"):
        question.lose("the reasoning of earlier turns is left out")
    if given.get("name") and role != "tool":
        question.lose("the names of the speakers are left out")
    for block in objects(given.get("attachments")):
        part = _attachment(block)
        if isinstance(part, Media) and role not in ("user", "tool"):
            raise Untranslatable(f"an image or a file in a message of the role {role}")
        message.parts.append(part)
    return message


def _attachment(block: Json) -> str | Media:
    """Raises `Untranslatable` for any but text, an image or a PDF that the request holds or gives the URL of."""
    kind = snake(string(block.get("type")) or next(iter(block), "empty"))
    if kind not in ("image", "image_url", "input_image", "file", "input_file", "document", "inline_data", "file_data"):
        raise Untranslatable(f"a block of the type {kind}")
    fields: Json = {}  # each format nests the same few under other names
    nested = [block]
    while nested:
        for key, value in nested.pop().items():
            if isinstance(value, dict):
                nested.append(value)
            if value is not None and (key == "data" or not isinstance(value, dict)):
                fields[snake(key)] = value
    is_text = kind == "document" and (fields.get("type") == "text" or "document" in block)
    if is_text and (text := first(fields, "data", "text")):
        return as_text(text)
    given = string(
        first(fields, "data", "bytes", "file_data", "image", "url", "image_url", "file_url", "file_uri", "uri")
    )
    type = string(first(fields, "media_type", "mime_type"))
    if ending := string(fields.get("format")):
        type = type or mimetypes.guess_type(f"file.{ending}")[0] or (f"image/{ending}" if kind == "image" else ending)
    if inline := re.match(r"data:([^;,]*)[^,]*;base64,", given):
        type, given = inline[1], given[inline.end() :]
    is_url = bool(re.match(r"https?://(?!generativelanguage\.googleapis\.com/)", given))
    if not given or (":" in given and not is_url):
        raise Untranslatable("an image or a file that the provider keeps")
    guessed = mimetypes.guess_type(urlsplit(given).path)[0] if is_url else _MAGIC.get(given[:4])
    type = type or guessed or ("image/png" if "image" in kind else "application/pdf" if kind == "document" else kind)
    if not type.startswith("image/") and type != "application/pdf":
        raise Untranslatable(f"a file of the type {type}")
    if is_url:
        return Media(type, url=given)
    data = given.replace("-", "+").replace("_", "/")  # Google's SDK uses the alphabet for URLs
    return Media(type, data + "=" * (-len(data) % 4))
