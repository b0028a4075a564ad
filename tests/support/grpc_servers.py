"""A gRPC server on loopback: a shop, xAI's chat and Gemini's. No two of its answers are the same."""

import json
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.type_pb2 import Field


class GrpcServer:
    """Attributes: `address`; `heard`, the method, the request and the metadata of each call."""

    def __init__(self, service: str, methods: dict):
        self.heard = []
        self._server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler(service, methods)])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        local = grpc.local_server_credentials()
        self.secure_address = f"localhost:{self._server.add_secure_port('127.0.0.1:0', local)}"
        self._server.start()

    def handler(self, shape: str, answer, parse, serialize):
        def noted(request, context):
            self.heard.append((answer.__name__, request, dict(context.invocation_metadata())))
            return answer(request, context)

        return getattr(grpc, f"{shape}_rpc_method_handler")(noted, parse, serialize)

    def stop(self):
        self._server.stop(None).wait()


class Shop(GrpcServer):
    """Its messages are `google.protobuf.Field`, for a name and a number."""

    session_key = f"sk-{secrets.token_hex(20)}"

    def __init__(self):
        shapes = {"One": "unary_unary", "Many": "unary_stream", "Sum": "stream_unary", "Talk": "stream_stream"}
        codec = Field.FromString, Field.SerializeToString
        super().__init__("shop", {n: self.handler(s, getattr(self, n.lower()), *codec) for n, s in shapes.items()})

    def one(self, request, context):
        self.deadline = time.time() + context.time_remaining()
        context.send_initial_metadata([("shelf", secrets.token_hex(2))])
        context.set_trailing_metadata([("trace-bin", secrets.token_bytes(5)), ("x-api-key", self.session_key)])
        if request.name == "missing":
            context.abort(grpc.StatusCode.NOT_FOUND, f"no such item {secrets.token_hex(2)}")
        if request.name == "slow":
            context.add_callback((ended := threading.Event()).set)
            ended.wait(30)
        return Field(name=f"{request.name} {secrets.token_hex(4)}")

    def many(self, request, context):
        yield from (Field(name=secrets.token_hex(4), number=n) for n in range(3))
        if request.name != "all":
            self.ending(request, context)

    def ending(self, request, context):
        if request.name == "missing":
            context.abort(grpc.StatusCode.ABORTED, "the rest is lost")
        context.add_callback((ended := threading.Event()).set)
        ended.wait(30)

    def sum(self, requests, context):
        context.send_initial_metadata([("shelf", "early")])
        return Field(name=secrets.token_hex(4), number=sum(each.number for each in requests))

    def talk(self, requests, context):
        yield from (Field(name=secrets.token_hex(4), number=each.number + 1) for each in requests)


class Xai(GrpcServer):
    """Calls `refund`, and answers once it has the result."""

    def __init__(self):
        from xai_sdk.proto import chat_pb2

        self.types = chat_pb2
        parse, serialize = chat_pb2.GetCompletionsRequest.FromString, lambda message: message.SerializeToString()
        methods = {
            "GetCompletion": self.handler("unary_unary", self.whole, parse, serialize),
            "GetCompletionChunk": self.handler("unary_stream", self.chunks, parse, serialize),
        }
        super().__init__("xai_api.Chat", methods)

    def _said(self, request):
        head = {"id": secrets.token_hex(4), "model": request.model}
        head["usage"] = {"prompt_tokens": 20, "completion_tokens": 5, "reasoning_tokens": 2}
        if request.messages[-1].role == self.types.ROLE_TOOL:
            return head, {"role": "ROLE_ASSISTANT", "content": f"Done {secrets.token_hex(4)}"}, "REASON_STOP"
        call = {"id": secrets.token_hex(4), "function": {"name": "refund", "arguments": json.dumps({"sku": "A1"})}}
        call["type"] = "TOOL_CALL_TYPE_CLIENT_SIDE_TOOL"
        return head, {"role": "ROLE_ASSISTANT", "tool_calls": [call]}, "REASON_TOOL_CALLS"

    def whole(self, request, context):
        head, message, reason = self._said(request)
        return self.types.GetChatCompletionResponse(**head, outputs=[{"message": message, "finish_reason": reason}])

    def chunks(self, request, context):
        head, message, reason = self._said(request)
        text = message.get("content", "")
        first = {"delta": {"role": "ROLE_ASSISTANT", "content": text[:3]}}
        for output in (first, {"delta": message | {"content": text[3:]}, "finish_reason": reason}):
            yield self.types.GetChatCompletionChunk(**head, outputs=[output])


class Gemini(GrpcServer):
    """Calls `refund`, and answers once it has the result."""

    def __init__(self):
        from google.ai import generativelanguage_v1beta as types

        self.types = types
        codec = types.GenerateContentRequest.deserialize, types.GenerateContentResponse.serialize
        methods = {
            "GenerateContent": self.handler("unary_unary", self.whole, *codec),
            "StreamGenerateContent": self.handler("unary_stream", self.chunks, *codec),
        }
        super().__init__("google.ai.generativelanguage.v1beta.GenerativeService", methods)

    def _reply(self, request, part, **ending):
        return self.types.GenerateContentResponse(
            candidates=[{"content": {"role": "model", "parts": [part]}, **ending}],
            usage_metadata={"prompt_token_count": 20, "candidates_token_count": 5, "thoughts_token_count": 2},
            model_version=request.model.removeprefix("models/"),
        )

    def _parts(self, request):
        if "function_response" in request.contents[-1].parts[0]:
            return [{"text": "Done "}, {"text": secrets.token_hex(4)}]
        return [{"function_call": {"name": "refund", "args": {"sku": "A1"}}}]

    def whole(self, request, context):
        parts = self._parts(request)
        part = {"text": "".join(each["text"] for each in parts)} if parts[1:] else parts[0]
        return self._reply(request, part, finish_reason="STOP")

    def chunks(self, request, context):
        *first, last = self._parts(request)
        yield from (self._reply(request, part) for part in first)
        yield self._reply(request, last, finish_reason="STOP")
