"""Finds the values that a database call puts under a name: in a column of SQL, or under a key or a field of Redis."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from dejarun._patterns import lazy
from dejarun._redaction.http import as_text
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._redaction.redactor import Redactor

_TOKEN = lazy(
    r"""(?s)--[^\n]*|/\*.*?\*/|(?:\b(?i:[enx]|_binary ?))?(?P<text>'(?:[^'\\]|\\.|'')*+')"""
    r"""|(?P<parameter>\?\d*|%[sbt]|%\(\w+\)[sbt]|\$\w+|[:@]\w+)|(?P<name>\w+|"[^"]*"|`[^`]*`|\[\w+\])|::\w+|<>|[!=]=|\S"""
)
_COMPARES = frozenset({"=", "==", "!=", "<>", "like", "ilike", "is", "in"})
_CLAUSES = frozenset({",", "and", "or", "where", "from", "returning", "limit", "order", "group", "on", "then", ";"})
# A program checks a password against its hash, and may sign a session with it.
_HASH = lazy(r"\$(?:2[aby]?|argon2\w*|scrypt|pbkdf2[\w-]*|[156y])\$|(?:pbkdf2\w*|scrypt|bcrypt\w*|argon2)[$:]")
_WRITES = {"SET": 2, "SETNX": 2, "GETSET": 2, "SETEX": 3, "PSETEX": 3}  # where Redis takes the value of one key
_PAIRS = {"MSET": 1, "MSETNX": 1, "HSET": 2, "HMSET": 2, "HSETNX": 2}  # and where pairs of names and values start
_READS = {"GET": 1, "GETDEL": 1, "GETEX": 1, "GETSET": 1, "MGET": 1, "HGET": 2, "HMGET": 2}
_DATA = ("data", "rows", "value")
_LONGEST_CACHED = 2000


class _Token(NamedTuple):
    kind: str | None
    word: str  # in lower case, and without the quotes of a name
    start: int
    end: int
    key: int | str | None  # of a parameter


def _tokens(sql: str) -> list[_Token]:
    tokens, count = [], 0
    for found in _TOKEN.finditer(sql):
        kind, text = found.lastgroup, found[0]
        key: int | str | None = None
        if kind == "parameter":
            name = text[2:-2] if text.startswith("%(") else "" if text[0] == "%" else text[1:]
            key, count = (int(name) - 1 if name.isdecimal() else name or count), count + 1
        if not text.startswith(("--", "/*")):
            word = text.strip('"`[]') if kind == "name" else text
            tokens.append(_Token(kind, word.lower(), *found.span(kind or 0), key))
    return tokens


def _expression(tokens: list[_Token], at: int) -> Iterator[_Token]:
    """The literals and parameters from `at` to the end of one expression. A query inside it has names of its own."""
    depth = 0
    for token in (tokens[n] for n in range(at, len(tokens))):
        depth += (token.word == "(") - (token.word == ")")
        if depth < 0 or token.word in ("select", "case") or (not depth and token.word in _CLAUSES):
            return
        if token.kind in ("text", "parameter"):
            yield token


def _items(tokens: list[_Token], at: int) -> tuple[list[int], int]:
    """Where each item of the list that opens at `at` starts, and what follows the list."""
    starts, depth = [at + 1], 0
    for n in range(at, len(tokens)):
        depth += (tokens[n].word == "(") - (tokens[n].word == ")")
        if not depth:
            return starts, n + 1
        if depth == 1 and tokens[n].word == ",":
            starts.append(n + 1)
    return [], len(tokens)


def _named(sql: str) -> list[tuple[str, _Token]]:
    """Each literal and parameter of a statement that is compared with a column or stored in one, with its name."""
    tokens = _tokens(sql)
    words = [*(token.word for token in tokens), "", "", ""]
    found: list[tuple[str, _Token]] = []

    def name(at: int) -> str:
        return sql[tokens[at].start : tokens[at].end].strip('"`[]')

    for at, token in enumerate(tokens):
        if token.kind == "name" and words[at + 1] in _COMPARES:
            found += ((name(at), value) for value in _expression(tokens, at + 2))
        elif token.kind in ("text", "parameter") and words[at + 1] in _COMPARES and at + 2 < len(tokens):
            column = at + 4 if words[at + 3] == "." and at + 4 < len(tokens) else at + 2
            found.append((name(column), token))
        elif token.kind in ("text", "parameter") and words[at - 1] in ("password", "by"):
            found += [("password", token)] * (words[at - 1] == "password" or "identified" in words[max(at - 4, 0) : at])
        elif token.word == "(" and words[at - 2] in ("into", ".", "insert", "replace", "as"):
            columns, after = _items(tokens, at)
            is_more = words[after] in ("values", "value")
            while is_more and words[after + 1] == "(":
                values, after = _items(tokens, after + 1)
                for column, value in zip(columns, values, strict=False):
                    found += ((name(column), each) for each in _expression(tokens, value))
                is_more = words[after] == ","
    return found


