"""Turns a recorded model step into a request that asks the same again, and changes nothing at the provider."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import parse_qs, quote, urlsplit

from dejarun._analysis import ModelStep, Tape, labels
from dejarun._errors import DejarunError
from dejarun._experiments.resample import routes, stored_turns
from dejarun._experiments.resample.question import Question
from dejarun._experiments.resample.stored_turns import CannotAsk
from dejarun._providers import hosted_tools, rewrite, translation, write_request
from dejarun._providers.catalog import PROVIDERS
from dejarun._providers.endpoints import format_of
from dejarun._providers.parts import Json, listed, objects, string
from dejarun._redaction.redactor import neutral

__all__ = ["Options", "Question", "Questions"]

_KEPT_HEADERS = (
    "anthropic-version", "anthropic-beta", "anthropic-workspace-id", "anthropic-user-profile-id", "openai-beta",
    "openai-organization", "openai-project",
)  # fmt: skip
_KEY_HEADERS = ("x-api-key", "api-key", "x-goog-api-key", "authorization")
_ENDING = re.compile(
    r"/(chat/completions|completions|responses|v1/messages|api/chat|api/generate|v[12]/chat|interactions"
    r"|converse|converse-stream)/?$|(?::|%3A)((?:streamG|g)enerateContent)$"
)


class Options(NamedTuple):
    model: str | None
    base_url: str | None
    environment: Mapping[str, str]
    params: Mapping[str, object] = {}


class _Draft(NamedTuple):
    kind: str
    path: str
    body: Json
    recorded: str  # the URL that it went to
    notes: list[str]


class Questions:
    """Makes the questions of one tape."""

    def __init__(self, tape: Tape, options: Options) -> None:
        self._tape, self._options, self._guessed_tools = tape, options, list[Json]()
        if "imported" in tape.header and not any(decision.step.tools for decision in tape.decisions):
            earlier = (message for decision in tape.decisions[-1:] for message in decision.step.messages)
            calls = [call for message in earlier for call in objects(message.get("tool_calls"))]
            calls += (call for decision in tape.decisions for call in decision.tool_calls)
            self._guessed_tools = write_request.inferred_tools(calls)

    def of(self, step: ModelStep) -> Question:
        """Raises `CannotAsk`, or `DejarunError` for what the caller has to supply."""
        try:
            return _question(self._tape, step, self._guessed_tools, self._options)
        except DejarunError as error:
            raise DejarunError(f"cannot ask step {step.n} of {labels.path(self._tape.path)} again: {error}") from None


def _question(tape: Tape, step: ModelStep, guessed_tools: list[Json], options: Options) -> Question:
    # SDKs let go of a stream at its last event, which leaves the step partial and the reply whole.
    if not (step.text or step.tool_calls) or (step.partial and not step.finish_reason):
        raise CannotAsk("the tape does not hold the whole reply")
    request = step.request
    url, body = string(request.get("url")), request.get("body")
    ending = _ENDING.search(urlsplit(url).path) if url.startswith("http") else None
    params = {**step._rewritten.get("params", {}), **options.params}
    if target := _target(step, options):
        environment = _with_base(target, options)
        if not (ending and target.serves(url, environment)):
            return _translated(tape, step, guessed_tools, target, environment, params)
        options = options._replace(model=target.model)
    pin = None
    if url or step.provider != "azure":
        pin = rewrite.pinned(step.requested_model, step.model, url, step._head().get("headers"))
    model = options.model or pin or step.requested_model or step.model or ""
    if ending and isinstance(body, dict):
        if options.model and not (options.base_url or target):
            rewrite.check_model(url, step.provider, model, step.requested_model)
        notes = stored_turns.write_out(tape, step, body)
        draft = _as_recorded(step, url, ending[1] or ending[2], body, model, options)._replace(notes=notes)
    else:
        draft = _rebuilt(step, guessed_tools, model, options)
    for name, value in params.items():
        rewrite.set_param(format_of(draft.path.partition("?")[0]), draft.body, name, value)
    notes = draft.notes + _remove_hosted_tools(draft.body)
    taped = {str(pair[0]).lower(): str(pair[1]) for pair in listed(request.get("headers")) if len(listed(pair)) == 2}
    key_header = next((name for name in _KEY_HEADERS if name in taped), "")
    route = routes.route(draft.kind, draft.recorded, key_header, options.base_url, options.environment)
    headers = {"content-type": "application/json"}
    headers |= {"anthropic-version": "2023-06-01"} if draft.kind == "anthropic" else {}
    headers |= {name: taped[name] for name in _KEPT_HEADERS if _can_be_sent(taped.get(name, ""))}
    return Question(
        route.base + draft.path, headers | route.headers, json.dumps(draft.body).encode(), route.key, model,
        is_pinned=not options.model and model in (pin, step.model), notes=tuple(notes), signer=route.signer,
        provider=step.provider.partition(".")[0], alias=None if options.model else step.requested_model,
        reply_tokens=step.expected_usage["output_tokens"], prompt_tokens=step.usage.get("input_tokens"),
        answers_as=None if options.model else step.model,
    )  # fmt: skip


def _can_be_sent(value: str) -> bool:
    return bool(re.fullmatch(r"[ -~]+", value)) and "REDACTED" not in neutral(value)


def _remove_hosted_tools(body: Json) -> list[str]:
    """Take out the tools that the provider would run, and return a note if there were any."""
    removed = hosted_tools.remove(body)
    if left := sorted({names[-1] for names in hosted_tools.acting(body)}):
        raise CannotAsk(f"the provider may run tools that act, and that cannot be taken out ({', '.join(left)})")
    return [f"Tools that the provider would run were taken out ({', '.join(removed)})."] * bool(removed)


def _target(step: ModelStep, options: Options) -> translation.Target | None:
    """The provider that `--model` names. Without that flag, the one that a fork had this call translated for."""
    if options.model:
        return translation.parse(options.model, step.provider == "ollama" or ":" in (step.requested_model or ""))
    return translation.parse(step.translated_to or "")


def _with_base(target: translation.Target, options: Options) -> Mapping[str, str]:
    """The environment, with `--base-url` as the target's address."""
    if not (base := options.base_url):
        return options.environment
    if (owner := routes.key_owner(target.provider, base, options.environment)) != target.provider:
        raise DejarunError(
            f"--base-url is a host of {owner}, and a key of {target.provider} is not sent there. "
            f"Write --model {owner}:{target.model}."
        )
    variable = next(iter(PROVIDERS[target.provider].bases), f"{target.provider.upper()}_BASE_URL")
    is_bare = target.provider == "openai" and not urlsplit(base).path.strip("/")
    return {**options.environment, variable: f"{base.rstrip('/')}/v1" if is_bare else base}


