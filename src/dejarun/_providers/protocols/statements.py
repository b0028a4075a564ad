"""What an SQL statement is to a connection: a step, or part of getting the connection ready."""

import re

from dejarun._providers.protocols.base import Request
from dejarun._values import Data

# What drivers and pools ask of every new connection, or before they lend one.
_OF_A_SESSION = re.compile(
    r"(set (names|autocommit|character set|session (sql_mode|transaction|characteristics)|sql_mode) [^;]*"
    r"|(begin|start transaction)[a-z ]*|select (1|(pg_catalog\.)?(version|database|current_schema)\(\)|@@[\w.]+)"
    r"|show (transaction isolation level|standard_conforming_strings|variables like '\w+'));?",
    re.IGNORECASE,
)
_OF_A_CONNECTION = re.compile(
    r"(use|set)\s(?!.*\b(global|persist|persist_only|password|default role|statement)\b)[^;(]*;?",
    re.IGNORECASE | re.DOTALL,
)
_READS = re.compile(r"\W*(select|show|explain|describe|desc|values|table|with|rollback)\b", re.IGNORECASE)
_CHANGES = re.compile(r"\b(insert|update|delete|merge|into|nextval|setval)\b|;\s*\S", re.IGNORECASE)
_ENDS = re.compile(r"\s*(commit|rollback|end|abort)(\s+(work|transaction))?[\s;]*", re.IGNORECASE)
_TABLE = re.compile(r"\b(?:from|into|update|table(?: if (?:not )?exists)?)\s+([\w.`\"]{1,60})", re.IGNORECASE)


class Statements:
    """Follows the statements of one connection."""

    def __init__(self) -> None:
        self._has_work = False  # that a commit or a rollback would end

    def request(self, sql: str, content: Data, *, runs: bool = True) -> Request:
        """`runs` is False for a message that only prepares or describes the statement."""
        verb = next(iter(re.findall(r"[A-Za-z]+", sql[:200])), "query").upper()
        table = _TABLE.search(sql)
        name = verb + (" " + re.sub('[`"]', "", table[1]) if table else "")
        ends = bool(_ENDS.fullmatch(sql))
        if _OF_A_SESSION.fullmatch(sql.strip()) or (ends and not (runs and self._has_work)):
            return Request(name, content, "greeting", False)
        if not runs:
            return Request(f"prepare {name}", content, "opening", False)
        self._has_work = not ends
        if _OF_A_CONNECTION.fullmatch(sql.strip()):
            return Request(name, content, "step", False, prepares=True)
        return Request(name, content, "step", not _READS.match(sql) or bool(_CHANGES.search(sql)), concludes=ends)
