"""Turns a recorded model step into a request that asks the same again, and changes nothing at the provider."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import parse_qs, quote, urlsplit

from dejarun._analysis import ModelStep
from dejarun._errors import DejarunError
from dejarun._experiments.resample import routes
from dejarun._providers import hosted_tools, rewrite, write_request
from dejarun._providers.endpoints import format_of
from dejarun._providers.parts import Json, listed, mapping, string

_KEPT_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")
_KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
_ENDING = re.compile(
    r"/(chat/completions|completions|responses|v1/messages|api/chat|api/generate|interactions|converse|converse-stream)/?$"
    r"|(?::|%3A)((?:streamG|g)enerateContent)$"
)


class CannotAsk(Exception):
    """A step that is left out. The message says why."""


class Options(NamedTuple):
    model: str | None
    base_url: str | None
    environment: Mapping[str, str]


class Question(NamedTuple):
    """One request.

    Attributes:
        notes: How it departs from the recorded one.
        is_pinned: Whether `model` is the recorded snapshot, and not the caller's choice.
    """

    url: str
    headers: dict[str, str]
    body: bytes
    key: str
    model: str
    is_pinned: bool
    notes: list[str]


class _Draft(NamedTuple):
    kind: str
    path: str
    body: Json
    recorded: str  # the URL that it went to
    notes: list[str]


def question(step: ModelStep, guessed_tools: list[Json], options: Options) -> Question:
    """Raises `CannotAsk`, or `DejarunError` for what the caller has to supply."""
    # SDKs let go of a stream at its last event, which leaves the step partial and the reply whole.
    if not (step.text or step.tool_calls) or (step.partial and not step.finish_reason):
        raise CannotAsk("the tape does not hold the whole reply")
    request = step.request
    url, body = string(request.get("url")), request.get("body")
    pin = rewrite.pinned(step.requested_model, step.model, url) if url or step.provider != "azure" else None
    model = options.model or pin or step.requested_model or step.model or ""
    ending = _ENDING.search(urlsplit(url).path) if url.startswith("http") else None
    if ending and isinstance(body, dict) and not _continues_thread(step, body):
        if options.model and not options.base_url:
            rewrite.check_model(url, step.provider, model, step.requested_model)
        draft = _as_recorded(step, url, ending[1] or ending[2], body, model, options)
    else:
        draft = _rebuilt(step, guessed_tools, model, options)
    if removed := hosted_tools.remove(draft.body):
        draft.notes.append(f"Tools that the provider would run were taken out ({', '.join(removed)}).")
    if left := sorted({names[-1] for names in hosted_tools.acting(draft.body)}):
        raise CannotAsk(f"the provider may run tools that act, and that cannot be taken out ({', '.join(left)})")
    taped = {str(pair[0]).lower(): str(pair[1]) for pair in listed(request.get("headers")) if len(listed(pair)) == 2}
    had_key = not taped.keys().isdisjoint(_KEY_HEADERS)
    route = routes.route(draft.kind, draft.recorded, had_key, options.base_url, options.environment)
    headers = {"content-type": "application/json"}
    headers |= {"anthropic-version": "2023-06-01"} if draft.kind == "anthropic" else {}
    headers |= {name: taped[name] for name in _KEPT_HEADERS if re.fullmatch(r"[ -~]+", taped.get(name, ""))}
    content, is_pinned = json.dumps(draft.body).encode(), not options.model and model in (pin, step.model)
    return Question(route.base + draft.path, headers | route.headers, content, route.key, model, is_pinned, draft.notes)


def _continues_thread(step: ModelStep, body: Json) -> bool:
    """A stored thread would grow with each trial, and keeps the tools of its first turn."""
    if not mapping(body.get("thread")).get("previous_message_id"):
        return False
    _whole_messages(step)
    return True


def _as_recorded(step: ModelStep, url: str, ending: str, body: Json, model: str, options: Options) -> _Draft:
    """The path is made anew, so that a tape cannot aim the caller's key at another part of an API."""
    address, notes = urlsplit(url), list[str]()
    kind, path, name = format_of(address.path) or "openai", f"/{ending}", quote(model.removeprefix("models/"), safe="")
    if kind == "gemini":
        path = f"/v1beta/models/{name}:{ending}" + ("?alt=sse" if ending.startswith("stream") else "")
    elif kind == "interactions":
        kind, path = "gemini", "/v1beta/interactions"
        body |= {"model": model, "store": False}
    elif kind == "converse":
        path = f"/model/{name}/{ending}"
    elif model:
        body["model"] = model
    if kind == "responses":
        kind, notes = "openai", _make_stateless(step, body)
    for key in ("n", "background"):  # only the first choice is judged, and it is waited for
        body.pop(key, None)
    if body.get("store"):
        body["store"] = False
    if step.provider == "azure" and kind == "openai" and "/v1" not in (options.base_url or ""):
        deployment = re.search(r"/deployments/([\w-][\w.-]*)/", address.path)
        version = parse_qs(address.query).get("api-version")
        prefix = f"/deployments/{name if options.model else deployment[1]}" if deployment else "" if version else "/v1"
        kind, path = "azure", f"/openai{prefix}{path}" + (f"?api-version={quote(version[0])}" if version else "")
    return _Draft(kind, path, body, url, notes)


def _make_stateless(step: ModelStep, body: Json) -> list[str]:
    """A stored reply may have expired, and a stored conversation would grow with each trial."""
    body["store"] = False
    if not any([body.pop(key, None) for key in ("previous_response_id", "conversation")]):  # noqa: C419
        return []
    messages = _whole_messages(step)
    _refuse_attachments(messages)
    body["input"] = write_request.responses_input(messages[bool(body.get("instructions")) :])
    return ["Turns that the provider had stored were sent from the tape, without their reasoning."]


def _whole_messages(step: ModelStep) -> list[Json]:
    messages = step.messages
    if step.warning:
        raise CannotAsk("it continues a conversation that is not on the tape")
    return messages


def _refuse_attachments(messages: list[Json]) -> None:
    if any(message.get("attachments") for message in messages):
        raise CannotAsk("its prompt has to be rebuilt, and holds an image or a file")


def _rebuilt(step: ModelStep, guessed_tools: list[Json], model: str, options: Options) -> _Draft:
    messages, notes = step.messages, ["The requests were rebuilt from the messages on the tape."]
    if not any(message.get("role") != "system" for message in messages):
        raise CannotAsk("the tape does not hold its prompt")
    _refuse_attachments(messages)
    if not model:
        raise DejarunError("the tape does not say which model answered. Name one with --model.")
    if not step.tools and guessed_tools:
        notes.append("The tape has no tool schemas, so they were inferred from the calls on it, without descriptions.")
    maker = rewrite.family_of(model)
    provider = maker if options.model or not step.provider else step.provider.partition(".")[0].lower()
    url = string(step.request.get("url"))
    recorded, tools = url or routes.home_of(provider or ""), step.tools or guessed_tools
    # A gateway that is named by a /v1 address serves Claude in OpenAI's format too.
    on_gateway = re.search(r"(?<!anthropic\.com)/v1/?$", options.base_url or "") and step.provider != "anthropic"
    if maker == "anthropic" and not on_gateway:
        body = write_request.anthropic(messages, tools, step.params)
        return _Draft("anthropic", "/v1/messages", {"model": model} | body, recorded, notes)
    body = write_request.chat(messages, tools, step.params)
    return _Draft("openai", "/chat/completions", {"model": model} | body, recorded, notes)
