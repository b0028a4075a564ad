"""Fits the recorded answer of an INSERT to an absorbed one: its count of rows, its new ids and what it returns."""

from __future__ import annotations

from itertools import cycle

from dejarun._fork.bookkeeping import upserts
from dejarun._fork.bookkeeping.ledger import Done
from dejarun._kinds.kind import Answers, Request, first_result
from dejarun._kinds.stores import sql
from dejarun._values import Data


class Receipts:
    def __init__(self) -> None:
        self._last_ids: dict[frozenset[str], int] = {}  # by table, once it has more rows than the recording gave it

    def answers(self, request: Request, recorded: Done, others: list[Answers] | None) -> Answers | None:
        """The answers to `request`, which is like `recorded`. None if they are not known.

        Args:
            others: If the recorded call has been answered already, the answers to all inserts into its table.
        """
        statement, head = sql.parse(request["sql"]), first_result(recorded.answers)
        if "(" in statement.text.partition(" returning ")[2]:
            return None
        columns, table = [str(name).lower() for name in head.get("columns") or ()], statement.targets
        key = "id" if "id" not in statement.columns and statement.columns else None
        pairs = list(zip(sql.values_in(recorded.request), sql.values_in(request), strict=False))
        if (upsert := upserts.of(statement)) and not all(map(upsert.overwrites, columns)):
            # What it returns may come from a row that was there already.
            changed = {name for name, (old, new) in zip(cycle(statement.columns), pairs, strict=False) if old != new}
            kept = {name for name in columns if not upsert.overwrites(name)}
            is_the_same_row = others is None and upsert.keys and changed.isdisjoint(upsert.keys) and statement.columns
            if not (pairs and is_the_same_row) or kept & (changed | upsert.assigned.keys()):
                return None
        if others is not None:
            self._last_ids.setdefault(table, max((n for each in others for n in _ids(each)), default=0))
        shift = 0 if others is None else self._last_ids[table] + 1 - min(_ids(recorded.answers), default=1)

        def cell_for(name: str, cell: Data) -> Data:
            if name == key and type(cell) is int:
                return cell + shift
            if statement.columns and name not in statement.columns:
                return cell  # the server's own
            given = pairs[statement.columns.index(name) :: len(statement.columns)] if is_aligned else pairs
            found = [new for old, new in given if old == cell]
            if any(new != found[0] for new in found) or (not found and is_aligned and any(a != b for a, b in given)):
                raise LookupError
            return found[0] if found else cell

        def fitted(part: Data) -> Data:
            if rows := part.get("rows"):
                part = part | {"rows": [list(map(cell_for, columns, row)) for row in rows]}
            if part.get("lastrowid") and key:
                part = part | {"lastrowid": part["lastrowid"] + shift}
            if request["op"] == "executemany" and part.get("rowcount") == recorded.access.rows:
                part = part | {"rowcount": len(request["parameters"])}
            return part

        is_aligned = bool(statement.columns) and len(pairs) % len(statement.columns) == 0
        try:
            answers = [(op, fitted(part) if isinstance(part, dict) else part) for op, part in recorded.answers]
        except LookupError:
            return None
        if others is not None:
            self._last_ids[table] = max(_ids(answers), default=self._last_ids[table])
        return answers


def _ids(answers: Answers) -> list[int]:
    """The numbers that an insert's rows were given."""
    head = first_result(answers)
    if "id" not in (columns := head.get("columns") or []):
        return [head["lastrowid"]] if head.get("lastrowid") else []
    rows = (row for _, part in answers if isinstance(part, dict) for row in part.get("rows") or ())
    return [cell for row in rows if type(cell := row[columns.index("id")]) is int]
