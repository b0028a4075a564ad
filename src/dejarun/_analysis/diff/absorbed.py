"""Doubts a fork whose absorbed writes differ from its parent's by more than the conversation does.

A history row follows what the model said. A payment of another amount does not, though it is absorbed alike.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from dejarun._analysis import ModelStep, Step, Tape
from dejarun._analysis.diff.data import Cleaner, contrast, cut
from dejarun._analysis.diff.effects import times
from dejarun._analysis.diff.made_up import MadeUp
from dejarun._kinds import stores
from dejarun._kinds.comparing import ABSENT, unfolded
from dejarun._kinds.stores import packed, values
from dejarun._kinds.stores.access import Access, text_of
from dejarun._tape.records import ABSORBED
from dejarun._values import Data, texts

_WORD = re.compile(r"\w+")


class _Conversation:
    """All that a run's models were told and said."""

    def __init__(self, tape: Tape) -> None:
        self._steps = [step for step in tape.steps if isinstance(step, ModelStep)]

    @cached_property
    def text(self) -> str:
        said = [[step.messages, step.tools, step.reply_message, step.requested_model] for step in self._steps]
        return b" ".join(texts(unfolded(said))).decode(errors="replace") + " " + json.dumps(said, default=str)

    @cached_property
    def replies(self) -> list[str]:
        return [(step.text or "").strip() for step in self._steps]

    @cached_property
    def usage(self) -> list[object]:
        return [step.usage for step in self._steps]

    def has_said(self, text: str) -> bool:
        """Whether a reply holds this text. One of several words may be cut short."""
        pattern = re.compile(r"(?<!\w)" + re.escape(text.removesuffix("...")) + r"(?!\w)" * (" " not in text), re.I)
        return bool(_WORD.search(text)) and any(map(pattern.search, self.replies))

    @cached_property
    def words(self) -> set[str]:
        return set(_WORD.findall(self.text.casefold()))

    @cached_property
    def values(self) -> set[str]:
        """What a program may note of each reply: its text, its length, its ids, its model and its tokens."""
        found: set[object] = set()
        for step in self._steps:
            text, tokens = step.text or "", [step.usage.get(f"{side}_tokens") or 0 for side in ("input", "output")]
            found |= {text, text.strip(), len(text), step.model, step.requested_model, step.finish_reason, sum(tokens)}
            found |= {*tokens, len(text.split()), *(call.get("id") for call in step.tool_calls)}
            found |= {message["content"] for message in step.messages if isinstance(message.get("content"), str)}
            found.add(step.response["body"].get("id") if isinstance(step.response["body"], dict) else None)
        return set(map(str, found - {None}))


def doubts(parent: Tape, fork: Tape) -> Iterator[str]:
    """Why a fork that made its parent's decisions may have done something else even so."""
    if fork.parent is None or fork.parent != parent.id or "imported" in parent.header:
        return
    known = fork.facts.get(ABSORBED, {})
    by_id, sides = {step.id: step for step in parent.steps}, (_Conversation(parent), _Conversation(fork))
    excused: set[tuple[str, str]] = set()
    made_up = MadeUp(parent, fork)
    for step in fork.steps:
        if not isinstance(fact := known.get(str(step.id)), dict):
            continue
        if fact.get("ground") != "program":
            excused.update((access.store, place) for access in filter(None, [_access(step)]) for place in access.writes)
        elif (recorded := by_id.get(fact.get("of") or -1)) is not None:
            old, new = _written(recorded, parent), _written(step, fork)
            each = next((each for each in values.changed(old, new) if not _follows(each, *sides, made_up)), None)
            if each and each.sort == "packed":
                yield f"Step {step.n} of B, {_title(step)}, writes other binary data, which cannot be read."
            elif each:
                change = f"{each.name}: " * bool(each.name) + " -> ".join(contrast(each.old, each.new))
                yield f"Step {step.n} of B, {_title(step)}, writes what no reply of the model accounts for: {change}."
    (before, old_steps), (now, new_steps) = _counts(parent, excused), _counts(fork, excused)
    for pattern, step in (old_steps | new_steps).items():
        if before[pattern] != now[pattern]:
            counts = f"{times(before[pattern])} in A, {times(now[pattern])} in B"
            yield f"Outside any tool call, {_title(step)} is made {counts}."


