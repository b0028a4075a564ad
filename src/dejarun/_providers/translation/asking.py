"""One translated request, and the way back for its reply."""

import json
import math
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dejarun._providers import errors, framing, reading, rewrite, write_reply
from dejarun._providers.parts import ANSWERED_BY, Json, Reply, Unreadable, count, mapping
from dejarun._providers.translation import signatures, sources
from dejarun._providers.translation.neutral import Memory, Question, Untranslatable
from dejarun._providers.translation.targets import Route, Target
from dejarun._providers.translation.writers import MAX_TOKENS, WRITERS

Headers = Mapping[str, str] | Iterable[Iterable[str]]
_FENCED = re.compile(r"\s*```(?:json)?\s*(.*?)\s*```\s*", re.DOTALL)


class Answer(NamedTuple):
    """An HTTP reply in the format of the program's own provider."""

    status: int
    headers: list[list[str]]
    pieces: list[bytes]


@dataclass
class Translated:
    """A request to a target. It asks for one plain reply, even if the program wants a stream.

    Attributes:
        losses: What was left out or changed, and is harmless.
    """

    target: Target
    body: bytes
    losses: list[str]
    _route: Route = field(repr=False)
    _question: Question = field(repr=False)
    _memory: Memory = field(repr=False)
    _source: tuple[str, Json] | None = field(repr=False)  # the program's URL and body

    @property
    def url(self) -> str:
        return self._route.url

    @property
    def has_a_limit_of_ours(self) -> bool:
        """Whether its limit of tokens is there only because the target must be given one."""
        return "max_tokens" not in self._question.settings and json.loads(self.body).get("max_tokens") == MAX_TOKENS

    @property
    def key(self) -> str:
        return self._route.key

    @property
    def headers(self) -> dict[str, str]:
        """With the key. A signature of AWS's soon expires, so read this anew for each attempt."""
        signer = self._route.signer
        return self._route.headers | (signer.headers(self.url, self.body) if signer else {})

    def read(self, status: int, headers: Headers, body: bytes) -> Reply:
        """The target's reply, with the tools under the program's names for them."""
        problem = "the reply is no model's"
        try:
            answered = reading.read_reply(self.url, lambda: self.body, status, _pairs(headers), body)
        except Unreadable as error:
            answered, problem = None, str(error)
        reply = answered.reply if answered else Reply(error={"type": f"HTTP {status}", "message": problem})
        for secret in (self.key, *(self._route.signer or ())[1:]):
            if reply.error and len(secret) > 7:
                reply.error["message"] = reply.error["message"].replace(secret, "[key]")
        for call in reply.tool_calls:
            call["name"] = self._question.renamed.get(call["name"], call["name"])
        for stop in self._question.cut_at:
            reply.text = reply.text.partition(stop)[0]
        if self._question.schema is not None and (fenced := _FENCED.fullmatch(reply.text)):
            reply.text = fenced[1]
        return reply

    def answer(self, status: int, headers: Headers, body: bytes) -> Answer:
        """The target's reply or error as the program expects one. Only for what `translate` gave."""
        assert self._source is not None
        (url, asked), target = self._source, self.target
        reply = self.read(status, headers := _pairs(headers), body)
        own: list[list[str]] = []
        if reply.error:
            code = count(mapping(next(iter(_events(body)), {}).get("error")).get("code")) or 0
            status = status if status >= 400 else code if 400 <= code < 600 else 502
            wait = errors.retry_after(headers, body)
            own, content = errors.written(url, status, reply.error, target.provider, wait)
            own += [["retry-after", str(math.ceil(wait))]] if wait is not None else []
            own += [[name, value] for name, value in headers if name.lower() == "x-should-retry"]
            content_type, pieces = "application/json", [content]
        else:
            status = 200
            self._name_calls(reply, next(iter(_events(body)), {}))
            content_type, pieces = write_reply.translated(url, asked, reply, reply.model or target.model)
        said = {"target": str(target), "provider": target.provider, "model": reply.model}
        own += [["content-type", content_type], ["content-length", str(sum(map(len, pieces)))]]
        return Answer(status, [*own, [ANSWERED_BY, json.dumps(said | {"usage": reply.usage})]], pieces)

    def _name_calls(self, reply: Reply, whole: Json) -> None:
        """Give each call an id that any provider takes, and remember what the target wants back with it."""
        taken = {call.id for message in self._question.messages for call in message.calls}
        calls = reply.tool_calls
        kept = signatures.of_reply(self.target.format, whole, calls)
        for at, (call, signed) in enumerate(zip(calls, kept, strict=True)):
            if call["id"] in taken or not re.fullmatch(r"[\w-]{1,40}", call["id"] or "", re.ASCII):
                call["id"] = f"call_{write_reply.made_up_id([self.body.decode(), whole, at])}"
            taken.add(call["id"])
            self._memory.keep(call, signed)


