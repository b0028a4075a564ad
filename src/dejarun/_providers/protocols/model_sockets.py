"""OpenAI's Responses and Realtime APIs over WebSocket. Each response amounts to one request of the Responses API."""

from __future__ import annotations

import json
from base64 import b64decode, b64encode
from urllib.parse import parse_qsl, urlencode, urlsplit

from dejarun._providers import hosted_tools
from dejarun._providers.parts import Json, mapping, objects, without

_NAMING_A_MODEL = ("model", "deployment")  # in a Realtime URL's query; the second is Azure's


def model_socket(path: str) -> ModelSocket | None:
    address = urlsplit(path)
    if address.path.rstrip("/").endswith("/realtime"):
        query = dict(parse_qsl(address.query))
        return Realtime(next(filter(None, map(query.get, _NAMING_A_MODEL)), None))
    return ModelSocket() if address.path.rstrip("/").endswith("/responses") else None


def _event(payload: bytes) -> Json:
    try:
        return mapping(json.loads(payload))
    except (ValueError, RecursionError):
        return {}


def _item_event(item: Json) -> Json:
    return {"type": "conversation.item.create", "item": item}


class Speech:
    """The client's messages about one turn of audio.

    A server that hears audio answers it. So once the tape has answered, a fork sends it as an item of the conversation.
    """

    def __init__(self) -> None:
        self.messages = 0
        self.was_answered_by_the_tape = False
        self._audio = bytearray()

    def resent(self, payload: bytes) -> bytes | None:
        """What to send for the next of its messages, if anything."""
        self.messages -= 1
        if not self.was_answered_by_the_tape:
            return payload
        event = _event(payload)
        if event.get("type") == "input_audio_buffer.clear":
            self._audio.clear()
        self._audio += b64decode(event.get("audio", ""))
        if self.messages:
            return None
        content = [{"type": "input_audio", "audio": b64encode(self._audio).decode()}]
        return json.dumps(_item_event({"type": "message", "role": "user", "content": content})).encode()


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
        """The client's messages that tell a server of a response which it did not give."""
        return []

    def speech_of(self, payload: bytes) -> Speech | None:
        """The turn of audio that a client's message is part of. Ask once for each."""
        return None

    def offers(self) -> Json:
        """The session's tools, if the provider runs any that can act."""
        return {}

    def path_for(self, path: str, model: str) -> str:
        """Where to connect in order to talk to another model."""
        return path

    def message_for(self, payload: bytes, model: str) -> bytes:
        """A client's message, as it is to be sent to another model."""
        return payload


class Realtime(ModelSocket):
    """Keeps the session and the conversation as the server does."""

    keeps_state = True

    def __init__(self, model: str | None) -> None:
        self._session: Json = {"model": model}
        self._items: list[Json] = []
        self._asked = 0  # responses that have not begun
        self._is_answering = False
        self._speech = Speech()
        self._spoken: list[Speech] = []  # since the latest response began
        self._answered: list[Speech] = []  # by the latest response
        self._commits = 0  # of the client's, which the server has yet to confirm

    def _end_speech(self) -> None:
        self._spoken.append(self._speech)
        self._speech = Speech()

    def speech_of(self, payload: bytes) -> Speech | None:
        kind = _event(payload).get("type")
        if not str(kind).startswith("input_audio_buffer."):
            return None
        speech = self._speech
        speech.messages += 1
        if kind == "input_audio_buffer.commit":
            self._commits += 1
            self._end_speech()
        return speech

    def _body(self, options: Json) -> bytes:
        # Here `conversation` is "auto" or "none", and in the Responses API it names a history.
        target = {"target_conversation": options["conversation"]} if "conversation" in options else {}
        asked = without(self._session, "type") | {"input": self._items} | without(options, "conversation")
        return json.dumps(asked | target).encode()

    def offers(self) -> Json:
        offered = {name: self._session.get(name) for name in ("tools", "prompt")}
        return offered if hosted_tools.acting(offered) else {}

    def path_for(self, path: str, model: str) -> str:
        address = urlsplit(path)
        query = [(name, model if name in _NAMING_A_MODEL else value) for name, value in parse_qsl(address.query)]
        return address._replace(query=urlencode(query)).geturl()

    def message_for(self, payload: bytes, model: str) -> bytes:
        event = _event(payload)
        if event.get("type") != "session.update" or "model" not in mapping(event.get("session")):
            return payload
        return json.dumps(event | {"session": event["session"] | {"model": model}}).encode()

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
                self._answered, self._spoken = self._spoken, []
                return None if was_asked else self._body({})
            case "response.done":
                self._is_answering = False
                self._items += self._output(event)
            case "error" if not self._is_answering:
                self._asked = max(self._asked - 1, 0)
            case "input_audio_buffer.committed":
                if self._commits:
                    self._commits -= 1
                else:
                    self._end_speech()
                content = [{"type": "input_audio"}]
                self._items.append({"id": event.get("item_id"), "type": "message", "role": "user", "content": content})
            case "conversation.item.input_audio_transcription.completed":
                heard = {"content": [{"type": "input_audio", "transcript": event.get("transcript")}]}
                self._items = [item | heard if item.get("id") == event.get("item_id") else item for item in self._items]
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
        kept = without(mapping(event.get("response")), *(old.keys() - new.keys()))
        return json.dumps(event | {"response": kept | changed}).encode()

    def retold(self, end: bytes) -> list[Json]:
        """The server takes no audio of the model's, so that is given as its transcript."""
        text = "text" if "modalities" in self._session else "output_text"  # the beta has the older names
        for speech in self._answered:
            speech.was_answered_by_the_tape = True
        events = []
        for item in self._output(_event(end)):
            if "content" in item:
                words = (part.get("text") or part.get("transcript") or "" for part in objects(item["content"]))
                item = item | {"content": [{"type": text, "text": each} for each in words]}
            events.append(_item_event(without(item, "object")))
        return events
