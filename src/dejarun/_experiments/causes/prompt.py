"""A request of any wire format as messages of passages, which can be blanked while the request stays valid.

Only texts, data and attachments are touched. Roles, ids, names, signatures and schemas stay, so each call keeps its
result. The formats name their fields so much alike that one walk serves them all.
"""

import json
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dejarun._experiments.causes import passages
from dejarun._experiments.resample import stored_turns
from dejarun._providers.parts import Json, first, listed, mapping, objects, string

SYSTEM, USER, ASSISTANT, TOOL, DEFINITION = "system", "user", "assistant", "tool", "tool definition"

_INSTRUCTIONS = ("system", "instructions", "systemInstruction", "system_instruction", "preamble")
_HISTORIES = ("chat_history", "messages", "contents", "input", "prompt", "suffix", "message", "tool_results")
_ROLES = {
    "developer": SYSTEM, "system_input": SYSTEM, "model": ASSISTANT, "model_output": ASSISTANT, "chatbot": ASSISTANT,
    "function": TOOL,
}  # fmt: skip
# Fields that hold a text, or further blocks.
_TEXTS = (
    "content", "parts", "text", "refusal", "reasoning_content", "reasoning", "thinking", "output", "stdout", "stderr",
    "tool_calls", "function", "custom", "function_call", "functionCall", "toolUse", "guardContent", "tool_plan",
    "message", "tool_results",
)  # fmt: skip
_ARGUMENTS = ("arguments", "args", "input", "parameters")
_DATA = ("json", "response", "result", "outputs")
_RESULTS = ("functionResponse", "function_response", "toolResult")
_ATTACHMENTS = {
    "image", "image_url", "input_image", "input_audio", "file", "input_file", "document", "audio", "video",
    "inlineData", "inline_data", "fileData", "file_data",
}  # fmt: skip
_SIGNED_BLOCKS, _SIGNED_FIELDS = ("thinking", "redacted_thinking"), ("reasoning_details", "thinking_blocks")
# What the provider wrote and checks: it is sent back as it came.
_SEALED = (*_SIGNED_BLOCKS, "reasoning", "thought", "compaction", "item_reference", "server_tool_use", "mcp_tool_use")


@dataclass(eq=False)
class Message:
    """A turn, one tool's result, or one tool's definition. `passages` are places in the prompt's list of them."""

    role: str
    name: str = ""
    call_id: str = ""
    passages: list[int] = field(default_factory=list)


class Passage(NamedTuple):
    """`field` is its place in a JSON value, if it is in one."""

    text: str
    field: str
    message: Message


