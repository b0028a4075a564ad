"""What each prompt adds to the conversation that it continues, and what it leaves out."""

import json
from collections import Counter
from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

from dejarun._analysis.model_steps import ModelStep
from dejarun._providers.parts import Json, objects

_OPEN_CONVERSATIONS = 256


class PromptChange(NamedTuple):
    """How a prompt differs from that of `base`, the earlier step that it continues or repeats.

    Attributes:
        added: The places of the new messages. The model's own reply, sent back to it, is not new.
        dropped: The messages that `base` saw and this step does not.
        tools: The names of the tools that were added or changed, and of those that were taken away.
        params: The old and new value of each parameter that changed, the requested model among them.
    """

    base: ModelStep | None
    added: list[int]
    dropped: list[Json]
    tools: tuple[list[str], list[str]]
    params: dict[str, tuple[object, object]]


def _key(message: Json) -> Hashable:
    calls = tuple(
        (str(call.get("name")), json.dumps(call.get("arguments"), sort_keys=True, default=str))  # in any order of keys
        for call in objects(message.get("tool_calls"))
    )
    return str(message.get("role")), str(message.get("content") or "").strip(), calls, str(message.get("attachments"))


class _Seen:
    def __init__(self, step: ModelStep) -> None:
        self.step, self.messages = step, step.messages
        self.tools = {str(tool.get("name")): tool for tool in step.tools}
        self.params = {"model": step.requested_model} | step.params

    @cached_property
    def keys(self) -> list[Hashable]:
        return [_key(message) for message in self.messages]

    @cached_property
    def spoken(self) -> set[Hashable]:
        """What tells this conversation from another with the same instructions."""
        keys = {key for key, message in zip(self.keys, self.messages, strict=True) if message.get("role") != "system"}
        # A result may come back with none of the history. Short ids, such as "call_0", prove nothing.
        ids = [call["id"] for call in self.step.tool_calls] + [item.get("tool_call_id") for item in self.messages]
        return keys | {_key(self.step.reply_message)} | {one for one in ids if isinstance(one, str) and len(one) >= 12}


class Prompts:
    """Follows the conversations of a tape, however they interleave. Give it the model steps in order."""

    def __init__(self) -> None:
        self._latest: list[_Seen] = []  # of each conversation, the most recent first

    def change(self, step: ModelStep) -> PromptChange:
        new = _Seen(step)
        # What is embedded is no part of a conversation, even if it is the same text.
        alike = [old for old in self._latest if (old.step.name == "embeddings") == (step.name == "embeddings")]
        starts = [old for old in alike if old.messages and new.messages[: len(old.messages)] == old.messages]
        dropped: list[Json] = []
        old: _Seen | None
        if starts:
            old = max(starts, key=lambda seen: (len(seen.messages), _is_echoed(seen, new)))
            added = list(range(len(old.messages), len(new.messages)))
        else:
            old = max(alike, key=lambda seen: len(seen.spoken & new.spoken), default=None)
            old = old if old and old.spoken & new.spoken - {_key(step.reply_message)} else None
            added = beyond(new.keys, old.keys if old else [])
            dropped = [old.messages[place] for place in beyond(old.keys, new.keys)] if old else []
        # A repeated prompt may be one of several samples, and any of them can be continued.
        spent = old if added or dropped else None
        self._latest = [new, *(seen for seen in self._latest if seen is not spent)][:_OPEN_CONVERSATIONS]
        if old is None:
            return PromptChange(None, added, [], (list(new.tools), []), {})
        reply = _key(old.step.reply_message)
        echo = next((place for place in added if _key(new.messages[place]) == reply), None)
        tools = [name for name, tool in new.tools.items() if old.tools.get(name) != tool]
        params = {name: (old.params.get(name), new.params.get(name)) for name in old.params | new.params}
        return PromptChange(
            old.step,
            [place for place in added if place != echo],
            dropped,
            (tools, [name for name in old.tools if name not in new.tools]),
            {name: pair for name, pair in params.items() if pair[0] != pair[1]},
        )


def _is_echoed(old: _Seen, new: _Seen) -> bool:
    return any(_key(message) == _key(old.step.reply_message) for message in new.messages[len(old.messages) :][:1])


def beyond(keys: list[Hashable], others: list[Hashable]) -> list[int]:
    """The places of the keys that are left once each of `others` has taken the first that equals it."""
    left, places = Counter(others), []
    for place, key in enumerate(keys):
        left[key] -= 1
        if left[key] < 0:
            places.append(place)
    return places
