"""Codex's rollout files, with or without the envelope of `type` and `payload`, and what `codex exec --json` prints."""

from dejarun._analysis.labels import counted
from dejarun._formats.read import call_facts, messages
from dejarun._formats.read.coerce import as_text, instant
from dejarun._formats.read.errors import no_reply
from dejarun._formats.read.runs import Crossing, Run
from dejarun._formats.read.transcripts.conversation import Transcript
from dejarun._providers import parts
from dejarun._providers.parts import first, mapping, objects, without
from dejarun._values import Data

Line = dict[str, Data]
_ENVELOPES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
_COUNTS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "reasoning_tokens")
_EXEC_TOOLS = ("command_execution", "mcp_tool_call", "file_change", "web_search", "todo_list", "collab_tool_call")
_EXEC_RESULTS = ("aggregated_output", "result", "error", "status")


def read(document: Data) -> list[Run] | None:
    lines = objects(document)
    if not any(map(_is_own, lines)) and not (lines[1:] and _is_an_old_header(lines[0])):
        return None
    session = _Session()
    for line in lines:
        session.take(line)
    return [session.finish()]


def _is_an_old_header(line: Line) -> bool:
    known = {"id", "timestamp", "instructions"}
    return line.keys() >= known or {"id", "timestamp"} <= line.keys() <= known | {"git"}


def _is_own(line: Line) -> bool:
    kind = line.get("type")
    return (kind in _ENVELOPES and "payload" in line) or kind == "thread.started" or line.get("record_type") == "state"


class _Session:
    """Gathers the items of each reply, and pairs replies with counts of tokens, which come before or after them."""

    def __init__(self) -> None:
        self._transcript = Transcript("codex")
        self._run, self._conversation = self._transcript.run, self._transcript.begin()
        self._fields: dict[str, Data] = {"provider": "openai"}
        self._instructions: list[messages.Message] = []
        self._pieces: list[Data] = []
        self._time: int | None = None  # of the latest piece
        self._uncounted: Crossing | None = None
        self._early: dict[str, Data] | None = None  # a count whose reply is still to come
        self._total: dict[str, Data] = {}
        self._unmatched = 0

    def take(self, line: Line) -> None:
        kind, payload, time = as_text(line.get("type")), mapping(line.get("payload")), instant(line.get("timestamp"))
        if kind == "session_meta" or (not kind and ("instructions" in line or _is_an_old_header(line))):
            self._start(payload or line)
        elif kind == "turn_context":
            self._end_reply()
            effort = {"reasoning_effort": payload["effort"]} if payload.get("effort") else {}
            self._fields |= dict.fromkeys(("requested_model", "model"), payload.get("model")) | {"params": effort}
            self._run.excused.append(line)
        elif kind == "event_msg":
            self._event(payload)
        elif kind == "compacted":
            self._end_reply()
            self._drop_early_count()
            self._conversation.restart(list(self._instructions))
            self._conversation.tell(messages.read(payload.get("replacement_history") or payload.get("message")), time)
        elif kind.startswith(("thread.", "turn.", "item.")):
            self._printed(line)
        elif "record_type" not in line:
            self._item(payload if kind == "response_item" else line, time)

    def _start(self, meta: Line) -> None:
        given = first(meta, "base_instructions", "instructions")
        if not self._instructions:
            self._instructions = messages.system(first(given, "text") or given)
            self._conversation.tell(self._instructions)
        self._fields["provider"] = meta.get("model_provider") or "openai"
        self._fields["tools"] = messages.tools(meta.get("dynamic_tools"))
        labels = {"session_id": first(meta, "id", "session_id"), "version": meta.get("cli_version")}
        self._run.labels = {name: as_text(value) for name, value in labels.items() if value} | self._run.labels

    def _item(self, item: Line, time: int | None) -> None:
        role = messages.role_of(item)
        if role == "assistant":
            self._pieces.append(item)
            self._time = time
        elif role:
            self._end_reply()
            self._conversation.tell(messages.read([item]), time)
        else:
            (self._run.excused if item.get("type") == "ghost_snapshot" else self._run.unknown).append(item)

    def _event(self, event: Line) -> None:
        kind = as_text(event.get("type"))
        if kind == "token_count":
            self._count(mapping(event.get("info")) or {"last_token_usage": event.get("usage") or event})
        elif kind in ("task_complete", "turn_complete", "turn_aborted"):
            self._end_reply()
        elif kind.endswith(("_begin", "_end", "_delta")):  # a tool's progress, whose result is an item
            self._run.excused.append(event)

    def _count(self, info: Line) -> None:
        total, used = call_facts.usage(info.get("total_token_usage")), call_facts.usage(info.get("last_token_usage"))
        if total == self._total:  # it is sent again with each change of the rate limits
            return
        if total:
            used = used or parts.usage(**{key: (total.get(key) or 0) - (self._total.get(key) or 0) for key in _COUNTS})
            self._total = total
        if not used or not any(used.values()):
            return
        self._end_reply()
        if self._uncounted:
            self._uncounted.answers[0][1]["usage"], self._uncounted = used, None
        else:
            self._drop_early_count()
            self._early = used

    def _drop_early_count(self) -> None:
        self._unmatched += self._early is not None
        self._early = None

    def _end_reply(self) -> None:
        if self._pieces:
            step = self._conversation.reply(self._pieces, self._fields | {"usage": self._early}, self._time)
            self._pieces, self._uncounted, self._early = [], None if self._early else step, None

    def _printed(self, line: Line) -> None:
        """An event of `codex exec --json`, which tells of a tool's call and its result at once."""
        item = mapping(line.get("item"))
        kind = first(item, "type", "item_type")
        if line["type"] == "turn.completed":
            self._count({"last_token_usage": line.get("usage")})
            if (note := "It counts tokens by the turn, so each turn's are on its last call.") not in self._run.lacks:
                self._run.lacks.append(note)
        elif line["type"] != "item.completed":
            return
        elif kind in ("agent_message", "assistant_message"):
            self._item({"role": "assistant", "content": item.get("text")}, None)
        elif kind == "reasoning":
            self._item(item, None)
        elif kind in _EXEC_TOOLS:
            given = item.get("arguments") or without(item, "id", "type", "item_type", "exit_code", *_EXEC_RESULTS)
            call = {"call_id": item.get("id"), "name": item.get("tool") or kind}
            self._item(call | {"type": "function_call", "arguments": given}, None)
            result = {"output": first(item, *_EXEC_RESULTS), "is_error": item.get("status") == "failed"}
            self._item(call | {"type": "function_call_output"} | result, None)
        else:
            self._run.unknown.append(item)

    def finish(self) -> Run:
        self._end_reply()
        self._drop_early_count()
        if self._transcript.finish() is None:
            raise no_reply()
        if self._unmatched:
            self._run.lacks.append(f"Left out: the tokens of {counted(self._unmatched, 'call')} with no reply in it.")
        return self._run
