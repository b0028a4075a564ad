"""OpenAI's Responses and Realtime APIs over WebSocket. Each response amounts to one request of the Responses API."""

from __future__ import annotations

import json
from urllib.parse import parse_qsl, urlsplit

from dejarun._providers.parts import Json, mapping, objects, without


def model_socket(path: str) -> ModelSocket | None:
    address = urlsplit(path)
    if address.path.rstrip("/").endswith("/realtime"):
        query = dict(parse_qsl(address.query))
        return Realtime(query.get("model") or query.get("deployment"))
    return ModelSocket() if address.path.rstrip("/").endswith("/responses") else None


def _event(payload: bytes) -> Json:
    try:
        return mapping(json.loads(payload))
    except (ValueError, RecursionError):
        return {}


class ModelSocket:
    """The Responses API, where each `response.create` is a whole request."""

    keeps_state = False  # the server builds the prompt from earlier messages

    def sent(self, payload: bytes) -> bytes | None:
        """The body of the model call that a client's message makes, if it makes one."""
        return payload if _event(payload).get("type") == "response.create" else None

    def received(self, payload: bytes) -> bytes | None:
        """The body of a model call that the server has begun by itself with this message."""
        return None

    def is_end(self, payload: bytes) -> bool:
        return _event(payload).get("type") in ("response.completed", "response.failed", "response.incomplete", "error")

    def rewritten(self, payload: bytes, before: bytes, after: bytes) -> bytes:
        """The client's message, for a body that a fork has changed."""
        return after

    def retold(self, end: bytes) -> list[Json]:
        return []


class Realtime(ModelSocket):
    """Keeps the session and the conversation as the server does."""

    keeps_state = True

    def __init__(self, model: str | None) -> None:
        self._session: Json = {"model": model}
        self._items: list[Json] = []
        self._asked = 0  # responses that have not begun
        self._is_answering = False

    def _body(self, options: Json) -> bytes:
        return json.dumps(without(self._session, "type") | {"input": self._items} | options).encode()

    def sent(self, payload: bytes) -> bytes | None:
        event = _event(payload)
        match event.get("type"):
            case "session.update":
                self._session |= mapping(event.get("session"))
            case "conversation.item.create":
                self._items.append(mapping(event.get("item")))
            case "conversation.item.delete":
                self._items = [item for item in self._items if item.get("id") != event.get("item_id")]
            case "response.create":
                self._asked += 1
                return self._body(mapping(event.get("response")))
        return None

    def received(self, payload: bytes) -> bytes | None:
        event = _event(payload)
        match event.get("type"):
            case "response.created":
                was_asked, self._asked, self._is_answering = self._asked, max(self._asked - 1, 0), True
                return None if was_asked else self._body({})
            case "response.done":
                self._is_answering = False
                self._items += self._output(event)
            case "error" if not self._is_answering:
                self._asked = max(self._asked - 1, 0)
            case "conversation.item.input_audio_transcription.completed":
                content = [{"type": "input_audio", "transcript": event.get("transcript")}]
                self._items.append({"type": "message", "role": "user", "content": content})
        return None

    @staticmethod
    def _output(event: Json) -> list[Json]:
        """What a response adds to the conversation. One that is out of band adds nothing."""
        response = mapping(event.get("response"))
        return [] if response.get("conversation_id", "") is None else objects(response.get("output"))

    def is_end(self, payload: bytes) -> bool:
        kind = _event(payload).get("type")
        return kind == "response.done" or (kind == "error" and not self._is_answering)

    def rewritten(self, payload: bytes, before: bytes, after: bytes) -> bytes:
        event, old, new = map(_event, (payload, before, after))
        changed = {name: value for name, value in new.items() if name != "model" and old.get(name) != value}
        kept = {name: value for name, value in mapping(event.get("response")).items() if name in new}
        return json.dumps(event | {"response": kept | changed}).encode()

    def retold(self, end: bytes) -> list[Json]:
        """The server takes no audio of the model's, so that is given as its transcript."""
        text = "text" if "modalities" in self._session else "output_text"  # the beta has the older names
        events = []
        for item in self._output(_event(end)):
            if "content" in item:
                words = (part.get("text") or part.get("transcript") or "" for part in objects(item["content"]))
                item = item | {"content": [{"type": text, "text": each} for each in words]}
            events.append({"type": "conversation.item.create", "item": without(item, "object")})
        return events
