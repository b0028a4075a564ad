"""OpenAI's Realtime and Responses APIs over WebSocket, on loopback. It calls `refund`, and then answers."""

import json
import secrets
import threading
from contextlib import suppress
from urllib.parse import parse_qsl, urlsplit

import websockets
from websockets.sync.server import serve


class ModelSockets:
    """Attributes: `url`; `asked`, the request that each response answered, with the whole conversation."""

    def __init__(self):
        self.asked = []
        self._server = serve(self._talk, "127.0.0.1", 0)
        self.url = f"ws://127.0.0.1:{self._server.socket.getsockname()[1]}/v1"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def stop(self):
        self._server.shutdown()

    def _talk(self, socket):
        def emit(kind, **fields):
            socket.send(json.dumps({"type": kind, "event_id": secrets.token_hex(4), **fields}))

        address = urlsplit(socket.request.path)
        with suppress(websockets.ConnectionClosed):
            if address.path.endswith("/realtime"):
                return self._converse(map(json.loads, socket), emit, dict(parse_qsl(address.query)))
            for event in map(json.loads, socket):
                self._respond(emit, event, "response.completed", {"model": event["model"], "object": "response"})

    def _converse(self, events, emit, session):
        items = []
        emit("session.created", session=session | {"type": "realtime"})
        for event in events:
            if event["type"] == "session.update":
                session |= event["session"]
                emit("session.updated", session=session)
            elif event["type"] == "conversation.item.create":
                items.append(event["item"])
                emit("conversation.item.added", item=event["item"])
            elif event["type"] == "input_audio_buffer.append":  # as if it had heard the speaker stop
                items.append({"type": "message", "role": "user", "content": [{"type": "input_audio"}]})
                emit("input_audio_buffer.committed", item_id="i")
                emit("conversation.item.input_audio_transcription.completed", transcript="Refund A1.", item_id="i")
            if event["type"] in ("response.create", "input_audio_buffer.append"):
                request = session | {"input": list(items)} | event.get("response", {})
                items += self._respond(emit, request, "response.done", {"object": "realtime.response"})

    def _respond(self, emit, request, ending, more):
        self.asked.append(request)
        response = {"id": f"resp_{secrets.token_hex(4)}", "output": [], "status": "in_progress"} | more
        emit("response.created", response=response)
        item = {"id": f"item_{secrets.token_hex(4)}", "status": "completed"}
        if request["input"][-1].get("type") == "function_call_output":
            text = f"Done {secrets.token_hex(4)}"
            item |= {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
            for piece in (text[:3], text[3:]):
                emit("response.output_text.delta", delta=piece, item_id=item["id"], output_index=0, content_index=0)
        else:
            item |= {"type": "function_call", "name": "refund", "call_id": secrets.token_hex(4)}
            item["arguments"] = json.dumps({"sku": "A1"})
        usage = {"input_tokens": 20, "output_tokens": 7}
        emit(ending, response=response | {"status": "completed", "output": [item], "usage": usage})
        return [item]
