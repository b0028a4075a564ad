"""Names a write in a few words, and tells the program's work from the records that it keeps of itself."""

import re
from collections.abc import Iterable
from email.parser import HeaderParser
from email.policy import default

from dejarun._analysis import Step, ToolStep, labels
from dejarun._analysis.effects.transactions import is_of_a_database, statement
from dejarun._analysis.writing import only_asks
from dejarun._kinds.stores import sql
from dejarun._providers.parts import string

_A_RECORD = re.compile(
    r"(?i)(?<![a-z])(audit|log|event|history|metric|trace|trajectory|traj|usage|cache|session|checkpoint|migration"
    r"|telemetry|lock|tmp|temp|conversation|transcript)s?(?![a-z])"
)
_HIDDEN_PATH = re.compile(r"(^|/)\.[^./]|(^|/)tmp\w{8}\b|__pycache__|^/dev/")
_ONLY_PREPARES = ("mkdir", "makedirs", "chmod", "utime", "chown", "flock")
_MAKES_ROOM = re.compile(r"(?i)\s*(create|vacuum|analyze|reindex|alter\s+table\s+\S+\s+add|pragma)")
_CHANGES_ROWS = re.compile(r"(?i);\s*(insert|update|delete|replace|drop)\b")


def recipients(steps: Iterable[Step]) -> dict[Step, list[str]]:
    """For each mail, the addresses that its server accepted. Its headers may name others, or none."""
    found: dict[Step, list[str]] = {}
    accepted: dict[tuple[str, int], list[str]] = {}
    for step in steps:
        request = step._begin.request
        if request.get("protocol") != "smtp":
            continue
        key, sent = (string(request.get("address")), step.lane), string(request.get("send"))
        if is_mail(step):
            found[step] = accepted.get(key, [])
        elif sent.upper().startswith("MAIL FROM"):
            accepted[key] = []
        elif (to := re.match(r"(?i)rcpt to: ?<([^>]*)>", sent)) and string(step.response).startswith("2"):
            accepted.setdefault(key, []).append(to[1])
    return found


def title(step: Step, sent_to: Iterable[str] = ()) -> str:
    if isinstance(step, ToolStep):
        return labels.brief(step.name + labels.signature(step.arguments))
    if is_mail(step):
        headers = HeaderParser(policy=default).parsestr(string(step._begin.request.get("send"))[:8000])
        to = ", ".join(sent_to) or headers["to"]
        return labels.brief(
            "email" + (f" to {to}" if to else "") + (f": {headers['subject']}" if headers["subject"] else "")
        )
    if "sql" in step._begin.request:
        given = step.request.get("parameters")
        return labels.brief(f"{statement(step)} {labels.compact(given) if given else ''}")
    return labels.brief({"process": "run ", "file": "file: "}.get(step.kind, "") + step.name)


def is_mail(step: Step) -> bool:
    return step._begin.request.get("protocol") == "smtp" and step.name.endswith(" message")


def _only_makes_room(script: str) -> bool:
    return bool(_MAKES_ROOM.match(script)) and ("trigger" in script.lower() or not _CHANGES_ROWS.search(script))


def is_a_record(path: str) -> bool:
    return bool(_A_RECORD.search("/".join(path.removeprefix("/tmp/").split("/")[-2:])) or _HIDDEN_PATH.search(path))


def is_bookkeeping(step: Step, is_in_a_tool: bool) -> bool:
    """A guess from what it writes to. It decides where a write is listed, and never whether it is."""
    request = step._begin.request
    if step.n is None or step.origin == "absorbed":
        return True
    if step.kind == "file":
        path = string(request.get("to") or request.get("path"))
        return request.get("op") in _ONLY_PREPARES or (path.endswith(".log") if is_in_a_tool else is_a_record(path))
    if step.kind == "process":
        return not is_in_a_tool and only_asks(step)
    if not is_of_a_database(step):
        return False
    if request.get("database") == ":memory:" or (not is_in_a_tool and _only_makes_room(statement(step))):
        return True
    targets = sql.parse(request["sql"]).targets if isinstance(request.get("sql"), str) else [step.name]
    if not is_in_a_tool and is_a_record(string(request.get("database"))):
        return True
    return bool(targets) and all(map(_A_RECORD.search, targets))
