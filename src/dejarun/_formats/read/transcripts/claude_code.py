"""Claude Code's session files, and what it prints with `--output-format stream-json`.

A reply is spread over a line for each block. Lines name their parents, so a file is a tree: it holds rewinds,
compactions and, in some versions, the conversations of subagents.
"""

from dejarun._formats.read import call_facts, messages
from dejarun._formats.read.coerce import as_text, instant
from dejarun._formats.read.errors import no_reply
from dejarun._formats.read.runs import Crossing, Run, model_step
from dejarun._formats.read.transcripts.conversation import Conversation, Transcript
from dejarun._providers.parts import first, listed, mapping, objects
from dejarun._values import Data

Line = dict[str, Data]
_TITLES = {"summary": "summary", "ai-title": "aiTitle", "custom-title": "customTitle"}
_LABELS = {"sessionId": "session_id", "session_id": "session_id", "gitBranch": "branch", "version": "version"}
# Lines that hold no turn. What text they have is still accounted for.
_OTHERS = frozenset((
    "system", "attachment", "result", "progress", "queue-operation", "last-prompt", "permission-mode", "mode",
    "agent-name", "agent-color", "pr-link", "frame-link", *_TITLES,
))  # fmt: skip
_BOOKKEEPING = ("file-history-snapshot", "stream_event", "rate_limit_event")


def read(document: Data) -> list[Run] | None:
    lines = listed(first(document, "loglines") or document)
    if not any(map(_is_turn, lines)):
        return None
    session = _Session(objects(lines))
    if (run := session.transcript.finish()) is None:
        raise no_reply()
    run.lacks.append("It has no system prompt, tool schemas or sampling parameters.")
    return [run]


def _is_turn(line: Data) -> bool:
    return first(line, "type") in ("user", "assistant") and "content" in mapping(line.get("message"))


class _Session:
    def __init__(self, lines: list[Line]) -> None:
        self.transcript = Transcript("claude-code")
        self._by_agent: dict[str, Conversation] = {}
        # For each line: its conversation, and how far that had come.
        self._places: dict[str, tuple[Conversation, list[messages.Message], int]] = {}
        self._continued: set[str] = set()  # the lines that a turn of the user's follows
        self._replies: dict[str, list[Line]] = {}
        # A resumed session repeats lines.
        distinct = {
            as_text([line["uuid"], line.get("message")]) if line.get("uuid") else str(at): line
            for at, line in enumerate(lines)
        }
        for line in distinct.values():
            if _is_turn(line) and line["type"] == "assistant":
                self._replies.setdefault(_reply_id(line), []).append(line)
        for line in filter(_is_turn, lines):
            for name in ("toolUseResult", "tool_use_result"):  # the result again, as Claude Code displays it
                line.pop(name, None)
        for line in distinct.values():
            self._take(line)

    def _take(self, line: Line) -> None:
        run, kind, time = self.transcript.run, as_text(line.get("type")), instant(line.get("timestamp"))
        run.labels |= {label: as_text(line[name]) for name, label in _LABELS.items() if line.get(name)}
        conversation = self._conversation(line)
        if _is_turn(line) and kind == "user":
            told = messages.read([line["message"]])
            if all(message["role"] != "tool" for message in told):
                self._rewind(conversation, as_text(line.get("parentUuid")))
            conversation.tell(told, time)
        elif _is_turn(line):
            if pieces := self._replies.pop(_reply_id(line), None):
                _reply(conversation, pieces)
        elif line.get("subtype") == "compact_boundary":
            conversation.restart([])
            run.excused.append(line)
        elif first(line.get("attachment"), "type") == "queued_command":
            conversation.tell(messages.read([{"content": line["attachment"].get("prompt")}]), time)
        elif kind in _TITLES:
            run.labels["title"] = as_text(line.get(_TITLES[kind]))
        elif kind in _BOOKKEEPING:
            run.excused.append(line)
        elif kind not in _OTHERS:
            run.unknown.append(line)
        if line.get("uuid"):
            self._places[as_text(line["uuid"])] = (conversation, conversation.history, len(conversation.history))

    def _conversation(self, line: Line) -> Conversation:
        is_side = bool(line.get("isSidechain"))
        agent = as_text(line.get("parent_tool_use_id") or (is_side and (line.get("agentId") or "side")) or None)
        parent = self._places.get(as_text(line.get("parentUuid")))
        if agent == "side" and parent and parent[0] is not self._by_agent.get(""):  # old versions do not name them
            return parent[0]
        if agent not in self._by_agent or (agent == "side" and not line.get("parentUuid")):
            self._by_agent[agent] = self.transcript.begin(self._caller(line) if agent else None)
        return self._by_agent[agent]

    def _caller(self, line: Line) -> Crossing | None:
        """The tool call that started the subagent whose first line this is."""
        task = messages.flattened(first(line.get("message"), "content"))
        for step in self.transcript.waiting:
            is_named = step.request["extra"].get("call_id", "") == line.get("parent_tool_use_id")
            if is_named or first(step.request["arguments"], "prompt") == task:
                return step
        return None

    def _rewind(self, conversation: Conversation, parent: str) -> None:
        """A second turn after the same line takes back the first, and all that followed it."""
        if parent in self._continued and parent in self._places:
            _, history, length = self._places[parent]
            conversation.restart(history[:length])
        self._continued.add(parent)


def _reply_id(line: Line) -> str:
    return as_text([line["message"].get("id") or id(line), line.get("requestId")])


def _reply(conversation: Conversation, lines: list[Line]) -> None:
    blocks: list[Data] = []
    fields: dict[str, Data] = {"provider": "anthropic"}
    for line in lines:  # the last line has the final count of tokens
        blocks += [block for block in listed(line["message"]["content"]) if block not in blocks]
        fields |= call_facts.of(line["message"])
    said, time = {"role": "assistant", "content": blocks}, instant(lines[-1].get("timestamp"))
    if lines[0].get("isApiErrorMessage"):
        error = {"type": "APIError", "message": messages.read([said])[0]["content"]}
        step = model_step({"provider": "anthropic", "messages": list(conversation.history)}, error)
        conversation.add(step, conversation.latest, time)
    elif fields.get("model") == "<synthetic>":  # Claude Code's own words
        conversation.tell(messages.read([said]), time)
    else:
        conversation.reply([said], fields, time)
