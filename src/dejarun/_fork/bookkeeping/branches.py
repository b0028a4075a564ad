"""Tells the writes of a tool that is only a branch of an `if`. No step encloses them, yet they are no bookkeeping."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from dejarun._analysis import ModelStep
from dejarun._analysis.diff.data import canonical, structured, without_prose
from dejarun._kinds.comparing import unfolded
from dejarun._kinds.stores.access import Access
from dejarun._kinds.stores.values import Changed
from dejarun._providers.parts import Json
from dejarun._tape.records import TOOLS

if TYPE_CHECKING:
    from dejarun._engine.replay.matching import Entry
    from dejarun._engine.replay.player import Player
    from dejarun._fork.bookkeeping.ledger import Ledger

Said = tuple[str | None, Sequence[Json]]  # a reply's text and its tool calls
# Calls that only give the answer or hand over, and those that are named like the class of a structured answer.
_DOES_NOTHING = re.compile(r"(?i:final.*|finish|answer|respond|reply|transfer_to_.*)|([A-Z][a-z0-9]+){2,}")
_NAMES, _ARGUMENTS = ("tool", "tool_name", "action", "function", "name"), ("arguments", "args", "action_input", "input")


class Branches:
    """Args: `new_replies` gives each reply that was live or set."""

    def __init__(self, player: Player, ledger: Ledger, new_replies: Callable[[], list[Said]]) -> None:
        self._player, self._ledger, self._new_replies = player, ledger, new_replies

    def claims(self, access: Access, entry: Entry) -> bool:
        """Whether a write that would be answered as `entry` was may be such a tool's own work."""
        recorded, new_calls = self._ledger.access(entry), self.new_calls()
        assert recorded is not None
        changed = list(self._ledger.differences(recorded, access))
        if self.is_only_in_branches(recorded):
            # It may be the same call again, with the ids and the words of a new reply.
            is_alike = all(each.sort != "plain" for each in changed) and bool(self._new_replies())
            return bool(new_calls) or entry.used or not is_alike
        # Such writes also keep the books. Then they hold the conversation, and not only an argument.
        written = str(access.values)
        arguments = (call["arguments"] for call in new_calls if str(call.get("id") or "\0") not in written)
        given = [value for each in arguments for value in _innermost(unfolded(each))]
        if any(each.new in given for each in changed) or (given and not changed):
            return True
        # In a branch, a number may be worked out from an argument, and a text may be made of one.
        said = [text.strip() for text, _ in self._new_replies() if text and text.strip()]
        held = [str(value) for value in _innermost(unfolded(access.values))]
        if not given or not self._in_a_branch.get(entry.begin.id) or any(a in b for a in said for b in held):
            return False
        return any(_may_come_from(each, given) for each in changed)

    def new_calls(self) -> list[Json]:
        """The calls of such tools that new replies have asked for, beyond those that the recording's did."""
        left, found = Counter(self._recorded_calls), []
        for call in (call for said in self._new_replies() for call in self._calls_in(*said)):
            left[_key(call)] -= 1
            if left[_key(call)] < 0:
                found.append(call)
        return found

    def _calls_in(self, text: str | None, calls: Sequence[Json]) -> list[Json]:
        """The calls of such tools that a reply asks for: by the provider's means, or as JSON in its text."""
        said = None if calls else structured(text or "")
        if isinstance(said, dict) and ("tool" in said or said.keys() & _ARGUMENTS):
            name = next((said[key] for key in _NAMES if isinstance(said.get(key), str)), "answer")
            arguments = next((said[key] for key in _ARGUMENTS if key in said), without_prose(said))
            calls = [{"name": name, "arguments": arguments}]
        seen, names = self._player.facts(TOOLS), (str(call.get("name")) for call in calls)
        pairs = zip(calls, names, strict=True)
        return [call for call, name in pairs if not seen.get(name) and not _DOES_NOTHING.fullmatch(name)]

    @cached_property
    def _recorded_calls(self) -> list[str]:
        replies = (step for step in self._player.index.tape.steps if isinstance(step, ModelStep))
        return [_key(call) for step in replies for call in self._calls_in(step.text, step.tool_calls)]

    def is_only_in_branches(self, recorded: Access) -> bool:
        """Whether the recording made writes like this one only after a reply had called such a tool."""
        return _likeness(recorded) in self._only_in_branches

    @cached_property
    def _only_in_branches(self) -> set[object]:
        made: dict[bool, set[object]] = {True: set(), False: set()}  # by whether that was in a branch
        for step, is_in_one in self._in_a_branch.items():
            if access := self._ledger.access(self._player.index.entries[step]):
                made[is_in_one].add(_likeness(access))
        return made[True] - made[False]

    @cached_property
    def _in_a_branch(self) -> dict[int, bool]:
        """By the id of each step outside any tool call: whether the latest reply had called such a tool."""
        index, found = self._player.index, {}
        in_a_branch: dict[int | None, bool] = {None: False}  # by lane, with None for those that ask no model
        for step in index.tape.steps:
            if isinstance(step, ModelStep):
                if step.name != "embeddings":
                    in_a_branch[step.lane] = in_a_branch[None] = bool(self._calls_in(step.text, step.tool_calls))
            elif not step.inside and step.id in index.entries:
                found[step.id] = in_a_branch.get(step.lane, in_a_branch[None])
        return found


def _may_come_from(change: Changed, arguments: list[object]) -> bool:
    if change.sort == "plain" and type(change.new) in (int, float):
        return any(type(each) in (int, float) for each in arguments)
    if change.sort not in ("plain", "wording") or not isinstance(change.new, str):
        return False
    words = (re.compile(rf"(?<!\w){re.escape(each)}(?!\w)") for each in arguments if isinstance(each, str) and each)
    return any(word.search(change.new) and not word.search(str(change.old)) for word in words)


def _likeness(access: Access) -> object:
    return access.writes if access.store == "files" else access.pattern


def _key(call: Json) -> str:
    return canonical([call.get("name"), unfolded(call.get("arguments"))])


def _innermost(value: object) -> list[object]:
    if isinstance(value, dict | list):
        return [each for item in (value.values() if isinstance(value, dict) else value) for each in _innermost(item)]
    return [value, str(value)]
