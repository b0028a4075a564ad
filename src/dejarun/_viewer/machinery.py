"""Knows a run's hosts, paths, commands and SQL, none of which belongs on a page for a customer."""

import re
from urllib.parse import urlsplit

from dejarun._analysis import Tape
from dejarun._providers.parts import listed, string

# The names of the arguments that hold such things.
ARGUMENT = re.compile(
    r"(?i)(^|_)(commands?|cmd|argv|shell|script|code|sql|statement|url|uri|host(name)?|endpoint|dsn)$"
)
_ADDRESS = (
    r"\b[a-z][a-z0-9+]{0,20}://\S*[\w/]|\b(?:\d{1,3}(?:\.\d{1,3}){3}|localhost)\b(?::\d+)?"
    r"|(?<![\w@.-])(?:[\w-]+\.)+(?:(?:internal|local|lan|corp|svc)\b(?!\.\w)(?::\d+)?|[a-z]+:\d{2,5}\b)"
)
_PATH = r"(?<![\w/.~)])(?:~|\.\.?|/[\w.@-]+)(?:/[\w.@-]*\w)+"
_AN_OPTION = re.compile(r"\b[a-z]+ (-[a-zA-Z]{1,3}|--[a-z][\w-]+)(\s|$)")  # of a command, which need not have run
_SQL = re.compile(
    r"(?s)\bSELECT\b.{1,400}\bFROM\b|\b(DELETE\s+FROM|INSERT\s+INTO|UPDATE\s+\S+\s+SET)\b"
    r"|(?i:\bselect\s+(\*|[\w.]+(\s*,\s*[\w.]+)*)\s+from\s+[\w.]+\s*($|where|limit|order|join)"
    r"|\binsert\s+into\s+\S+\s*(\(|values)|^\s*delete\s+from\b|\b(create|drop|alter)\s+table\b)"
)
_SHORTEST = 5  # characters: a shorter command or name is also an ordinary word


class Machinery:
    def __init__(self, tape: Tape) -> None:
        hosts, self._lines = {string(tape.header.get("host"))}, set[str]()
        for step in (*tape.steps, *tape.housekeeping):
            request = step._begin.request
            hosts.add(string(request.get("address")).rpartition(":")[0])
            if found := re.match(r"\w+://[\w.:@-]+", string(request.get("url"))):
                hosts.add(urlsplit(found[0]).hostname or "")
            argv = list(map(str, listed(request.get("argv"))))
            script = argv[-1] if argv[-2:-1] in (["-c"], ["-lc"]) else ""
            self._lines |= {string(request.get("sql")).strip(), " ".join(argv), script.strip()}
        self._lines = {line for line in self._lines if len(line) >= _SHORTEST and " " in line}
        names = (re.escape(host) for host in sorted(hosts, key=len, reverse=True) if len(host) >= _SHORTEST)
        known = (rf"(?<![\w@.]){name}\b(?::\d+)?" for name in names)
        self._places = re.compile("|".join([_ADDRESS, _PATH, *known]), re.I)

    def clean(self, text: str, mark: str) -> str:
        """The text with a mark for each host and path, or only the mark if it holds a command or SQL."""
        if _SQL.search(text) or _AN_OPTION.search(text) or any(line in text for line in self._lines):
            return mark
        return self._places.sub(mark, text)
