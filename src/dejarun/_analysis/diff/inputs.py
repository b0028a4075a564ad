"""Says what differed in the input of two model steps."""

from collections.abc import Iterator
from typing import NamedTuple

from dejarun._analysis import ModelStep
from dejarun._analysis.diff.align import Item, align
from dejarun._analysis.diff.data import Cleaner, brief, canonical, contrast, describe, listed, structured
from dejarun._values import Data

_ROLES = ("system", "tool", "user", "assistant")  # the likeliest cause first
_MOST = 10


class _Message(NamedTuple):
    role: str
    title: str
    content: Data
    rest: Data
    arguments: str = ""  # of the call that a tool's result answers

    @property
    def item(self) -> Item:
        return Item(canonical(self), self.title)


def cause(a: ModelStep, b: ModelStep, cleaners: tuple[Cleaner, Cleaner]) -> list[str]:
    """A heading, then a line for each difference."""
    if edited := [side for side, step in (("A", a), ("B", b)) if step.origin == "edited"]:
        return [f"The reply in {' and '.join(edited)} was set with --set."]
    old, new = _messages(a, cleaners[0]), _messages(b, cleaners[1])
    lines = [*_settings(a, b), *_words(old, new)]
    if lines:
        more = [f"  and {len(lines) - _MOST} more differences"] * (len(lines) > _MOST)
        return ["What differed in its input, from A to B:", *(f"  {line}" for line in lines[:_MOST]), *more]
    if not old or a.warning or b.warning:
        return ["The tapes do not hold its whole input, so the cause is unknown."]
    return ["Its input was the same: the model sampled differently."]


def _settings(a: ModelStep, b: ModelStep) -> Iterator[str]:
    if a.requested_model != b.requested_model and not (a.model and a.model == b.model == b.requested_model):
        yield f"model: {a.model or a.requested_model} -> {b.model or b.requested_model}" + (
            f" (asked for as {a.requested_model} -> {b.requested_model})" if a.model and a.model == b.model else ""
        )
    elif a.model != b.model:
        yield f"model snapshot: {a.model or '(not named)'} -> {b.model or '(not named)'}"
    if a.provider != b.provider:
        yield f"provider: {a.provider} -> {b.provider}"
    if changed := describe(a.params, b.params):
        yield f"parameters: {changed}"
    old, new = ({str(tool.get("name")): tool for tool in step.tools} for step in (a, b))
    if gone := [name for name in old if name not in new]:
        yield f"tools no longer offered: {listed(gone)}"
    if added := [name for name in new if name not in old]:
        yield f"tools now offered: {listed(added)}"
    for name in old:
        if name in new and (changed := describe(old[name], new[name], 1)):
            yield f"schema of the tool {name}: {changed}"
    if not gone and not added and list(old) != list(new):
        yield "the tools are offered in another order"


def _messages(step: ModelStep, cleaner: Cleaner) -> list[_Message]:
    """Without call ids, and with the results of each batch in a fixed order."""
    found: list[_Message] = []
    results: list[_Message] = []
    asked: dict[Data, dict[str, Data]] = {}
    for message in step.messages:
        role, content = str(message.get("role")), cleaner.data(message.get("content"))
        rest = {name: message[name] for name in ("attachments", "reasoning", "is_error") if message.get(name)}
        if role == "tool":
            call = asked.get(str(message.get("tool_call_id")), {})
            data = structured(content) if isinstance(content, str) else None
            title = f"result of {call.get('name') or message.get('name') or 'a tool'}"
            results.append(
                _Message(role, title, content if data is None else data, rest, canonical(call.get("arguments")))
            )
            continue
        calls = message.get("tool_calls") or []
        asked |= {str(call.get("id")): call for call in calls}
        if calls:
            rest["calls"] = sorted(([call.get("name"), call.get("arguments")] for call in calls), key=canonical)
        title = {"system": "system prompt", "assistant": "earlier reply"}.get(role, f"{role} message")
        found += [*_in_order(results), _Message(role, title, content, rest)]
        results = []
    return found + _in_order(results)


def _in_order(results: list[_Message]) -> list[_Message]:
    return sorted(results, key=lambda result: (result.title, result.arguments))


def _words(old: list[_Message], new: list[_Message]) -> list[str]:
    lines: list[tuple[str, str]] = []
    for i, j in align([message.item for message in old], [message.item for message in new]):
        x, y = None if i is None else old[i], None if j is None else new[j]
        if x and y and x.title == y.title:
            if canonical(x.content) != canonical(y.content):
                if isinstance(x.content, str) and isinstance(y.content, str):
                    lines.append((x.role, f"{x.title}: {' -> '.join(contrast(x.content, y.content, 42))}"))
                else:
                    lines.append((x.role, f"{x.title}: {describe(x.content, y.content, 2)}"))
            elif changed := describe(x.rest, y.rest, 1):
                lines.append((x.role, f"{x.title}: {changed}"))
            continue
        for side, only in (("A", x), ("B", y)):
            if only:
                lines.append((only.role, f"{only.title}, only in {side}: {brief(only.content or only.rest)}"))
    lines.reverse()  # within a role, what came just before the decision
    lines.sort(key=lambda line: _ROLES.index(line[0]) if line[0] in _ROLES else len(_ROLES))
    return [line for _, line in lines]
