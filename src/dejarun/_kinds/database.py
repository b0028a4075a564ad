"""The kind of a database's statements and commands."""

from typing import Any

from dejarun._kinds.kind import ADAPTER, Answers, Kind, Request, first_result
from dejarun._patterns import lazy
from dejarun._redaction.columns import Replies
from dejarun._redaction.redactor import Redactor
from dejarun._values import Data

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
        return [("result", {"columns": None, "rowcount": -1} | first_result(recorded) | {"rows": value})]

    def can_be_set(self, request: Request, value: Any) -> bool:
        is_rows = isinstance(value, list) and all(isinstance(row, list) for row in value)
        return is_rows or ADAPTER in request or "commands" in request

    def only_reads(self, request: Request) -> bool:
        return super().only_reads(request) or str(request.get("sql")).lstrip()[:6].upper() == "SELECT"

    def hidden_input(self, redactor: Redactor, request: Request, value: Data) -> Data:
        return Replies(redactor, request).hidden(value)  # the rows of a COPY


def _blobs_marked(value: Data) -> Data:
    """Tell bytes from the text that they spell, as a database does."""
    if isinstance(value, dict):
        return {name: _blobs_marked(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_blobs_marked(item) for item in value]
    return {"bytes": value} if isinstance(value, bytes) else value