def _translated(
    tape: Tape,
    step: ModelStep,
    guessed_tools: list[Json],
    target: translation.Target,
    environment: Mapping[str, str],
    params: Json,
) -> Question:
    request = step.request
    if string(request.get("url")).startswith("http") and isinstance(body := request.get("body"), dict):
        notes = stored_turns.write_out(tape, step, body) + _remove_hosted_tools(body)
        asking = translation.translate(request, target, environment, params)
    else:
        messages, tools, notes = _prompt_of(step, guessed_tools)
        asking = translation.translate_prompt(messages, tools, step.params, target, environment, params)
    asked = Question.of_translated(asking, step.expected_usage["output_tokens"])
    return asked._replace(notes=(*notes, *asked.notes), prompt_tokens=step.usage.get("input_tokens"))


def _as_recorded(step: ModelStep, url: str, ending: str, body: Json, model: str, options: Options) -> _Draft:
    """The path is made anew, so that a tape cannot aim the caller's key at another part of an API."""
    address = urlsplit(url)
    kind, path, name = format_of(address.path) or "openai", f"/{ending}", quote(model.removeprefix("models/"), safe="")
    edition = re.search(r"/v1(alpha|beta\d?)?(?=/(models|interactions))", address.path)
    google = edition[0] if edition else "/v1beta"
    if kind == "gemini":
        path = f"{google}/models/{name}:{ending}" + ("?alt=sse" if ending.startswith("stream") else "")
    elif kind == "interactions":
        kind, path = "gemini", f"{google}/interactions"
        body |= {"model": model, "store": False}
    elif kind == "converse":
        path = f"/model/{name}/{ending}"
    elif model:
        body["model"] = model
    if kind == "responses":
        kind, body["store"] = "openai", False
    for key in ("n", "background"):  # only the first choice is judged, and it is waited for
        body.pop(key, None)
    if body.get("store"):
        body["store"] = False
    if step.provider == "azure" and kind == "openai" and "/v1" not in (options.base_url or ""):
        deployment = re.search(r"/deployments/([\w-][\w.-]*)/", address.path)
        version = parse_qs(address.query).get("api-version")
        prefix = f"/deployments/{name if options.model else deployment[1]}" if deployment else "" if version else "/v1"
        kind, path = "azure", f"/openai{prefix}{path}" + (f"?api-version={quote(version[0])}" if version else "")
    return _Draft(kind, path, body, url, [])


def _prompt_of(step: ModelStep, guessed_tools: list[Json]) -> tuple[list[Json], list[Json], list[str]]:
    """The messages and tools of a step whose own request cannot be used, and notes that say so."""
    messages, notes = step.messages, ["The requests were rebuilt from the messages on the tape."]
    if not any(message.get("role") != "system" for message in messages):
        raise CannotAsk("the tape does not hold its prompt")
    if step.warning:
        raise CannotAsk(stored_turns.NOT_ON_THE_TAPE)
    if not step.tools and guessed_tools:
        notes.append("The tape has no tool schemas, so they were inferred from the calls on it, without descriptions.")
    return messages, step.tools or guessed_tools, notes


def _rebuilt(step: ModelStep, guessed_tools: list[Json], model: str, options: Options) -> _Draft:
    messages, tools, notes = _prompt_of(step, guessed_tools)
    if any(message.get("attachments") for message in messages):
        raise CannotAsk("its prompt has to be rebuilt, and holds an image or a file")
    if not model:
        raise DejarunError("the tape does not say which model answered. Name one with --model.")
    maker = rewrite.family_of(model)
    provider = maker if options.model or not step.provider else step.provider.partition(".")[0].lower()
    url = string(step.request.get("url"))
    recorded = url or routes.home_of(provider or "")
    # A gateway that is named by a /v1 address serves Claude in OpenAI's format too.
    on_gateway = re.search(r"(?<!anthropic\.com)/v1/?$", options.base_url or "") and step.provider != "anthropic"
    if maker == "anthropic" and not on_gateway:
        body = write_request.anthropic(messages, tools, step.params)
        return _Draft("anthropic", "/v1/messages", {"model": model} | body, recorded, notes)
    body = write_request.chat(messages, tools, step.params)
    return _Draft("openai", "/chat/completions", {"model": model} | body, recorded, notes)
