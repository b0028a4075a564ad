"""Takes an SQL statement apart into its shape, its values and its tables. It need not know the dialect."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from dejarun._kinds.stores.access import ANYWHERE, Access, Effect
from dejarun._values import Data

_LEXEME = r"""(?isx) (?P<comment>--[^\n]*|/\*.*?\*/)
    | (?P<value>(?:\b_binary\s*|\b[xen])?'(?:{inside}|'')*+'
        | -?\b\d+(?:\.\d+)?(?:e[-+]?\d+)?\b | \b(?:null|true|false)\b)
    | (?P<name>"[^"]*"|`[^`]*`|\[[a-z_]\w*\])
    | (?P<mark>%\(\w+\)s|%[sbt]\b|\$\d+|\?\d*|(?<![:\w]):[a-z_]\w*)"""
_NAME = r"(?:\w+\.)*(\w+)"
_TARGET = re.compile(
    r"\b(?:(?:insert|replace|merge)(?: or \w+| ignore)? into|(?<!for )(?<!do )(?<!key )(?<!on )update(?: or \w+)?"
    r"|delete from|truncate(?: table)?|(?:table|view)(?: if(?: not)? exists)?|index[\w ]* on)(?: only)? " + _NAME
)
_SOURCE = re.compile(r"\b(?:from|join) " + _NAME + r"\b(?!\()")
_STEERING = {"begin", "start", "commit", "end", "rollback", "abort", "savepoint", "release", "set", "pragma"}
_READING = {"select", "with", "values", "table", "show", "explain"}
_WRITING = {"insert", "replace", "update", "delete", "merge", "truncate", "create", "alter", "drop"}
_HIDDEN_WRITE = re.compile(r"\b(nextval|setval|into)\b")
_MAKES_ROOM = re.compile(r" ?($|pragma |create (unique )?index |create table [\w .]+\(|alter table [\w .]+ add )")
_COLUMNS = re.compile(r"into [\w.]+ ?\(([^()]*)\) ?values")


class Statement(NamedTuple):
    """Attributes: `text`, in lower case, with `?` for each value; `literals`, the values that were written in it."""

    text: str
    literals: tuple[str, ...]
    effect: Effect
    targets: frozenset[str]
    sources: frozenset[str]

    @property
    def verb(self) -> str:
        return self.text.lstrip("( ").partition(" ")[0].rstrip(";")

    @property
    def columns(self) -> list[str]:
        """Those that an INSERT names."""
        return re.findall(r"\w+", found[1]) if (found := _COLUMNS.search(self.text)) else []

    @property
    def selected(self) -> list[str]:
        """The names of the columns that a SELECT lists."""
        text = self.text.removeprefix("select ") if self.verb == "select" else ""
        while (flat := re.sub(r"\([^()]*\)", "", text)) != text:
            text = flat
        return re.findall(r"(\w+) ?(?:,|$)", text.partition(" from ")[0])


def lexemes(backslashes: bool = False) -> re.Pattern[str]:
    """Finds comments, values, quoted names and the marks of parameters. In MySQL a backslash escapes."""
    return re.compile(_LEXEME.format(inside=r"[^'\\]|\\." if backslashes else "[^']"))


@lru_cache(maxsize=256)
def parse(sql: str, backslashes: bool = False) -> Statement:
    literals = []

    def replace(found: re.Match[str]) -> str:
        if found.lastgroup == "value":
            literals.append(found[0].removeprefix("'").removesuffix("'").replace("''", "'"))
        return re.sub(r"\W", "_", found[0][1:-1]) if found.lastgroup == "name" else " " if found["comment"] else "?"

    text = " ".join(lexemes(backslashes).sub(replace, sql).lower().split())
    verbs = {part.lstrip("( ").partition(" ")[0] for part in text.split(";")} - {""}
    targets = frozenset(_TARGET.findall(text))
    effect: Effect = "both"
    if verbs <= _STEERING:
        effect = "steer"
    elif verbs <= _READING and not targets and not _HIDDEN_WRITE.search(text):
        effect = "read"
    elif verbs <= _WRITING | _STEERING and (verbs == {"insert"} or " returning " not in text):
        effect = "write"
    return Statement(text, tuple(literals), effect, targets, frozenset(_SOURCE.findall(text)))


def access(store: str, sql: str, parameters: Data, backslashes: bool = False) -> Access:
    statement = parse(sql, backslashes)
    shape = re.sub(r"\?(?: ?, ?\?)+", "?", statement.text)
    if statement.effect == "steer":
        return Access(store, "steer", re.sub(r"\d+", "?", shape), list(statement.literals))
    if " returning " not in shape:  # else the answer has a row for each
        shape = re.sub(r"(\([^()]*\))(?:(?: ?, ?| or )\1)+", r"\1", shape)  # rows, or the conditions that name them
    if isinstance(parameters, list) and len(parameters) == len(statement.columns) and not statement.literals:
        parameters = dict(zip(statement.columns, parameters, strict=True))
    # Tables may also be listed between commas.
    listed = re.findall(r", ?" + _NAME, statement.text.partition(" from ")[2].partition(" where ")[0])
    reads = statement.sources.union(listed)
    writes = frozenset() if statement.effect == "read" else statement.targets or frozenset([ANYWHERE])
    if statement.effect == "both":
        reads |= writes
    return Access(store, statement.effect, shape, [list(statement.literals), parameters], reads, writes)


def values_in(request: dict[str, Data]) -> list[Data]:
    """What each `?` in a statement's `text` stands for. Empty if that is not known, as for many rows."""
    given: Data = request.get("parameters") or []
    found, position = [], 0
    try:
        for each in lexemes().finditer(request["sql"]) if request.get("op") != "executemany" else ():
            if each["value"]:
                found.append(int(each[0]) if each[0].isdigit() else parse(each[0]).literals[0])
            elif mark := each["mark"]:
                name = mark[2:-2] if mark.startswith("%(") else "" if mark[0] == "%" else mark[1:]
                found.append(given[int(name) - 1 if name.isdigit() else name or position])
                position += 1
    except (LookupError, TypeError):
        return []
    return found


