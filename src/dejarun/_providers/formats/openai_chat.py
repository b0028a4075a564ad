"""OpenAI's chat and legacy completions, and the many servers that follow them more or less."""

from typing import Any

from dejarun._providers import parts
from dejarun._providers.parts import Json, Prompt, Reply, Turn, as_text, listed, mapping, objects, string


def prompt(body: Json) -> Prompt:
    messages = [found for item in objects(body.get("messages")) for found in read_message(item)]
    messages += (parts.message("user", as_text(text)) for text in texts(body.get("prompt")))
    tools = [read_tool(item) for item in objects(body.get("tools")) + objects(body.get("functions"))]
    return Prompt(None, parts.without(body, "model", "messages", "prompt", "tools", "functions"), messages, tools)


def texts(value: Any) -> list[Any]:
    """The inputs of a batch. A list of numbers is one input, given as tokens."""
    items = listed(value)
    return [items] if items and isinstance(items[0], int) else items


def read_tool(item: Json) -> Json:
    spec = mapping(item.get("function") or item.get("custom")) or item
    return parts.tool(spec.get("name") or item.get("type"), spec.get("description"), spec.get("parameters"))


def read_message(item: Json) -> list[Json]:
    turn = Turn()
    _add(turn, item)
    turn.attachments += ({"type": "image", "image": image} for image in listed(item.get("images")))
    turn.calls += (parts.call(*_call(entry)) for entry in _calls(item))
    name = item.get("name") or item.get("tool_name")
    return turn.messages(string(item.get("role")), tool_call_id=as_text(item.get("tool_call_id")), name=name)


def _add(turn: Turn, item: Json) -> None:
    # OpenRouter and vLLM send the same reasoning under two names.
    thought = next(filter(None, (string(item.get(k)) for k in ("reasoning_content", "reasoning", "thinking"))), "")
    details = (string(detail.get("text") or detail.get("summary")) for detail in objects(item.get("reasoning_details")))
    turn.reasoning.append(thought or "".join(details))
    for block in listed(item.get("content")):
        if "thinking" in mapping(block) and ("type" in block or "text" in block):  # Mistral nests text blocks in it
            turn.reasoning += (string(mapping(piece).get("text", piece)) for piece in listed(block["thinking"]))
        else:
            parts.content([block], into=turn)
    turn.text += filter(None, (string(item.get("refusal")), string(mapping(item.get("audio")).get("transcript"))))


def _calls(item: Json) -> list[Json]:
    legacy = mapping(item.get("function_call"))
    return objects(item.get("tool_calls")) or ([{"function": legacy}] if any(legacy.values()) else [])


def _call(entry: Json) -> tuple[Any, Any, Any]:
    spec = mapping(entry.get("function") or entry.get("custom")) or entry
    return entry.get("id"), spec.get("name"), spec.get("arguments", spec.get("input"))


class _Calls:
    """Joins the pieces of streamed calls. Servers leave out `index`, give every call index 0, or repeat id and name."""

    def __init__(self) -> None:
        self.found: list[Json] = []
        self._by_index: dict[int | None, Json] = {}

    def add(self, entry: Json, whole: bool) -> None:
        call_id, name, given = _call(entry)
        call_id, name, piece = None if call_id == "null" else call_id, string(name), as_text(given)
        index = parts.count(entry.get("index"))
        current = self._by_index.get(index)
        known = next((call for call in reversed(self.found) if call_id and call["id"] == call_id), None)
        if known and current and current["id"] != call_id:
            current = known
        elif index is None or (current is None and not name):
            current = known or (self.found[-1] if self.found else None)
        announced = call_id and not (known or name or piece or index in self._by_index)  # its name comes next
        if whole or current is None or announced or (name and self._is_another(current, call_id, name, piece)):
            current = {"id": None, "name": "", "pieces": []}
            self.found.append(current)
        self._by_index[index] = current
        current["id"] = current["id"] or call_id
        current["name"] = name if name.startswith(current["name"]) else current["name"] + name
        if piece:
            # Some servers open with "{}", and then stream the real arguments.
            current["pieces"] = [] if current["pieces"] == ["{}"] else current["pieces"]
            current["pieces"].append(piece)

    @staticmethod
    def _is_another(current: Json, call_id: Any, name: str, piece: str) -> bool:
        if call_id and current["id"] and call_id != current["id"]:
            return True
        if not current["pieces"] or (name == current["name"] and not piece.lstrip().startswith("{")):
            return False
        so_far = _joined(current["pieces"])
        if call_id and current["id"] and name == current["name"] and so_far in ("{}", piece):
            return False
        return isinstance(parts.arguments(so_far), dict)


