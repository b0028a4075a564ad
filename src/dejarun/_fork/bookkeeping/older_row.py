"""Works out one row that was there before the run, such as a session's, after absorbed UPDATEs of it."""

import re

from dejarun._fork.bookkeeping.ledger import Done
from dejarun._kinds.kind import Request, first_result
from dejarun._kinds.stores import sql
from dejarun._values import Data

_KEYS = r"((?:[\w.]+ ?= ?\?(?: and )?)+)"
_SELECT = re.compile(rf"select ([\w.*, ]+) from (\w+) where {_KEYS}(?: limit \?(?: offset \?)?)?;?")
_UPDATE = re.compile(rf"update (\w+) set (.+) where {_KEYS};?")
_ASSIGNMENT = re.compile(r" ?(\w+) ?= ?(\?(?:::\w+)?|current_timestamp|now\(\)|datetime\(\?\)|\1 ?[-+] ?\?) ?")
Assigned = dict[str, list[tuple[str, list[Data]]]]  # by column: each expression that it was given, with its values


def row(recorded: list[Data], columns: list[str], query: Request, then: list[Done], now: list[Done]) -> Data:
    """The row after the writes `now`, given that it was `recorded` after `then`. None if that is not known."""
    if not (found := _SELECT.fullmatch(sql.parse(query["sql"]).text)) or found[1].startswith("distinct "):
        return None
    keys = dict(zip(_names(found[3]), sql.values_in(query), strict=False))
    listed = columns if found[1] == "*" else [each.split()[0].rpartition(".")[2] for each in found[1].split(",")]
    before, after = (_assigned(writes, found[2], keys) for writes in (then, now))
    if before is None or after is None or len(listed) != len(recorded) or "*" in listed:
        return None
    cells = []
    for name, cell in zip(map(str.lower, listed), recorded, strict=True):
        was, given = before.get(name, []), after.get(name, [])
        if was == given:
            cells.append(cell)
        elif was and given and was[-1] == ("?", [cell]) and given[-1][0] == "?":
            cells.append(given[-1][1][0])
        else:
            return None
    return cells


def _assigned(writes: list[Done], table: str, keys: dict[str, Data]) -> Assigned | None:
    """What the row with these keys was given. None if a write does anything else."""
    found: Assigned = {}
    for each in writes:
        update, values = _UPDATE.fullmatch(sql.parse(each.request["sql"]).text), sql.values_in(each.request)
        if not update or update[1] != table or first_result(each.answers).get("rowcount") != 1:
            return None
        for part in update[2].split(","):
            if not (assignment := _ASSIGNMENT.fullmatch(part)) or assignment[1] in keys:
                return None
            taken = part.count("?")
            found.setdefault(assignment[1], []).append((assignment[2].partition("::")[0], values[:taken]))
            values = values[taken:]
        if dict(zip(_names(update[3]), values, strict=False)) != keys:
            return None
    return found


def _names(conditions: str) -> list[str]:
    return re.findall(r"(\w+) ?=", conditions)
