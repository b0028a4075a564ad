"""On what ground a write may be absorbed: a setting names its table, or it is a library's or the program's own."""

from __future__ import annotations

import re
import sys
from functools import cache
from typing import TYPE_CHECKING

from dejarun._engine import callers
from dejarun._kinds.stores.access import Access

if TYPE_CHECKING:
    from dejarun._engine.replay.player import Player
    from dejarun._engine.replay.report import Ground
    from dejarun._engine.seam import Lane

# The modules in which frameworks keep an agent's state.
_KEEPER = re.compile(r"checkpoint|\.memory\b|langgraph\.(store|cache)|chat_store|message_histor|adk\.sessions")
_MAKES_A_TABLE = re.compile(r"(?i)create table (?:if not exists )?\W?(\w+)")


class Grounds:
    """The caller is in `passthrough`.

    Attributes:
        covers_the_program: Its own writes are absorbed too. Those of libraries are after an upgrade in any case.
    """

    def __init__(self, player: Player, covers_the_program: bool) -> None:
        self._player, self.covers_the_program = player, covers_the_program
        self._of_libraries: set[tuple[str, str]] = set()  # stores and places

    def of(self, lane: Lane, access: Access) -> Ground | None:
        """The ground for the call that is being made."""
        if self.is_ignored(access):
            return "ignored"
        if lane.inside is not None or not (self.covers_the_program or self._player.is_upgraded):
            return None
        if _is_a_keeper_calling() or self._is_a_librarys(access):
            self._of_libraries.update((access.store, place) for place in access.places)
            return "library"
        return "program" if self.covers_the_program else None

    def covers(self, recorded: Access) -> bool:
        """Whether a recorded call is one that this run need not make."""
        is_outdated = self._player.is_upgraded and self._is_a_librarys(recorded)
        return self.covers_the_program or is_outdated or self.is_ignored(recorded)

    def is_ignored(self, access: Access) -> bool:
        return bool(access.places) and all(map(self._player.comparer.ignored.has_table, access.places))

    def _is_a_librarys(self, access: Access) -> bool:
        """A statement may be made in a driver's own thread. Then it tells that a library makes all its tables."""
        unknown = {place for place in access.places if (access.store, place) not in self._of_libraries}
        modules = (module for name, module in list(sys.modules.items()) if unknown and _KEEPER.search(name))
        for file in filter(None, (vars(module).get("__file__") for module in modules if module is not None)):
            unknown.difference_update(_tables(file) if callers.owner_of(file) == callers.LIBRARY else ())
        return bool(access.places) and not unknown


def _is_a_keeper_calling() -> bool:
    """Whether such a module is making the present call, with none of the program's code in between."""
    for frame in callers.outward(sys._getframe()):
        if (owner := callers.owner(frame)) == callers.USER:
            break
        if owner == callers.LIBRARY and _KEEPER.search(str(frame.f_globals.get("__name__"))):
            return True
    return False


@cache
def _tables(file: str) -> list[str]:
    return [name.lower() for name in _MAKES_A_TABLE.findall(" ".join(callers.source_lines(file)))]