def only_makes_room(shape: str) -> bool:
    """Whether a script only adds tables, columns and indexes, and so leaves every row as it was."""
    return all(map(_MAKES_ROOM.match, shape.split(";"))) and " select " not in shape


def reach(tables: Iterable[str], schema: Iterable[str]) -> set[str]:
    """These tables, and all that a write to them may change through a schema's views, triggers and foreign keys."""
    leads_to: dict[str, set[str]] = defaultdict(set)
    for text in (parse(sql).text for sql in schema):
        words = set(re.findall(r"\w+", text))
        if made := re.match(r"create [a-z ]*?(view|trigger|table)(?: if not exists)? " + _NAME, text):
            if made[1] == "view":
                for word in words:
                    leads_to[word].add(made[2])
            elif made[1] == "trigger" and (watched := re.search(" on " + _NAME, text)):
                leads_to[watched[1]].update(_TARGET.findall(text.partition(" begin ")[2]) or [ANYWHERE])
            elif re.search(" on (delete|update) ", text):
                for parent in re.findall(" references " + _NAME, text):
                    leads_to[parent].add(made[2])
    found = set(tables)
    while more := {each for table in found for each in leads_to[table]} - found:
        found |= more
    return found


def statements(script: str) -> list[str]:
    """The statements of a script. A trigger's body stays with it."""
    blanked = lexemes().sub(lambda found: " " * len(found[0]), script)
    pieces = re.finditer(r"(?is)\s*create\s+(?:\w+\s+)?trigger\b.*?;\s*end\b|[^;]+", blanked)
    return [script[piece.start() : piece.end()] for piece in pieces if piece[0].strip()]
