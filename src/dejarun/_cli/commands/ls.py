"""`dejarun ls`"""

import argparse
import json
import re
from datetime import UTC, datetime, timedelta
from typing import Any

from dejarun._cli.commands.record import label_pair
from dejarun._cli.render.terminal import inert
from dejarun._errors import say
from dejarun._store import index
from dejarun._store.archive import Archive

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_WIDEST_NAME = 40


def _moment(text: str) -> datetime:
    try:
        if found := re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", text):
            return datetime.now(UTC) - timedelta(**{_UNITS[found[2]]: float(found[1])})
        given = datetime.fromisoformat(text)
        return (given if given.tzinfo else given.replace(tzinfo=UTC)).astimezone(UTC)
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"expected an age such as 2h or 7d, or a date, not {text!r}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--label", metavar="K=V", type=label_pair, action="append", default=[], help="only runs with this label")
    add("--failed", action="store_true", help="only runs that failed, were flagged or are incomplete")
    add("--model", metavar="M", help="only runs that a model whose name starts so answered")
    add("--tool", metavar="T", help="only runs that called this tool")
    add("--since", metavar="D", type=_moment, help="only runs this recent: 30m, 2h, 7d, or a date or time in UTC")
    add("--grep", metavar="TEXT", help="only runs whose summary or steps hold this text, in any case")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    archive = Archive()
    since = args.since and args.since.strftime("%Y-%m-%dT%H:%M:%S.%f")
    query, tapes = index.Query(tuple(args.label), args.failed, args.model, args.tool, since), archive.tapes()
    rows = index.runs(archive, query, tapes)
    if args.grep:
        from dejarun._store import grepping

        rows = grepping.holding(args.grep, rows, tapes)
    if args.json:
        print("[" + ",\n ".join(map(json.dumps, rows)) + "]")
    elif rows:
        _print(rows)
    elif any(query) or args.grep:
        say(f"no such runs in {archive.name}")
    else:
        say(f"no runs in {archive.name}. Make one with `dejarun record`.")
    return 0


def _outcome(row: dict[str, Any]) -> str:
    if row["running"] or (row["problem"] and row["path"]):
        return "running" if row["running"] else "incomplete"
    causes = [row["status"], row["exception"] and row["exception"].rpartition(".")[2], row["flags"] and "flagged"]
    return " ".join(str(cause) for cause in causes if cause) or (f"exit {row['exit_code']}" if row["failed"] else "ok")


def _cells(row: dict[str, Any]) -> list[str]:
    name = row["name"] if len(row["name"]) <= _WIDEST_NAME else row["name"][: _WIDEST_NAME - 1] + "…"
    about = [*(f"{key}={value}" for key, value in row["labels"].items()), *map(repr, row["flags"])]
    return [
        row["id"],
        "summary" if not row["path"] else "pinned" if row["pinned"] else "tape",
        _outcome(row),
        f"{row['seconds']:.2f} s",
        str(sum(row["tokens"].values()) or "-"),
        name,
        ",".join(row["models"]) or "-",
        ",".join(row["tools"]) or "-",
        " ".join(about),
    ]


def _print(rows: list[dict[str, Any]]) -> None:
    table = [["RUN (UTC)", "KEPT", "OUTCOME", "TIME", "TOKENS", "OF", "MODELS", "TOOLS", "LABELS"], *map(_cells, rows)]
    widths = [min(max(map(len, column)), _WIDEST_NAME) for column in zip(*table, strict=True)]
    for cells in table:
        line = "  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)).rstrip()
        print(inert(line))