_named_again = lru_cache(256)(_named)


def _value(redactor: Redactor, name: str, value: Data) -> Data:
    if isinstance(value, list):
        return [_value(redactor, name, item) for item in value]
    if isinstance(value, dict):  # a cell's bytes, which a converter or a text factory has yet to decode
        return {key: _value(redactor, name, it) if isinstance(it, bytes) else it for key, it in value.items()}
    if not isinstance(value, str | bytes) or _HASH.match(as_text(value[:30])):
        return value
    return redactor.stored(name, value)


def statement(redactor: Redactor, sql: str, parameters: Data, many: bool) -> tuple[str, Data]:
    """A statement and its parameters, without the values of columns that are named for secrets."""
    if not redactor.mentions_secret(sql) and "identified" not in sql.lower():
        return sql, parameters
    names: dict[int | str, str] = {}
    parts: list[str] = []
    done = 0
    named = (_named_again if len(sql) <= _LONGEST_CACHED else _named)(sql)
    for name, token in sorted((each for each in named if redactor.is_secret_name(each[0])), key=lambda e: e[1].start):
        if token.key is not None:
            names[token.key] = name
        elif token.start >= done:
            literal = sql[token.start + 1 : token.end - 1]
            if (hidden := _value(redactor, name, literal)) != literal and ("''" in literal or "\\" in literal):
                _value(redactor, name, re.sub(r"\\(.)|'(')", r"\1\2", literal))  # as the database will give it back
            parts += (sql[done : token.start + 1], hidden)
            done = token.end - 1

    def bound(given: Data) -> Data:
        if isinstance(given, dict):
            return {key: _value(redactor, names[key], it) if key in names else it for key, it in given.items()}
        if isinstance(given, list):
            return [_value(redactor, names[n], it) if n in names else it for n, it in enumerate(given)]
        return given

    hidden = list(map(bound, parameters)) if many and isinstance(parameters, list) else bound(parameters)
    return "".join(parts) + sql[done:], hidden


def rows(redactor: Redactor, columns: list[Data], given: Data) -> Data:
    """Rows without the values of those of their columns that are named for secrets."""
    names = {n: name for n, name in enumerate(columns) if isinstance(name, str) and redactor.is_secret_name(name)}
    if not names or not isinstance(given, list):
        return given

    def hidden(row: Data) -> Data:
        return [_value(redactor, names[n], it) if n in names else it for n, it in enumerate(row)]

    return [hidden(row) if type(row) in (list, tuple) else row for row in given]


def _is_copy(request: dict[str, Data]) -> bool:
    return str(request.get("sql"))[:200].lstrip()[:5].upper() == "COPY "


def _copied_columns(request: dict[str, Data]) -> list[Data]:
    if listed := re.match(r"(?is)\s*COPY\s+(?:[^\s(]+\s*\(([^)]*)\)|\(\s*SELECT\s(.*?)\sFROM\b)", request["sql"]):
        return [re.split(r"[\s.]", name.strip())[-1].strip('"') for name in (listed[1] or listed[2] or "").split(",")]
    given = request.get("parameters")
    options = given.get("options", [given]) if isinstance(given, dict) else []
    return next((each["columns"] for each in options if isinstance(each, dict) and each.get("columns")), [])


def _copied(redactor: Redactor, columns: list[Data], data: Data) -> Data:
    """Rows, or the lines of a COPY as text or CSV."""
    if isinstance(data, dict):  # a request's parts, or a stored tuple or buffer
        if isinstance(data.get("items"), list):
            return data | {"items": rows(redactor, columns, [data["items"]])[0]}
        return {key: _copied(redactor, columns, it) if key in _DATA else it for key, it in data.items()}
    if isinstance(data, list):
        return [rows(redactor, columns, [it])[0] if type(it) is list else _copied(redactor, columns, it) for it in data]
    if not isinstance(data, str | bytes) or not any(redactor.is_secret_name(str(name)) for name in columns):
        return data
    lines = []
    for line in as_text(data).split("\n"):
        cells = line.split(mark := "\t" if "\t" in line else ",")
        is_row = len(cells) == len(columns) and cells != columns
        lines.append(mark.join(rows(redactor, columns, [cells])[0]) if is_row else line)
    return "\n".join(lines).encode("latin-1") if isinstance(data, bytes) else "\n".join(lines)


