"""What a replay asks about moves. Most replays never have to look, so the code that does is loaded on demand."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from dejarun._engine import context
from dejarun._engine.moves.homes import Homes
from dejarun._engine.paths import Paths
from dejarun._values import Data, classes
from dejarun._values.forms import TAG

if TYPE_CHECKING:
    from dejarun._engine.moves.keys import Keys
    from dejarun._engine.replay.tape_index import TapeIndex

_OF_A_BOUNDARY, _OF_A_JOB, _OF_A_WAIT = {"function", "arguments"}, {"function", "args", "kwargs"}, {"for", "by"}


class Moves:
    """Attributes: `homes`, which knows the files that have changed, and where their definitions are now."""

    def __init__(self, index: TapeIndex, paths: Paths) -> None:
        self._index = index
        self.homes = Homes(paths, index.recording.facts.get("source", {}))
        self._found: dict[str, str] = {}
        classes.follow_move = self.homes.class_name

    @cached_property
    def _keys(self) -> Keys:
        from dejarun._engine.moves.keys import Keys

        requests = (entry.begin.request for entry in self._index.entries.values())
        waits = (f"by {request['by']}" for request in requests if request.keys() == _OF_A_WAIT)
        return Keys(self.homes, [*self._index.caller_keys(), *waits])

    def key(self, key: str) -> str:
        """The tape's key for a read or a wait that has this key now."""
        if key.endswith(" -") or key.count(" ") < 4:  # it names no code of the user's
            return key
        if key not in self._found:
            with context.passthrough():
                self._found[key] = self._keys.recorded(key)
        return self._found[key]

    def has_left(self, module: str, function: str, lines: str) -> bool:
        """Whether the caller in a recorded key is no longer in its module."""
        with context.passthrough():
            return self._keys.has_left(module, function, lines)

    def neutral(self, data: dict[str, Data]) -> dict[str, Data]:
        """The top level of a stored object or a request, with its code named alike before and after a move."""
        if TAG in data:
            if data[TAG] not in ("object", "enum", "exception") or not isinstance(data.get("type"), str):
                return data
            bases = {"bases": list(map(self._by_file, data["bases"]))} if isinstance(data.get("bases"), list) else {}
            return data | {"type": self._by_file(data["type"])} | bases
        if isinstance(function := data.get("function"), str):
            if data.keys() == _OF_A_BOUNDARY:
                with context.passthrough():
                    return data | {"function": self.homes.function_name(function)}
            if data.keys() == _OF_A_JOB:
                return data | {"function": self._by_file(":".join(function.rsplit(".", 1)), function)}
        elif data.keys() == _OF_A_WAIT:
            return data | {"by": self.key(f"by {data['by']}").removeprefix("by ")}
        return data

    def _by_file(self, name: object, otherwise: object = None) -> object:
        module, _, inner = str(name).partition(":")
        with context.passthrough():
            file = self.homes.file_of(module, inner) if inner else None
        return f"{file}:{inner}" if file else otherwise or name
