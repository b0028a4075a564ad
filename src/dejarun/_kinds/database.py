"""The kind of a database's statements and commands."""

from collections.abc import Sequence
from typing import Any

from dejarun._kinds.comparing import Difference
from dejarun._kinds.kind import ADAPTER, Answers, Call, Kind, Request, first_result
from dejarun._patterns import lazy
from dejarun._redaction.columns import Replies
from dejarun._redaction.redactor import Redactor
from dejarun._values import Data

READS = "db:read"  # the WHAT for the statements and commands that only read
# What a tool writes to any other table is its work, and advice must not offer to overlook that.
_IS_A_RECORD = lazy(r"audit|log|event|histor|metric|trace|usage|cache|session")
_SQL_NOISE = lazy(r"(?s)--[^\n]*|/\*.*?\*/|'[^']*'|\"[^\"]*\"")
_SQL_CHANGE = lazy(r"(?i)\b(insert|update|delete|replace(?!\s*\()|create|drop|alter|truncate|merge)\b")
# How a statement that only reads, or only steers its session, begins. One that begins in any other way may write.
_SQL_HARMLESS = lazy(
    r"(?i)[\s(]*($|(select|with|from|values|table|show|desc(ribe)?|explain|summarize|pragma|set|reset|use|attach|detach"
    r"|begin|start|commit|end|rollback|abort|savepoint|release|declare|fetch|move|close|prepare|deallocate|discard"
    r"|(un)?listen)\b|copy\b[^;]*\bto\s+stdout\b)"
)


class Database(Kind):
    """The base of a driver's kind. Its steps are of the kind `db`, and `--live db` covers them.

    It reads a request's `sql` and `parameters`, or its Redis `commands`, where there are any.
    """

    step = "db"
    takes_hooks = is_named_by_step = True
    SCHEMA = "db.schema"  # a fact table: a database -> the statements that made its tables, views and triggers

    def match_key(self, request: Request) -> Request:
        if "parameters" in request:
            request = request | {"parameters": _blobs_marked(request["parameters"])}
        return super().match_key(request)

    def writes(self, request: Request) -> bool:
        if "commands" in request:
            from dejarun._kinds import redis_commands

            return any(map(redis_commands.writes, request["commands"]))
        if "sql" in request:
            sql = _SQL_NOISE.sub(" ", str(request["sql"]))
            return bool(_SQL_CHANGE.search(sql)) or not all(map(_SQL_HARMLESS.match, sql.split(";")))
        return bool(self.name) or request.get("op") == "backup"

    def edited_answers(self, request: Request, value: Any, recorded: Answers) -> Answers:
        if self.name:
            return super().edited_answers(request, value, recorded)
        if "sql" not in request or (self.writes(request) and not self.can_be_set(request, value)):
            value = []
        elif not self.can_be_set(request, value):
            raise ValueError("give a list of rows, such as [[1, 2]], or [] for none")
        head: Data = {"columns": None, "rowcount": -1} | first_result(recorded) | {"rows": value}
        if value and len(head["columns"] or ()) != len(value[0]):
            names = _selected(request)
            head["columns"] = names if len(names) == len(value[0]) else [f"column{n}" for n in range(len(value[0]))]
            head.pop("types", None)
        return [("result", head)]

    def can_be_set(self, request: Request, value: Any) -> bool:
        is_rows = isinstance(value, list) and all(isinstance(row, list) for row in value)
        return is_rows or ADAPTER in request or "commands" in request

    def only_reads(self, request: Request) -> bool:
        if "commands" in request:
            return not self.writes(request) and request["op"] != "receive"
        if "sql" in request:
            from dejarun._kinds.stores import sql

            return sql.parse(str(request["sql"])).effect == "read"
        return super().only_reads(request)

    def narrowest_what(self, call: Call) -> str:
        return READS if self.only_reads(call.request) else self.step

    def is_named(self, whats: list[str], call: Call) -> bool:
        return super().is_named(whats, call) or (READS in whats and self.only_reads(call.request))

    def advice(self, request: Request, library: str | None, nearest: Request | None = None) -> list[str]:
        was, now = _selected(nearest or {}), _selected(request)
        if not was or not set(was) < set(now):
            return []
        return [
            f"The query has gained a column, for which the tape has no values: {', '.join(sorted({*now} - {*was}))}.",
            f"Add --allow {READS}, which reads them and writes nothing, and --allow model if the model is shown them.",
        ]

    def rules_to_ignore(self, request: Request, found: Sequence[Difference], in_a_tool: bool) -> list[str]:
        from dejarun._kinds.stores import sql

        tables = sorted(sql.parse(str(request.get("sql", ""))).targets)
        return [f"table:{table}" for table in tables] if not in_a_tool or all(map(_IS_A_RECORD.search, tables)) else []

    def hidden_input(self, redactor: Redactor, request: Request, value: Data) -> Data:
        return Replies(redactor, request).hidden(value)  # the rows of a COPY


def _selected(request: Request) -> list[str]:
    from dejarun._kinds.stores import sql

    return sql.parse(str(request.get("sql", ""))).selected


def _blobs_marked(value: Data) -> Data:
    """Tell bytes from the text that they spell, as a database does."""
    if isinstance(value, dict):
        return {name: _blobs_marked(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_blobs_marked(item) for item in value]
    return {"bytes": value} if isinstance(value, bytes) else value