def _title(step: Step) -> str:
    return cut(f"{step.kind} {step.name}", 60)


def _access(step: Step) -> Access | None:
    return stores.access_of(step.kind, step.name, step._recording.request(step._begin))


def _counts(tape: Tape, excused: set[tuple[str, str]]) -> tuple[Counter[object], dict[object, Step]]:
    """The program's writes outside any tool call, by their shapes, and a step of each."""
    counts: Counter[object] = Counter()
    examples: dict[object, Step] = {}
    for step in tape.steps:
        is_loose = step.kind in ("db", "http", "socket", "file") and step.inside is None and not step.in_child
        if is_loose and not step.error and not step._refused and (access := _access(step)) and access.effect == "write":
            is_a_log = step.kind == "file" and step.name.endswith(".log")
            if not is_a_log and excused.isdisjoint((access.store, place) for place in access.writes):
                key = step.kind, access.shape
                counts[key] += 1
                examples.setdefault(key, step)
    return counts, examples


def _written(step: Step, tape: Tape) -> Data:
    content = b"".join(texts([sent.value for sent in step._sent]))
    return _as_text([access.values if (access := _access(step)) else None, content], Cleaner(tape))


def _as_text(value: Data, cleaner: Cleaner, may_be_packed: bool = True) -> Data:
    if may_be_packed and isinstance(value, str | bytes):
        data = b"".join(texts(value))
        if (inner := packed.opened(data)) is not data:
            with suppress(RecursionError):
                return _as_text(inner, cleaner, may_be_packed=False)
    if isinstance(value, dict):
        return {name: _as_text(item, cleaner, may_be_packed) for name, item in value.items()}
    if isinstance(value, list):
        return [_as_text(item, cleaner, may_be_packed) for item in value]
    return cleaner.text(text_of(value)) if isinstance(value, str | bytes) else value


def _follows(change: values.Changed, then: _Conversation, now: _Conversation, made_up: MadeUp) -> bool:
    """Whether a value has changed as the conversation did."""
    old, new = ("" if side is ABSENT else str(side) for side in (change.old, change.new))
    if change.sort == "packed":
        return False
    if change.sort == "measure":
        return then.text != now.text or then.usage != now.usage
    if not (new in now.values or made_up.explains(old, new, now.text)):
        return False
    if change.sort == "fresh":  # unless it is another of the ids that the recording knew
        return not isinstance(change.new, str) or new in now.values or not (new in then.text and old in then.text)
    if isinstance(change.old, str) and isinstance(change.new, str):
        if old.strip() and old.strip() in then.replies:
            return _is_a_reply_still(old.strip(), new.strip(), then, now)
        if then.has_said(old) and now.has_said(new) and not (now.has_said(old) and then.has_said(new)):
            return True  # a part of a reply, such as its start
    if old in then.values | {""} and new in now.values | {""}:
        return then.text != now.text
    before, after = (Counter(_WORD.findall(values.FRESH.sub("", side).casefold())) for side in (old, new))
    lost, gained = (before - after).keys(), (after - before).keys()
    if change.sort == "plain" and not isinstance(change.new, dict | list):
        return False
    return lost <= then.words | _parts(then) and gained <= now.words | _parts(now) and then.text != now.text


def _is_a_reply_still(old: str, new: str, then: _Conversation, now: _Conversation) -> bool:
    """Whether what stands in the place of a recorded reply is a new one, or is made of one."""
    if then.replies == now.replies:
        return False
    if len(then.replies) != len(now.replies) or (old, new) in zip(then.replies, now.replies, strict=True):
        return set(_WORD.findall(new.casefold())) <= now.words | _parts(now)
    said = set(_WORD.findall(" ".join(now.replies).casefold()))
    return now.has_said(new) or (bool(new) and set(_WORD.findall(new.casefold())) <= said)


def _parts(conversation: _Conversation) -> set[str]:
    return set(_WORD.findall(" ".join(conversation.values).casefold()))
