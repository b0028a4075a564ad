"""Keeps a fork's live calls out of the conversations that OpenAI stores.

A request that names a `conversation` is shown its items, and adds to them. The recording's conversation is real, and
already holds the turns that the fork is asking again. So the fork sends the items itself, and names none.
"""

import json
import re
from collections.abc import Callable
from urllib.parse import urlsplit

from dejarun._providers import framing
from dejarun._providers.endpoints import format_of
from dejarun._providers.parts import Json, listed, mapping, objects, string, without
from dejarun._providers.rewrite import json_body

_MANAGES = re.compile(r"/conversations(?:/([^/]+)/items(/[^/]+)?)?/?$")


class NotOnTheTape(Exception):
    """The items of a conversation are not known. The argument is its id."""


def is_concerned(request: Json) -> bool:
    """Whether an HTTP request may change a stored conversation."""
    path = urlsplit(request["url"]).path
    return request["method"] != "GET" and bool(_MANAGES.search(path) or conversation_of(request))


def _body(request: Json) -> Json:
    return json_body(request) or {}


def conversation_of(request: Json) -> str:
    """The id of the stored conversation that a model request names, or else nothing."""
    if format_of(urlsplit(request["url"]).path) != "responses":
        return ""
    named = _body(request).get("conversation")
    return string(mapping(named).get("id", named))


def _as_items(given: object) -> list[Json]:
    return [item if isinstance(item, dict) else {"role": "user", "content": item} for item in listed(given)]


def _output(reply: bytes) -> list[Json] | None:
    """What a reply adds to a conversation, or None if it failed. An id would refer to the stored item."""
    events = framing.events(reply)
    responses = [mapping(event.get("response", event)) for event in events]
    if not any("output" in response for response in responses):
        return None
    items = next((objects(each["output"]) for each in reversed(responses) if each.get("output")), None)
    items = items or [mapping(e.get("item")) for e in events if e.get("type") == "response.output_item.done"]
    return [
        without(item, "id") if item.get("type") in ("message", "function_call") else item
        for item in items
        if item.get("type") != "reasoning"  # it cannot be sent without the id of what follows it
    ]


class Conversations:
    """The exchanges of a fork so far that concern stored conversations, whether taped, set or live."""

    def __init__(self) -> None:
        self._exchanges: list[tuple[Json, Callable[[], bytes]]] = []

    def note(self, request: Json, reply: Callable[[], bytes]) -> None:
        self._exchanges.append((request, reply))

    def _items(self, wanted: str) -> list[Json]:
        items: list[Json] | None = None
        for request, reply in self._exchanges:
            managed = _MANAGES.search(urlsplit(request["url"]).path)
            if managed and not managed[1]:
                if any(event.get("id") == wanted for event in framing.events(reply())):
                    items = objects(_body(request).get("items"))
            elif items is not None and managed and managed[1] == wanted:
                items = None if managed[2] else items + objects(_body(request).get("items"))
            elif items is not None and conversation_of(request) == wanted and (said := _output(reply())) is not None:
                items = items + _as_items(_body(request).get("input")) + said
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
        content = json.dumps(body, separators=(",", ":")).encode()
        headers = [pair for pair in request["headers"] if pair[0].lower() not in ("content-length", "content-encoding")]
        return request | {"headers": [*headers, ["Content-Length", str(len(content))]], "body": content}