class Prompt:
    """The body of a request, cut up.

    Attributes:
        messages: Those that hold a passage, in the order in which the model reads them.
        has_sealed_parts: It also holds blocks of the provider's own, such as signed reasoning, that cannot be blanked.
    """

    def __init__(self, body: bytes) -> None:
        self.passages: list[Passage] = []
        self.messages: list[Message] = []
        self.has_sealed_parts = False
        self._body: Json = json.loads(body)
        self._writers: list[tuple[Any, Any, passages.Writer]] = []
        config = mapping(self._body.get("toolConfig"))
        for tool in objects(self._body.get("tools")) + objects(self._body.get("functions") or config.get("tools")):
            self._read_definition(tool, Message(DEFINITION))
        for key in _INSTRUCTIONS:
            self._read(self._body, key, Message(SYSTEM))
        for place, document in enumerate(documents := listed(self._body.get("documents"))):  # Cohere's
            holder, at = (document, "data") if "data" in mapping(document) else (documents, place)
            self._read_data(holder, at, Message(USER))
        for key in _HISTORIES:
            if isinstance(items := self._body.get(key), list):
                for place, item in enumerate(items):
                    self._read(items, place, _message_of(mapping(item)))
            else:
                self._read(self._body, key, Message(USER))

    def without(self, blanked: Set[int]) -> bytes:
        """The body with these passages blanked."""
        for holder, key, write in self._writers:
            holder[key] = write(blanked)
        return json.dumps(self._body).encode()

    def _add(self, message: Message, text: str, field: str = "") -> int:
        if not message.passages:
            self.messages.append(message)
        message.passages.append(len(self.passages))
        self.passages.append(Passage(text, field, message))
        return message.passages[-1]

    def _cut(self, holder: Any, key: Any, message: Message) -> None:
        self._writers.append((holder, key, passages.cut(holder[key], lambda *found: self._add(message, *found))))

    def _read_definition(self, value: Any, message: Message) -> None:
        """The descriptions of a tool and of its parameters."""
        if not message.name and string(mapping(value).get("name")):
            message = Message(DEFINITION, value["name"])
        for key, item in enumerate(value) if isinstance(value, list) else mapping(value).items():
            if key == "description" and isinstance(item, str):
                self._cut(value, key, message)
            elif key not in ("default", "const", "enum", "examples"):
                self._read_definition(item, message)

    def _read(self, holder: Any, key: Any, message: Message) -> None:
        value = holder.get(key) if isinstance(holder, dict) else holder[key]
        if isinstance(value, str):
            self._cut(holder, key, message)
        elif isinstance(value, list):
            for place in range(len(value)):
                self._read(value, place, message)
        elif isinstance(value, dict):
            kind = string(value.get("type"))
            if kind in _SEALED or kind.endswith("_tool_result") or value.get("thought") or "reasoningContent" in value:
                self.has_sealed_parts = True
            elif mapping(value.get("source")).get("type") in ("text", "content"):  # Anthropic's document of plain text
                self._read(value["source"], "data" if "data" in value["source"] else "content", message)
            elif kind == "document" and "data" in mapping(value.get("document")):  # and Cohere's
                self._read_data(value["document"], "data", message)
            elif name := next(iter(_ATTACHMENTS.intersection([kind] if kind else value)), None):
                text = {"type": "input_text" if kind.startswith("input_") and kind != "input_audio" else "text"}
                self._attach(holder, key, message, name, (text if kind else {}) | {"text": passages.BLANK})
            else:
                self._read_block(value, _result_of(value) if kind == "tool_result" else message)

    def _read_block(self, block: Json, message: Message) -> None:
        for key, value in block.items():
            if key in _RESULTS and isinstance(value, dict):
                self._read_block(value, _result_of(value))
            elif key in _ARGUMENTS:
                if value and string(value).strip() != "{}":
                    self._read_data(block, key, message)
            elif key in _DATA and not (key == "result" and isinstance(value, list)):
                if block.get("type") != "image_generation_call":
                    self._read_data(block, key, message)
            elif key == "images" and value:
                self._attach(block, key, message, "images", [])
            elif key in (*_TEXTS, "result") and not (key == "parts" and "response" in block):
                self._read(block, key, message)

    def _read_data(self, holder: Any, key: Any, message: Message) -> None:
        if isinstance(holder[key], str | dict | list):
            self._cut(holder, key, message)

    def _attach(self, holder: Any, key: Any, message: Message, kind: str, instead: Any) -> None:
        number, whole = self._add(message, f"[{kind}]"), holder[key]
        self._writers.append((holder, key, lambda blanked: instead if number in blanked else whole))


def _message_of(item: Json) -> Message:
    kind = string(item.get("type"))
    role = string(item.get("role")).lower() or (TOOL if "outputs" in item else kind)
    if (role := _ROLES.get(role, role)) == TOOL or (kind.endswith(("_output", "_result")) and role != ASSISTANT):
        return _result_of(item)
    return Message(role if role in (SYSTEM, ASSISTANT) else ASSISTANT if kind.endswith("_call") else USER)


def _result_of(block: Json) -> Message:
    call_id = first(block, "tool_call_id", "call_id", "tool_use_id", "toolUseId", "id")
    return Message(TOOL, string(first(block, "name", "tool_name")), string(call_id))


def without_signed_reasoning(body: bytes) -> bytes | None:
    """The request without the model's earlier reasoning, or None if it holds none that can be left out.

    That reasoning may repeat a passage that is blanked, and Anthropic refuses it once what came before has changed.
    """
    asked = json.loads(body)
    for message in objects(asked.get("messages")):
        for key in _SIGNED_FIELDS:
            message.pop(key, None)
        if isinstance(blocks := message.get("content"), list) and any(map(_is_signed, blocks)):
            text = {"text": passages.BLANK} | ({"type": "text"} if "type" in blocks[0] else {})
            message["content"] = [block for block in blocks if not _is_signed(block)] or [text]
    if any(item.get("type") == "reasoning" for item in objects(asked.get("input"))):
        asked["input"] = stored_turns.without_reasoning(objects(asked["input"]))
    return None if asked == json.loads(body) else json.dumps(asked).encode()


def _is_signed(block: Any) -> bool:
    return mapping(block).get("type") in _SIGNED_BLOCKS or "reasoningContent" in mapping(block)
