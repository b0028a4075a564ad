"""Writes out the turns that a provider stores, where a fork's live call cannot name them.

A request that names a `conversation` is shown its items, and adds to them. The recording's conversation is real, and
already holds the turns that the fork is asking again. So the fork sends the items itself, and names none. It does the
same for an earlier reply that the provider never gave: one that was set, or that another provider wrote.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from dejarun._providers import framing
from dejarun._providers.endpoints import format_of, reply_fetched_from
from dejarun._providers.parts import MADE_UP, Json, listed, mapping, objects, string, without
from dejarun._providers.rewrite import json_body, with_body

_MANAGES = re.compile(r"/conversations(?:/([^/]+)/items(/[^/]+)?)?/?$")
PREVIOUS = {"responses": "previous_response_id", "interactions": "previous_interaction_id"}
_CONTENT = (None, "text", "image", "audio", "video", "document")


class NotOnTheTape(Exception):
    """The items of a conversation, or the turns up to a reply, are not known. The argument is its id."""


def is_concerned(request: Json) -> bool:
    """Whether an HTTP request may change a stored conversation."""
    path = urlsplit(request["url"]).path
    return request["method"] != "GET" and bool(_MANAGES.search(path) or conversation_of(request))


def _body(request: Json) -> Json:
    return json_body(request) or {}


def _format(request: Json) -> str:
    return format_of(urlsplit(request["url"]).path) or ""


def conversation_of(request: Json) -> str:
    """The id of the stored conversation that a model request names, or else nothing."""
    if _format(request) != "responses":
        return ""
    named = _body(request).get("conversation")
    return string(mapping(named).get("id", named))


def _as_items(given: object, format: str = "responses") -> list[Json]:
    if format == "responses":
        return [item if isinstance(item, dict) else {"role": "user", "content": item} for item in listed(given)]
    steps = [item if isinstance(item, dict) else {"type": "text", "text": item} for item in listed(given)]
    return [{"type": "user_input", "content": steps}] if steps and steps[0].get("type") in _CONTENT else steps


def _whole(reply: bytes) -> Json | None:
    """A reply of the Responses or the Interactions API as one object, or None if it failed."""
    from dejarun._providers.formats import gemini_interactions

    events: list[Json] = []
    with suppress(ValueError):
        events = framing.events(reply)
    if any(map(gemini_interactions.recognises, events)):
        whole, steps = gemini_interactions.gathered(events)
        inputs = [at for at, step in enumerate(steps) if step.get("type") in ("user_input", "function_result")]
        return whole | {"steps": steps[inputs[-1] + 1 if inputs else 0 :]}
    responses = [response for event in events if "output" in (response := mapping(event.get("response", event)))]
    streamed = [mapping(event.get("item")) for event in events if event.get("type") == "response.output_item.done"]
    return responses[-1] | {"output": objects(responses[-1]["output"]) or streamed} if responses else None


def _as_input(whole: Json) -> list[Json]:
    """What a reply adds to a conversation. An id would refer to the stored item."""
    items = [
        without(item, "id") if item.get("type") in ("message", "function_call") else item
        for item in objects(whole.get("output"))
        if item.get("type") != "reasoning"  # it cannot be sent without the id of what follows it
    ]
    return items + objects(whole.get("steps"))


class Conversations:
    """The exchanges of a fork so far that concern stored turns, whether taped, set or live."""

    def __init__(self) -> None:
        self._exchanges: list[tuple[Json, Callable[[], bytes]]] = []
        self._replies: dict[str, tuple[Json, Json]] = {}  # by id: the request, and the reply as one object
        self._indexed: set[int] = set()

    def note(self, request: Json, reply: Callable[[], bytes]) -> None:
        self._exchanges.append((request, reply))

    def _index(self) -> dict[str, tuple[Json, Json]]:
        for at, (request, reply) in enumerate(self._exchanges):
            if at not in self._indexed and (whole := _whole(reply())) and (id := string(whole.get("id"))):
                if whole.get("status") not in ("in_progress", "queued"):
                    self._indexed.add(at)
                if _format(request) in PREVIOUS:
                    self._replies[id] = request, whole
                elif id in self._replies and reply_fetched_from(request["url"]):  # one that ran in the background
                    self._replies[id] = self._replies[id][0], whole
        return self._replies

    def reply(self, id: str) -> Json | None:
        """A reply of this run's, as its provider would give it when asked for it again."""
        return found[1] if (found := self._index().get(id)) else None

    def _items(self, wanted: str) -> list[Json]:
        items: list[Json] | None = None
        for request, reply in self._exchanges:
            managed = _MANAGES.search(urlsplit(request["url"]).path)
            if managed and not managed[1]:
                if any(event.get("id") == wanted for event in framing.events(reply())):
                    items = objects(_body(request).get("items"))
            elif items is not None and managed and managed[1] == wanted:
                items = None if managed[2] else items + objects(_body(request).get("items"))
            elif items is not None and conversation_of(request) == wanted and (said := _whole(reply())) is not None:
                items = items + _as_items(_body(request).get("input")) + _as_input(said)
        if items is None:
            raise NotOnTheTape(wanted)
        return items

    def detached(self, request: Json) -> Json | None:
        """The request with its conversation's items in place of the name, or None if it names none.

        Raises:
            NotOnTheTape: The conversation began before the run did, or the run deleted an item of it.
        """
        if not (conversation := conversation_of(request)):
            return None
        body = _body(request)
        del body["conversation"]
        body["input"] = self._items(conversation) + _as_items(body.get("input"))
        return with_body(request, body)

    def written_out(self, request: Json, wholly: bool) -> Json | None:
        """The request with earlier turns in place of their ids, or None if it needs none.

        Args:
            wholly: It goes to a provider that knows none of them. Otherwise only made-up replies are written out.

        Raises:
            NotOnTheTape: A turn was made before the run began.
        """
        if (key := PREVIOUS.get(format := _format(request))) is None:
            return None
        body = _body(request)
        previous, given = string(body.get(key)), _as_items(body.get("input"), format)
        items, seen = given, set()
        while previous and (wholly or MADE_UP in previous):
            if previous in seen or previous not in self._index() or conversation_of(self._replies[previous][0]):
                raise NotOnTheTape(previous)
            seen.add(previous)
            earlier, said = self._replies[previous]
            items = _as_items((asked := _body(earlier)).get("input"), format) + _as_input(said) + items
            previous = string(asked.get(key))
        items = [each for item in items for each in self._resolved(item, wholly)]
        if items == given:
            return None
        return with_body(request, without(body, key) | {"input": items} | ({key: previous} if previous else {}))

    def _resolved(self, item: Json, wholly: bool) -> list[Json]:
        """An item of a request's input, or what it refers to."""
        id = string(item.get("id"))
        if item.get("type", "item_reference") != "item_reference" or "role" in item or not (wholly or MADE_UP in id):
            return [item]
        for _, whole in self._index().values():
            if found := [each for each in objects(whole.get("output")) if each.get("id") == id]:
                return _as_input({"output": found})
        raise NotOnTheTape(id)