def _joined(pieces: list[str]) -> str:
    """A call's arguments. Some servers send all of them so far in each piece, or once more at the end."""
    text = "".join(pieces)
    repeats = len(pieces) > 1 and pieces[-1].startswith(pieces[0]) and isinstance(parts.arguments(text), str)
    return pieces[-1] if repeats and isinstance(parts.arguments(pieces[-1]), dict) else text


def recognises(event: Json) -> bool:
    return isinstance(event.get("choices"), list) or string(event.get("object")).startswith("chat.completion")


def reply(events: list[Json]) -> Reply:
    found, turn, calls = Reply(), Turn(), _Calls()
    executed: dict[str, Json] = {}  # the tools that Groq ran. A stream has each again once it has ended
    deltas = any("delta" in choice for event in events for choice in objects(event.get("choices")))
    for event in events:
        # Azure opens with a chunk whose id and model are empty.
        found.id, found.model = found.id or string(event.get("id")) or None, string(event.get("model")) or found.model
        choice = next((choice for choice in objects(event.get("choices")) if not parts.count(choice.get("index"))), {})
        delta = mapping(choice.get("delta"))
        # Perplexity sends the message so far beside each delta, and Together the text again.
        item = delta or mapping(choice.get("message"))
        # A server that sends no deltas calls each piece a message.
        if deltas and item and not delta and (item.get("content") or _calls(item)):
            turn, calls = Turn(), _Calls()
        _add(turn, item or {"content": choice.get("text")})
        for entry in _calls(item):
            calls.add(entry, whole=not delta)
        executed |= {str(each.get("index")): each for each in objects(item.get("executed_tools"))}
        found.finish_reason = string(choice.get("finish_reason") or choice.get("stop_reason")) or found.finish_reason
        if error := choice.get("error") or mapping(event.get("x_groq")).get("error"):
            found.error = parts.failure(error)
        if used := event.get("usage") or mapping(event.get("x_groq")).get("usage") or choice.get("usage"):
            found.usage = _usage(mapping(used))
    turn.calls = [parts.call(call["id"], call["name"], _joined(call["pieces"])) for call in calls.found]
    turn.attachments += (each | {"type": "server_tool_use", "name": each.get("type")} for each in executed.values())
    return turn.into(found)


def _usage(used: Json) -> Json:
    of_input, of_output = mapping(used.get("prompt_tokens_details")), mapping(used.get("completion_tokens_details"))
    asked, said = (
        used.get("prompt_tokens", used.get("input_tokens")),
        used.get("completion_tokens", used.get("output_tokens")),
    )
    # Each name is some provider's or gateway's: DeepSeek, Moonshot, Mistral, and those that serve Claude.
    hits = ("prompt_cache_hit_tokens", "cached_tokens", "num_cached_tokens", "cache_read_input_tokens")
    read = of_input.get("cached_tokens") or parts.first(used, *hits)
    written = parts.first(of_input, "cache_write_tokens", "cache_creation_tokens") or used.get(
        "cache_creation_input_tokens"
    )
    if (parts.total(read, written) or 0) > (parts.count(asked) or 0):  # so this gateway counts them apart
        asked = parts.total(asked, read, written)
    output = parts.with_the_rest(asked, said, used.get("total_tokens"))
    reasoning = (
        of_output.get("reasoning_tokens") or used.get("reasoning_tokens") or (output or 0) - (parts.count(said) or 0)
    )
    if "citation_tokens" in used:  # Perplexity bills these two beside its total
        asked, output = parts.total(asked, used["citation_tokens"]), parts.total(said, reasoning)
    return parts.usage(
        asked, output, cache_read_tokens=read, cache_write_tokens=written,
        reasoning_tokens=None if said is None else reasoning,
        input_audio_tokens=of_input.get("audio_tokens"), output_audio_tokens=of_output.get("audio_tokens"),
    )  # fmt: skip
