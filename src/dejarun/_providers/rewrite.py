"""Changes a request's model and parameters, within its wire format."""

import json
import re
import shlex
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from dejarun._errors import DejarunError
from dejarun._providers import parts
from dejarun._providers.endpoints import compacts, counts_tokens, format_of, model_in, model_span, requested_in
from dejarun._providers.parts import UNSIGNED, Json, string
from dejarun._redaction import http

_OF_THE_OLD_BODY = ("content-length", "content-encoding", "content-md5", "transfer-encoding")
_GEMINI_TOP = (
    "tools", "toolConfig", "safetySettings", "systemInstruction", "cachedContent", "generationConfig", "labels",
    "serviceTier", "store", "cacheControl",
)  # fmt: skip
_INTERACTIONS_INNER = ("temperature", "top_p", "seed", "max_output_tokens", "stop_sequences", "tool_choice")
_CONVERSE_INNER = ("temperature", "topP", "maxTokens", "stopSequences")
_CONVERSE_TOP = ("system", "serviceTier", "requestMetadata", "promptVariables", "additionalModelResponseFieldPaths")
_OLLAMA_TOP = (
    "format", "think", "keep_alive", "tools", "options", "system", "raw", "template", "logprobs", "top_logprobs",
    "stream", "suffix", "context", "width", "height", "steps",
)  # fmt: skip
_SYNONYMS = {
    "gemini": {"max_tokens": "maxOutputTokens", "stop": "stopSequences"},
    "interactions": {"max_tokens": "max_output_tokens", "stop": "stop_sequences"},
    "anthropic": {"stop": "stop_sequences"},
    "cohere": {"stop": "stop_sequences", "top_p": "p", "top_k": "k"},
    "converse": {"stop": "stopSequences"},
    "ollama": {"max_tokens": "num_predict"},
    "responses": {"max_tokens": "max_output_tokens"},
}
_FAMILIES = {"openai": r"(chat)?gpt-(?!oss)|o\d(-|$)", "anthropic": r"claude-", "gemini": r"gemini-"}
_TITLES = {"openai": "OpenAI", "anthropic": "Anthropic", "gemini": "Gemini"}
_OWN_HOSTS = ("api.openai.com", "api.anthropic.com", "generativelanguage.googleapis.com")
# These take names of their own, though a reply names the maker's snapshot.
_OWN_NAMES = re.compile(
    r"/deployments/|\.azure(-api)?\.|/openai/(v1/|responses)|/publishers/anthropic/|/model/|bedrock"
)
# So do Azure behind any address, and the gateways that put their own names before it. Their replies give them away.
_HEADERS_OF_GATEWAYS = re.compile(
    r"apim-request-id|azureml-.*|x-ms-(region|deployment-name)|x-litellm-.*", re.IGNORECASE
)
_OF_SOMETHING_ELSE = re.compile(
    rb"(unknown\W|_)parameter|\"param\":\s*\"(?!model)|\b(parameter|argument|field|property)\b"
    rb"|(deprecated|supported|available|allowed|accepted) (for|with|on|by|in) (\w+ ){0,2}models?\b",
    re.IGNORECASE,
)
_UNKNOWN = re.compile(
    rb"not.?found|(not|n't) exist|deprecat|decommission|retired|no longer|unknown|end of its life|no such"
    rb"|invalid.model|not a valid model|identifier is invalid|(not allowed to|not have) access",
    re.IGNORECASE,
)


def json_body(request: Json) -> Json | None:
    """The body of a tape's HTTP request, if it is a JSON object."""
    try:
        body = json.loads(http.decode_body(request["headers"], request["body"]))
    except (ValueError, RecursionError):
        return None
    return body if isinstance(body, dict) else None


def requested_model(request: Json) -> str | None:
    """The model that a tape's HTTP request names, in its body or else in its URL."""
    return requested_in(request["url"], string((json_body(request) or {}).get("model")))


def rewrite(request: Json, model: str | None, params: Json) -> Json | None:
    """The request with another model and parameters, or None if that changes nothing.

    A parameter of None is removed. Calls that generate nothing, such as embeddings, are left as they are.
    """
    address = urlsplit(request["url"])
    format, before, body = format_of(address.path), json_body(request), json_body(request)
    if body is None or format == "embeddings":
        return None
    if counts_tokens(address.path) or compacts(address.path):  # these take a model, and no parameters
        if "count-tokens:" in unquote(address.path):  # Vertex names the service in the model's place
            return with_body(request, body | {"model": model}) if model else None
        params = {}
        if model and "model" in (inner := parts.mapping(body.get("generateContentRequest"))):
            inner["model"] = f"models/{model.removeprefix('models/')}"
    url, headers = request["url"], request["headers"]
    if model:
        span = model_span(path := address.path)
        if span and model_in(url) != model:
            name = quote(model.removeprefix("models/"), safe="@")
            url = address._replace(path=path[: span.start] + name + path[span.stop :]).geturl()
        if address.scheme == "grpc" and path.startswith("/google."):  # the name of a resource
            body["model"] = f"{str(body.get('model')).rpartition('/')[0]}/{model.rpartition('/')[2]}"
            routing = f"model={quote(body['model'])}"
            headers = [[name, routing if name == "x-goog-request-params" else value] for name, value in headers]
        elif "model" in body or not span:
            body["model"] = model
    for name, value in params.items():
        set_param(format, body, name, value)
    if body == before:
        return None if url == request["url"] else request | {"url": url}
    return with_body(request | {"url": url, "headers": headers}, body)


