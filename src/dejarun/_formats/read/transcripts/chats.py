"""Lists of chat messages, alone or in records. Each of the assistant's messages was a model call."""

from dejarun._analysis.labels import counted
from dejarun._formats.read import call_facts, messages
from dejarun._formats.read.coerce import as_text, instant, parsed
from dejarun._formats.read.errors import BadSource, no_reply
from dejarun._formats.read.runs import Run
from dejarun._formats.read.transcripts.conversation import Transcript
from dejarun._providers.parts import first, listed, mapping, without
from dejarun._values import Data

_TIMES = ("timestamp", "created_at", "createdAt", "create_time", "created", "time")
_PARAMS = ("temperature", "top_p", "top_k", "max_tokens", "max_completion_tokens", "seed", "stop", "tool_choice")
_USUAL = ("messages", "traj", "trajectory", "conversation", "conversations", "history", "chat", "contents")


def read(document: Data) -> list[Run] | None:
    records = [document] if _is_chat(document) else listed(document)
    if isinstance(document, dict) and _find(document) is None:
        lists = (value for value in document.values() if isinstance(value, list) and value and _find(value[0]))
        records = next(lists, [])
    model = first(document, "model", "model_name")
    found = [_find(record) for record in records]
    if not any(found):
        return None
    runs = []
    for n, (record, chat) in enumerate(zip(records, found, strict=True), 1):
        try:
            runs.append(_run(mapping(record), *(chat or ("", [])), model))
        except BadSource as error:
            raise BadSource(f"record {n}: {error}" if len(records) > 1 else str(error)) from None
    return runs


def _is_chat(value: Data) -> bool:
    return isinstance(value, list) and any(messages.role_of(item) and not _holds_chat(item) for item in value[:3])


def _holds_chat(item: dict[str, Data]) -> bool:
    return any(isinstance(item.get(name), list) and _is_chat(item[name]) for name in _USUAL)


def _find(record: Data, depth: int = 1) -> tuple[str, list[Data]] | None:
    """A record's list of messages, and the field that holds it."""
    if _is_chat(record):
        return "", record
    fields = mapping(record)
    chats = {name: items for name, value in fields.items() if _is_chat(items := parsed(value))}
    if chats:
        name = max(chats, key=lambda name: (name in _USUAL, len(chats[name])))
        return name, chats[name]
    inner = (_find(value, depth - 1) for value in fields.values() if depth and isinstance(value, dict))
    return next(filter(None, inner), None)


def _run(record: dict[str, Data], field: str, items: list[Data], model: Data) -> Run:
    if not items:
        raise BadSource("expected a list of messages, as the other records have.")
    for n, item in enumerate(items, 1):
        if messages.role_of(item) is None:
            has = f"has the role {as_text(role)[:40]!r}" if (role := first(item, "role")) else "has no role"
            raise BadSource(f"message {n} {has}; expected system, user, assistant or tool.")
    whole = [*items]
    if messages.role_of(items[0]) != "system":
        whole[:0] = messages.system(first(record, "system", "instructions", "systemInstruction"))
    answer = first(record, "response", "completion", "output", "chosen")
    if messages.role_of(items[-1]) != "assistant" and answer and answer is not items:
        whole.append(messages.reply(answer) | call_facts.of(parsed(answer)))
    common = {
        "requested_model": as_text(first(record, "model", "model_name") or model) or None,
        "tools": messages.tools(first(record, "tools", "functions")),
        "params": {name: record[name] for name in _PARAMS if record.get(name) is not None},
    }
    run = run_of("messages", whole, common)
    replies = [step.answers[0][1] for step in run.crossings if step.kind == "model"]
    if len(replies) == 1:  # otherwise a record's count may be of any of them, or of all
        replies[0]["usage"] = replies[0]["usage"] or call_facts.of(record).get("usage", {})
    others = without(record, field, "system", "instructions", "tools", "functions")
    run.labels = {name: as_text(value) for name, value in others.items() if isinstance(value, str | int | float)}
    run.sources = [record or items]
    return run


def run_of(format: str, items: list[Data], common: dict[str, Data]) -> Run:
    """A run from a list of messages, with the fields that its model steps have in `common`."""
    transcript = Transcript(format)
    conversation = transcript.begin()
    for group in messages.grouped(items):
        last = messages.unwrapped(group[-1])
        time = instant(first(last, *_TIMES))
        if messages.role_of(last) == "assistant":
            conversation.reply(group, common | call_facts.of(last), time)
        else:
            conversation.tell(messages.read(group), time)
    if (run := transcript.finish()) is None:
        raise no_reply()
    if not run.started:
        # With no times to keep, calls before the last reply get their results from the next prompt, as in a recording.
        last_reply = max(at for at, step in enumerate(run.crossings) if step.kind == "model")
        asked = conversation.all_asked
        run.crossings = [step for at, step in enumerate(run.crossings) if at > last_reply or step not in asked]
    if unnamed := sum(not step.name for step in conversation.all_asked):
        run.lacks.append(f"The name is missing from {counted(unnamed, 'tool call')}.")
    return run
