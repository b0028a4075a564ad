"""Lists of chat messages, alone or in records. Each of the assistant's messages was a model call."""

from dejarun._analysis.labels import counted
from dejarun._formats.read import messages
from dejarun._formats.read.coerce import as_text, parsed
from dejarun._formats.read.errors import BadSource
from dejarun._formats.read.runs import ONLY_READABLE, Crossing, Run, model_step, tool_step
from dejarun._providers.parts import first, listed, mapping, without
from dejarun._tape.records import Fact
from dejarun._values import Data

_USUAL = ("messages", "traj", "trajectory", "conversation", "conversations", "history", "chat", "contents")


def read(document: Data) -> list[Run] | None:
    records = [document] if _is_chat(document) else listed(document)
    if isinstance(document, dict) and _find(document) is None:
        lists = (value for value in document.values() if isinstance(value, list) and value and _find(value[0]))
        records = next(lists, [])
    found = [_find(record) for record in records]
    if not any(found):
        return None
    runs = []
    for n, (record, chat) in enumerate(zip(records, found, strict=True), 1):
        try:
            runs.append(_run(mapping(record), *(chat or ("", []))))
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


def _run(record: dict[str, Data], field: str, items: list[Data]) -> Run:
    if not items:
        raise BadSource("expected a list of messages, as the other records have.")
    for n, item in enumerate(items, 1):
        if messages.role_of(item) is None:
            has = f"has the role {as_text(role)[:40]!r}" if (role := first(item, "role")) else "has no role"
            raise BadSource(f"message {n} {has}; expected system, user, assistant or tool.")
    chat = messages.read(items)
    if chat[0]["role"] != "system":
        chat = messages.system(first(record, "system", "instructions", "systemInstruction")) + chat
    answer = first(record, "response", "completion", "output")
    if chat[-1]["role"] != "assistant" and answer and answer is not items:
        chat.append(messages.reply(answer))
    replies = [at for at, message in enumerate(chat) if message["role"] == "assistant"]
    if not replies:
        raise BadSource("its messages hold no reply from the assistant, so there is no model call to import.")
    common = {"requested_model": as_text(record.get("model")) or None, "tools": messages.tools(record.get("tools"))}
    steps = [model_step(common | chat[at] | {"messages": chat[:at], "text": chat[at]["content"]}) for at in replies]
    rest = chat[replies[-1] + 1 :]
    steps += _last_tools(chat[replies[-1]].get("tool_calls", []), rest)

    unknown = ["times", "token counts", "sampling parameters"]
    unknown += [what for what, key in (("model name", "requested_model"), ("tool schemas", "tools")) if not common[key]]
    lacks = [
        ONLY_READABLE,
        f"It has no {', '.join(unknown)} or exit status.",
        "Each prompt is taken to be all the messages before its reply.",
    ]
    if unnamed := sum(not call["name"] for message in chat for call in message.get("tool_calls", ())):
        lacks.append(f"The name is missing from {counted(unnamed, 'tool call')}.")
    others = without(record, field, "system", "instructions")
    labels = {name: as_text(value) for name, value in others.items() if isinstance(value, str | int | float)}
    facts = [Fact("conversation", "after the last reply", rest)] if rest else []
    return Run("messages", steps, lacks, labels, facts)


def _last_tools(calls: list[Data], rest: list[messages.Message]) -> list[Crossing]:
    """Other calls get their results from the next prompt when the tape is read. The last reply has none."""
    results = [message for message in rest if message["role"] == "tool"]
    steps = []
    for call in calls:
        result = next((each for each in results if each.get("tool_call_id") in (call["id"], None)), None)
        if result is not None:
            results.remove(result)
            steps.append(tool_step(call["name"], call["arguments"], result["content"], call["id"]))
    return steps
