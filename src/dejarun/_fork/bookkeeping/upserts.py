"""Tells whether an answer could depend on an older row that an upsert met. The tape does not show such a row."""

import re
from typing import NamedTuple

from dejarun._kinds.stores import sql
from dejarun._kinds.stores.values import FRESH
from dejarun._values import Data

_UPSERT = re.compile(r"^(insert or (replace|ignore)|replace) into | on conflict\b")
_ASSIGNMENT = re.compile(r"(\w+) ?= ?(.+)")
_GIVEN = r"(excluded\.\w+|\?|current_timestamp|now|datetime)(::\w+)?"  # a value that owes nothing to the older row
Keys = set[tuple[Data, ...]]


class Upsert(NamedTuple):
    """What a statement does to a row that is there already.

    Attributes:
        keys: The columns of its ON CONFLICT, if it names any.
        inserted: The columns that its INSERT names, if it names any.
        assigned: The expression that each column gets, without what stands in brackets.
        replaces: The older row goes altogether.
        ignores: The older row stays as it is, and the count of rows tells of that.
        is_conditional: Its update has a WHERE.
    """

    keys: list[str]
    inserted: list[str]
    assigned: dict[str, str]
    replaces: bool
    ignores: bool
    is_conditional: bool

    def gives(self, column: str) -> bool:
        return not self.inserted or column in self.inserted or column in self.assigned

    def overwrites(self, column: str) -> bool:
        is_given = re.fullmatch(_GIVEN, self.assigned.get(column, ""))
        return self.replaces or column in self.keys or (bool(is_given) and not self.is_conditional)

    def adds_to(self, column: str) -> bool:
        found = re.fullmatch(rf"(\w+\.)?(?<!excluded\.){column} ?([-+]|\|\|) ?{_GIVEN}", self.assigned.get(column, ""))
        return found is not None and not self.is_conditional


class Table(NamedTuple):
    """A table in memory, after one run's writes. `keys` has the values of `key_columns` in each of its rows."""

    columns: list[str]
    key_columns: list[str]
    keys: Keys


def of(statement: sql.Statement) -> Upsert | None:
    if not _UPSERT.search(text := statement.text.partition(" returning ")[0].rstrip("; ")):
        return None
    keys, update = re.search(r"on conflict ?\(([\w, ]+)\)", text), text.partition(" do update set ")[2]
    while (flat := re.sub(r"\([^()]*\)", "", update)) != update:
        update = flat
    assignments, _, condition = update.partition(" where ")
    found = (_ASSIGNMENT.fullmatch(each.strip()) for each in assignments.split(","))
    replaces = text.startswith(("insert or replace", "replace"))
    assigned = {each[1]: each[2] for each in found if each}
    ignores = not replaces and " do update " not in text
    named = re.findall(r"\w+", keys[1]) if keys else []
    return Upsert(named, statement.columns, assigned, replaces, ignores, bool(condition))


def doubtful_columns(
    upserts: list[Upsert], before: Table, after: Table, query: str, was_empty: bool
) -> set[str] | None:
    """The selected columns whose cells may be an older row's. None if such a row may change the answer in any way.

    The query is known to give the recorded answer after the recorded writes, as if there had been no older row.

    Args:
        was_empty: The same query found nothing before the first write.
    """
    listed, _, rest = query.partition(" from ")
    conditions, keys = set(re.findall(r"\w+", rest)), set(after.key_columns)
    if not keys or (was_empty and conditions & set(after.columns) <= keys):
        return set()
    if not all(map(_is_made_up, before.keys - after.keys)):
        return None  # the recording may have written over a row that is still there now
    has_other_keys = not all(map(_is_made_up, after.keys - before.keys))
    doubtful = {
        column
        for column in set(after.columns) - keys
        if not all(each.overwrites(column) or (each.ignores and not has_other_keys) for each in upserts)
    }
    if doubtful & conditions:
        return None
    if not re.search(r"[ .,]\*", listed):
        doubtful &= set(re.findall(r"\w+", listed))
    if doubtful and (has_other_keys or "(" in listed or " as " in listed or "distinct " in listed):
        return None
    # A sum that came out as recorded began at nothing.
    return {column for column in doubtful if not all(each.adds_to(column) for each in upserts)}


def _is_made_up(key: tuple[Data, ...]) -> bool:
    """Whether a key that only one run has written is an id or a time, which no older row can have."""
    return any(FRESH.fullmatch(str(part)) for part in key)