def _key(word: Data) -> str:
    """Of a Redis key, the part that says what it holds: `api_key` in `tenant:7:api_key` and in `api_key:7`."""
    parts = [part for part in as_text(word).split(":") if not part.isdecimal()]
    return parts[-1] if parts else ""


def _command(redactor: Redactor, line: Data) -> Data:
    if not isinstance(line, list) or not line or not isinstance(verb := line[0], str):
        return line
    places = [(1, _WRITES[verb])] if verb in _WRITES else []
    places += ((at, at + 1) for at in range(_PAIRS.get(verb, len(line)), len(line), 2))
    line = list(line)
    for name, at in places:
        if at < len(line) and redactor.is_secret_name(_key(line[name])):
            line[at] = _value(redactor, _key(line[name]), line[at])
    return line


def request(redactor: Redactor, data: dict[str, Data]) -> dict[str, Data]:
    """A statement, a socket's request or Redis's commands, as `statement` makes them."""
    if isinstance(data.get("sql"), str):
        if _is_copy(data) and "parameters" in data:
            return data | {"parameters": _copied(redactor, _copied_columns(data), data["parameters"])}
        # An asyncpg cursor has its statement's parameters first, and then a count.
        given = data.get("parameters")
        is_cursor = data.get("op") != "execute" and isinstance(given, list) and [*map(type, given)] == [list, list]
        sql, parameters = statement(redactor, data["sql"], given, is_cursor or "many" in str(data.get("op")))
        return data | {"sql": sql} | ({"parameters": parameters} if "parameters" in data else {})
    if data.get("protocol") in ("mysql", "postgresql") and "send" in data:
        return data | {"send": _sent(redactor, data["send"])}
    if isinstance(data.get("commands"), list):
        return data | {"commands": [_command(redactor, line) for line in data["commands"]]}
    return data


def _sent(redactor: Redactor, content: Data) -> Data:
    if isinstance(content, list):
        return [_sent(redactor, part) for part in content]
    if isinstance(content, dict) and "sql" not in content:
        return {key: _sent(redactor, part) for key, part in content.items()}
    return statement(redactor, content, None, False)[0] if isinstance(content, str) else content


class Replies:
    """Names the values that come back from one database call, or go into its COPY, where only the call names them."""

    def __init__(self, redactor: Redactor, asked: dict[str, Data]) -> None:
        self._redactor = redactor
        self._is_copy = _is_copy(asked)
        self._columns: list[Data] = _copied_columns(asked) if self._is_copy else []
        self._commands = asked.get("commands") or []
        self._is_one = asked.get("op") == "command"

    def are_needed(self, answer: Data) -> bool:
        """Whether more may come after this answer that only we can name."""
        if isinstance(answer, dict) and isinstance(answer.get("columns"), list) and not self._is_copy:
            self._columns = answer["columns"]
        return any(self._redactor.is_secret_name(str(name)) for name in self._columns)

    def hidden(self, value: Data) -> Data:
        if self._is_copy:
            return _copied(self._redactor, self._columns, value)
        if not isinstance(value, dict):
            return value
        if self._commands and "reply" in value:
            replies = [value["reply"]] if self._is_one else value["reply"]
            if isinstance(replies, list) and len(replies) == len(self._commands):
                replies = list(map(self._reply, self._commands, replies))
                return value | {"reply": replies[0] if self._is_one else replies}
        if "rows" in value and "columns" not in value:
            return value | {"rows": rows(self._redactor, self._columns, value["rows"])}
        return value

    def _reply(self, line: list[Data], reply: Data) -> Data:
        if isinstance(reply, dict) and isinstance(reply.get("items"), list):  # a hash whose fields are bytes
            pairs = [pair for pair in reply["items"] if isinstance(pair, list) and len(pair) == 2]
            hidden = [[name, rows(self._redactor, [_key(name)], [[it]])[0][0]] for name, it in pairs]
            return reply | {"items": hidden} if len(pairs) == len(reply["items"]) else reply
        names: list[Data] = list(map(_key, line[_READS.get(str(line[0]), len(line)) :])) if line else []
        if isinstance(reply, list):
            return rows(self._redactor, names, [reply])[0]
        return rows(self._redactor, names[:1], [[reply]])[0][0]