def _pairs(headers: Headers) -> list[list[str]]:
    return [list(pair) for pair in (headers.items() if isinstance(headers, Mapping) else headers)]


def _events(body: bytes) -> list[Json]:
    try:
        return framing.events(body)
    except (ValueError, LookupError, RecursionError):
        return []


def translate(
    request: Json,
    target: Target,
    environment: Mapping[str, str],
    changes: Json | None = None,
    memory: Memory | None = None,
) -> Translated:
    """A tape's HTTP request, for the target. Its body may be bytes, or parsed as in `step.request`.

    Args:
        changes: Parameters to set, as `--param` gives them, under the target's names. One of None is left out.
        memory: To be shared by the turns of a run, if the target's own replies come back in later requests.
    """
    route, memory = target.route(environment), memory or Memory()
    asked, question = _read(request, changes or {}, memory)
    body = _written(question, target, changes or {})
    return Translated(target, body, question.losses, route, question, memory, (request["url"], asked))


def translate_prompt(
    messages: list[Json],
    tools: list[Json],
    params: Json,
    target: Target,
    environment: Mapping[str, str],
    changes: Json | None = None,
) -> Translated:
    """A model step's messages, tools and params, for the target.

    The parameters may have any provider's names. Traces add their own, so one that is not known is only listed as
    lost. Every tool is taken for a function.
    """
    route, memory = target.route(environment), Memory()
    question = sources.of_prompt(messages, tools, params, memory, refuses_unknown=False)
    return Translated(target, _written(question, target, changes or {}), question.losses, route, question, memory, None)


def check(request: Json, target: Target, changes: Json | None = None) -> list[str]:
    """The losses of `translate`, or its `Untranslatable`. It needs no key."""
    question = _read(request, changes or {}, Memory())[1]
    _written(question, target, changes or {})
    return question.losses


def _read(request: Json, changes: Json, memory: Memory) -> tuple[Json, Question]:
    format = sources.format_of_source(request["url"])
    asked = request["body"] if isinstance(request["body"], dict) else rewrite.json_body(request)
    if asked is None:
        raise Untranslatable("a request that is no JSON object")
    body = json.loads(json.dumps(asked)) if changes else asked
    for name in changes:  # the target is given its new value, if it has one
        rewrite.set_param(format, body, name, changes[name] if name == "max_tokens" else None)  # it has several names
    return asked, sources.of_request(request["url"], body, memory)


def _written(question: Question, target: Target, changes: Json) -> bytes:
    _rename_tools(question)
    body = WRITERS[target.format](question, target)
    for name, value in changes.items():
        if value is not None:
            rewrite.set_param(target.format, body, name, value)
    return json.dumps(body, separators=(",", ":")).encode()


def _rename_tools(question: Question) -> None:
    """Give the tools names that every provider takes. Gemini allows dots and colons, and others do not."""

    def plain(name: str) -> str:
        if re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
            return name
        stem = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:59]
        question.renamed[new := f"{stem}_{zlib.crc32(name.encode(errors='replace')) & 0xFFFF:04x}"] = name
        return new

    for tool in question.tools:
        tool["name"] = plain(tool["name"])
    question.forced = question.forced and plain(question.forced)
    for message in question.messages:
        message.calls = [call._replace(name=plain(call.name)) for call in message.calls]
        message.answers = message.answers._replace(name=plain(message.answers.name))
