"""A loopback server that is as strict as the providers are. Asked with tools, it calls `lookup`, and then answers.

It checks each request against the SDK's own types, wants its own key, and wants its ids and signatures back.
"""

import json
import re

from support.provider_types import check_request
from support.world import Reply, World

KEY = "target-Zk3Qw9Lm2Xv8Rt5Yb7Nc4"
MODEL = "target-2030-01-01"
ARGUMENTS = {"order": 7}
SIGNATURE = "c2lnbmVkLWJ5LXRoZS10YXJnZXQ="
ANSWER = "It is a kéttle."
USAGE = {"input_tokens": 100, "output_tokens": 30}


def _chat(calls):
    call = {"id": "functions.lookup:0", "type": "function"}
    call["function"] = {"name": "lookup", "arguments": json.dumps(ARGUMENTS)}
    message = {"content": None, "tool_calls": [call]} if calls else {"content": ANSWER}
    choice = {
        "index": 0,
        "message": message | {"role": "assistant"},
        "finish_reason": "tool_calls" if calls else "stop",
    }
    usage = {"prompt_tokens": 100, "completion_tokens": 30, "prompt_tokens_details": {"cached_tokens": 60}}
    return {"id": "c", "object": "chat.completion", "model": MODEL, "choices": [choice], "usage": usage}


def _responses(calls):
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": SIGNATURE}
    call = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "lookup"}
    text = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]}
    output = [thought, call | {"arguments": json.dumps(ARGUMENTS)}] if calls else [text]
    usage = USAGE | {"input_tokens_details": {"cached_tokens": 60}}
    return {"id": "r", "object": "response", "model": MODEL, "status": "completed", "output": output, "usage": usage}


def _anthropic(calls):
    thought = {"type": "thinking", "thinking": "Hm.", "signature": SIGNATURE}
    use = {"type": "tool_use", "id": "toolu_1", "name": "lookup", "input": ARGUMENTS}
    usage = {"input_tokens": 40, "cache_read_input_tokens": 60, "output_tokens": 30}
    whole = {"id": "m", "type": "message", "role": "assistant", "model": MODEL, "usage": usage}
    content = [thought, use] if calls else [{"type": "text", "text": ANSWER}]
    return whole | {"content": content, "stop_reason": "tool_use" if calls else "end_turn"}


def _gemini(calls):
    call = {"functionCall": {"name": "lookup", "args": ARGUMENTS}, "thoughtSignature": SIGNATURE}
    candidate = {"content": {"role": "model", "parts": [call if calls else {"text": ANSWER}]}, "finishReason": "STOP"}
    usage = {"promptTokenCount": 100, "cachedContentTokenCount": 60, "candidatesTokenCount": 30}
    return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": MODEL}


def _converse(calls):
    thought = {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": SIGNATURE}}}
    use = {"toolUse": {"toolUseId": "tooluse_1", "name": "lookup", "input": ARGUMENTS}}
    message = {"role": "assistant", "content": [thought, use] if calls else [{"text": ANSWER}]}
    usage = {"inputTokens": 40, "cacheReadInputTokens": 60, "outputTokens": 30}
    return {"output": {"message": message}, "stopReason": "tool_use" if calls else "end_turn", "usage": usage}


def _ollama(calls):
    made = {"content": "", "tool_calls": [{"function": {"name": "lookup", "arguments": ARGUMENTS}}]}
    message = {"role": "assistant"} | (made if calls else {"content": ANSWER})
    return {"model": MODEL, "message": message, "done": True, "prompt_eval_count": 100, "eval_count": 30}


# By path: the format, its replies, and what must come back with a call's result.
_SERVED = {
    "/v1/chat/completions": ("openai", _chat, '"tool_call_id":"functions.lookup:0"'),
    "/v1/responses": ("responses", _responses, SIGNATURE),
    "/v1/messages": ("anthropic", _anthropic, SIGNATURE),
    "/v1beta/models/target:generateContent": ("gemini", _gemini, SIGNATURE),
    "/model/target/converse": ("converse", _converse, SIGNATURE),
    "/api/chat": ("ollama", _ollama, '"tool_name":"lookup"'),
}
_VARIABLES = {
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_KEY"),
    "anthropic": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
    "gemini": ("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY"),
    "bedrock": ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_ACCESS_KEY_ID"),
    "ollama": ("OLLAMA_HOST", "UNUSED_API_KEY"),
}


class StrictProviders(World):
    """Attributes: `asked`, the requests so far; `faults`, what was wrong with them."""

    def __init__(self):
        super().__init__()
        self.asked, self.faults = [], []

    def env_for(self, prefix: str) -> dict[str, str]:
        base, key = _VARIABLES[prefix.partition("-")[0]]
        secret = {"AWS_SECRET_ACCESS_KEY": KEY[::-1]} if prefix == "bedrock" else {}
        return {base: self.url + "/v1" * prefix.startswith("openai"), key: KEY} | secret

    def answer(self, request):
        self.asked.append(request)
        text = request.body.decode()
        try:
            format, reply, wanted_back = _SERVED[request.path]
            check_request(format, request.body)
            assert (KEY in str(request.headers)) == (format != "ollama"), "its key"
            assert not re.search(r"REDACTED|sk-", str(request.headers)), "another provider's key"
            has_result = "kettle of order 7" in text
            assert wanted_back in text or not has_result, f"{wanted_back} did not come back"
        except Exception as error:
            self.faults.append(f"{request.path}: {error!r} in {text}")
            return Reply({"error": {"message": repr(error)}}, 400)
        if "too often" in text:
            details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "7s"}]
            return Reply({"error": {"message": f"Slow down, {KEY}.", "details": details}}, 429)
        return reply('"lookup"' in text and not has_result)