def with_body(request: Json, body: Json) -> Json:
    """A tape's HTTP request with another body."""
    content, headers = json.dumps(body, separators=(",", ":")).encode(), request["headers"]
    if not request["url"].startswith("grpc:"):  # whose messages state their own length
        kept = (pair for pair in headers if pair[0].lower() not in _OF_THE_OLD_BODY)
        headers = [*kept, ["Content-Length", str(len(content))]]
    return request | {"headers": headers, "body": content}


def set_param(format: str | None, body: Json, name: str, value: object) -> None:
    """Set a parameter where the format keeps it. None removes it."""
    _set(body, _place(format, body, name), value)


def _place(format: str | None, body: Json, name: str) -> list[str]:
    """The keys that lead to a parameter. A name with dots gives them outright."""
    if "." in name:
        return name.split(".")
    name = _SYNONYMS.get(format or "", {}).get(name, name)
    camel = parts.camel(name)
    if format == "gemini":
        if camel in _GEMINI_TOP:
            return [name if name in body else camel]
        config = "generation_config" if "generation_config" in body else "generationConfig"
        return [config, name if name in (body.get(config) or ()) else camel]
    if format == "xai":
        return [camel]
    if format == "converse":
        if camel in _CONVERSE_INNER:
            return ["inferenceConfig", camel]
        if camel == "toolChoice":
            return ["toolConfig", camel]
        is_top = camel in body or camel in _CONVERSE_TOP or camel.endswith(("Config", "Fields"))
        return [camel] if is_top else ["additionalModelRequestFields", name]
    if format == "interactions" and (name in _INTERACTIONS_INNER or name.startswith("thinking_")):
        return ["generation_config", name]
    if format == "ollama" and name not in _OLLAMA_TOP:
        return ["options", name]
    if format == "invoke":
        for config in ("textGenerationConfig", "inferenceConfig"):
            if config in body:
                return [config, camel]
    return ["max_completion_tokens" if name == "max_tokens" and "max_completion_tokens" in body else name]


def _set(body: Json, keys: list[str], value: object) -> None:
    for key in keys[:-1]:
        if not isinstance(body.get(key), dict):
            if value is None:
                return
            body[key] = {}
        body = body[key]
    if value is None:
        body.pop(keys[-1], None)
    else:
        body[keys[-1]] = value


def stand_ins(model: str) -> tuple[Json, Json]:
    """What a turn with calls that the model did not make needs in OpenAI's chat format: its fields, and each call's."""
    of_turn = {"reasoning_content": " "} if re.match(r"deepseek-(reasoner|v[4-9])|kimi-", model) else {}
    return of_turn, {"extra_content": {"google": {"thought_signature": UNSIGNED}}} if "gemini" in model else {}


def pinned(requested: str | None, snapshot: str | None, url: str = "", headers: Any = None) -> str | None:
    """The snapshot to ask for in place of an alias. None if the reply's name is not one that can be requested.

    Args:
        headers: Those of the recorded reply.
    """
    if not requested or not snapshot or requested == snapshot or _OWN_NAMES.search(url):
        return None
    if any(
        _HEADERS_OF_GATEWAYS.fullmatch(str(name)) for pair in parts.listed(headers) for name in parts.listed(pair)[:1]
    ):
        return None
    if snapshot.lower().endswith((".gguf", ".bin", ".safetensors")):
        return None
    stem = re.sub(r"-(latest|0)$", "", requested)
    same_family = requested.endswith("-latest") and snapshot.startswith(requested.partition("-")[0] + "-")
    return snapshot if same_family or snapshot.startswith(f"{stem}-") else None


def is_unknown_model(status: int | None, body: bytes) -> bool:
    """Whether a reply says that the provider does not offer the model."""
    if status not in (400, 401, 403, 404, 410, 422) or not re.search(rb"(?i)model|deployment", body):
        return False
    return (status in (404, 410) or bool(_UNKNOWN.search(body))) and not _OF_SOMETHING_ELSE.search(body)


def family_of(model: str | None) -> str | None:
    """The wire format of the model's maker, if its name plainly tells."""
    return next((name for name, pattern in _FAMILIES.items() if re.match(pattern, (model or "").lower())), None)


def check_model(url: str, provider: str | None, model: str, recorded: str | None = None) -> None:
    """Raises `DejarunError` if `model` plainly belongs to another wire format than the call to `url`.

    Args:
        recorded: The model that the call asked for. One of another maker shows a gateway, which takes any name.
    """
    address = urlsplit(url)
    format = format_of(address.path)
    own = {"responses": "openai", "interactions": "gemini"}.get(format or "", format)
    wanted = family_of(model)
    if wanted is None or own not in _FAMILIES or wanted == own or provider not in (own, "vertex"):
        return
    if address.hostname in _OWN_HOSTS or recorded is None or family_of(recorded) == own:
        raise DejarunError(
            f"{model} is a model of {_TITLES[wanted]}'s, and this tape's calls are in {_TITLES[own]}'s wire format. "
            f"To have them translated, name the provider: --model {shlex.quote(f'{wanted}:{model}')}"
        )
