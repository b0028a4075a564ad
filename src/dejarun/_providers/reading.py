"""Chooses the reader for a call. The path only suggests one: gateways serve any format at any path."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from dejarun._providers import endpoints, framing, parts
from dejarun._providers.catalog import PROVIDERS
from dejarun._providers.endpoints import compacts, counts_tokens
from dejarun._providers.formats import (
    anthropic,
    bedrock_converse,
    bedrock_invoke,
    cohere,
    embeddings,
    gemini,
    gemini_interactions,
    ollama,
    openai_chat,
    openai_responses,
    xai,
)
from dejarun._providers.history import Histories
from dejarun._providers.model_calls import is_model_call, looks_like_a_prompt
from dejarun._providers.parts import Json, Prompt, Reading, Reply, Unreadable, mapping, string

# In the order in which they are asked whether a reply is theirs.
_FORMATS: dict[str, Any] = {
    "openai": openai_chat,
    "responses": openai_responses,
    "anthropic": anthropic,
    "gemini": gemini,
    "xai": xai,
    "interactions": gemini_interactions,
    "converse": bedrock_converse,
    "cohere": cohere,
    "ollama": ollama,
    "embeddings": embeddings,
    "invoke": bedrock_invoke,
}
_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s*\{")  # how one starts
_LONG = 16 << 10  # from this size on, a request's history is worth remembering
_PROVIDER_OF_PATH = {
    "/publishers/": "vertex", "/google.cloud.aiplatform.": "vertex", "/model/": "bedrock",
    "/openai/deployments/": "azure",
}  # fmt: skip
_PROVIDER_OF_FORMAT = {
    "responses": "openai", "embeddings": "openai", "interactions": "gemini", "converse": "bedrock", "invoke": "bedrock",
}  # fmt: skip
_ANSWERS = re.compile(
    rb'"(choices|candidates|stop_reason|stopReason|done|output_text|function_call|generation_id|billed_units)"'
)


class Answered(NamedTuple):
    """A model call, as far as it is known without parsing its request.

    Attributes:
        operation: `chat`, `completion` or `embeddings`.
        format: What `read_prompt` takes the request for.
        target: For a fork's call that was translated: the `PROVIDER:NAME` that was really asked.
    """

    provider: str
    operation: str
    format: str
    reply: Reply
    target: str | None = None


def read(
    url: str, request_body: bytes, status: int | None, headers: Any, response_body: bytes | None
) -> Reading | None:
    """One HTTP exchange, with its bodies decoded, as a model call. None if it is no model call.

    Raises:
        Unreadable: It went to a model's endpoint, and is in no layout that we know.
    """
    answered = read_reply(url, lambda: request_body, status, headers, response_body)
    if answered is None:
        return None
    prompt = read_prompt(url, request_body, answered.format)
    return Reading(**vars(prompt), **vars(answered.reply), provider=answered.provider)


def read_reply(
    url: str, request_body: Callable[[], bytes], status: int | None, headers: Any, body: bytes | None, cut: bool = False
) -> Answered | None:
    """The reply's half of `read`. The request is fetched only where path and reply leave doubt.

    `cut` says that the body may stop anywhere, so that one with no whole event is an empty reply.
    """
    try:
        address = urlsplit(url)
    except ValueError:
        return None
    path, body = address.path, body or b""
    sure, likely = endpoints.names_model(path), endpoints.may_name_model(path)
    failed = status is not None and status >= 400
    if (status is not None and 300 <= status < 400) or counts_tokens(path) or compacts(path):
        return None
    if not (sure or likely or failed or _ANSWERS.search(body)):
        return None
    with _tolerating("reply"):
        try:
            events = framing.events(body)
        except (ValueError, LookupError, RecursionError):
            if sure or is_model_call(path, request_body(), None):
                raise
            return None
        name = _reply_format(events, path)
        asked = b"" if sure or (likely and name) else request_body()
        if not is_model_call(path, asked, _replies_as_model(name, asked, body, failed)):
            return None
        error = next((_error(event) for event in events if _error(event)), None)
        if name is None and not (
            failed or error or status is None or (cut and all(e.get("type") == "ping" for e in events))
        ):
            if path.endswith(":predict"):  # any model on Vertex: images, tables
                return None
            raise Unreadable(f"the reply is in no layout that dejarun knows: it starts {body[:60]!r}")
        reply: Reply = _FORMATS[name].reply(events) if name and not failed else Reply()
        if failed:
            detail = error or parts.failure(events[0] if events else body.decode(errors="replace").strip())
            kind = "" if detail["type"] in ("error", str(status)) else f" {detail['type']}"
            error = {"type": f"HTTP {status}{kind}", "message": detail["message"]}
        reply.error = reply.error or error
    named = _by_name(headers)
    if reply.usage["input_tokens"] is None or reply.usage["output_tokens"] is None:
        reply.usage |= {k: n for k, n in _counted_by_bedrock(named, events).items() if reply.usage.get(k) is None}
    hint = endpoints.format_of(path)
    name = name or (hint != "invoke" and hint) or "unknown"  # InvokeModel carries any format
    legacy = re.search(r"(?<!/chat)/completions/?$|/api/generate$", path) or name == "invoke"
    operation = "embeddings" if name == "embeddings" else "completion" if legacy else "chat"
    if really := mapping(parts.arguments(named.get(parts.ANSWERED_BY))):
        used = mapping(really.get("usage"))
        reply.model = string(really.get("model")) or None
        reply.usage = parts.usage(used.pop("input_tokens", None), used.pop("output_tokens", None), **used)
        return Answered(string(really.get("provider")), operation, name, reply, string(really.get("target")))
    return Answered(provider_of(address.netloc, path, name), operation, name, reply)


def read_fetched(body: bytes) -> Reply | None:
    """The reply that a poll gives, if it ran in the background and has now ended."""
    with suppress(Unreadable), _tolerating("reply"):
        events = framing.events(body)
        if (name := _reply_format(events, "")) in ("responses", "interactions"):
            reply: Reply = _FORMATS[name].reply(events)
            return reply if reply.finish_reason else None
    return None


def _reply_format(events: list[Json], path: str) -> str | None:
    # The last format's marks, such as a field named "text", mean nothing at another path. It covers Cohere there.
    names = [name for name in _FORMATS if name != ("cohere" if "/invoke" in path else "invoke")]
    return next((name for event in events for name in names if _FORMATS[name].recognises(event)), None)


def _replies_as_model(reply_format: str | None, asked: bytes, answer: bytes, failed: bool) -> bool | None:
    """What a reply tells of its endpoint. A failure has no layout, so there a chat in the request stands for it."""
    if reply_format:
        return not asked or b'"model' in asked or b'"model' in answer or reply_format in ("converse", "cohere")
    return (failed and b'"messages"' in asked and looks_like_a_prompt(asked)) or None


def read_prompt(url: str, body: bytes, format: str, histories: Histories | None = None) -> Prompt:
    """The request's half of `read`. Prompts read with the same `histories` share the messages that they repeat.

    Raises:
        Unreadable: The request is no JSON object.
    """

    def reader(asked: Json) -> Prompt:
        prompt: Prompt = _FORMATS[_request_format(asked, format)].prompt(asked)
        # An Azure deployment is a name that the user chose, so the body's model says more.
        prompt.requested_model = endpoints.requested_in(url, string(asked.get("model")))
        return prompt

    if not _OBJECT.match(body):
        raise Unreadable("the request is no JSON object")
    with _tolerating("request"):
        if histories and len(body) > _LONG and format != "embeddings":
            return histories.read(body, format, reader)
        return reader(parts.DECODER.decode(body.decode("utf-8-sig", "replace").lstrip()))


def _request_format(asked: Json, format: str) -> str:
    if "anthropic_version" in asked and "messages" in asked:
        return "anthropic"
    if "contents" in asked:
        return "gemini"
    if format != "unknown":
        return format
    return "converse" if "inferenceConfig" in asked else "openai" if "messages" in asked else "invoke"


@contextmanager
def _tolerating(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise Unreadable(f"the {what} is malformed ({type(error).__name__}: {error})") from error


def _error(event: Json) -> Json | None:
    if event.get("error"):
        return parts.failure(event["error"])
    return parts.failure(event) if "error" in (event.get("type"), event.get("object")) else None


def _by_name(headers: Any) -> Json:
    pairs = headers.items() if isinstance(headers, dict) else parts.listed(headers)
    return {str(pair[0]).lower(): pair[1] for pair in pairs if isinstance(pair, list | tuple) and len(pair) == 2}


def _counted_by_bedrock(headers: Json, events: list[Json]) -> Json:
    """Its count of the input leaves out what was cached."""
    metrics = mapping(events[-1].get("amazon-bedrock-invocationMetrics") if events else None)
    fresh, output, read, written = (
        metrics.get(
            parts.camel(f"{kind}_token_count"), headers.get(f"x-amzn-bedrock-{kind}-token-count".replace("_", "-"))
        )
        for kind in ("input", "output", "cache_read_input", "cache_write_input")
    )
    return parts.usage(parts.total(fresh, read, written), output, cache_read_tokens=read, cache_write_tokens=written)


def provider_of(host: str, path: str, format: str) -> str:
    """From the host where it is a known one, else from the path or the format."""
    if known := next((name for name, each in PROVIDERS.items() for mark in each.marks if mark in host), None):
        return known
    if known := next((name for part, name in _PROVIDER_OF_PATH.items() if part in path), None):
        return known
    if format == "embeddings" and not path.endswith("/embeddings"):
        return "ollama" if "/api/" in path else "gemini"
    return _PROVIDER_OF_FORMAT.get(format, format)
