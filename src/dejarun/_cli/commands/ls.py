"""`dejarun ls`"""

import argparse
import json
from typing import Any

from dejarun._analysis.labels import money
from dejarun._analysis.summary import with_usd
from dejarun._cli import filter_flags
from dejarun._cli.render.terminal import inert
from dejarun._errors import say
from dejarun._store import listing
from dejarun._store.archive import Archive

_WIDEST_NAME = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    filter_flags.add_arguments(parser, "--model")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    archive, wanted = Archive(), filter_flags.chosen(args)
    rows = list(map(with_usd, wanted.runs(archive)))
    if args.json:
        print("[" + ",\n ".join(map(json.dumps, rows)) + "]")
    elif rows:
        _print(rows)
    elif wanted:
        say(f"no such runs in {archive.name}")
    elif archive.tapes():
        say(f"no tape in {archive.name} can be listed")
    else:
        say(f"no runs in {archive.name}. Make one with `dejarun record`.")
    return 0


def _cells(row: dict[str, Any]) -> list[str]:
    name = row["name"] if len(row["name"]) <= _WIDEST_NAME else row["name"][: _WIDEST_NAME - 1] + "…"
    about = [*(f"{key}={value}" for key, value in row["labels"].items()), *map(repr, row["flags"])]
    about += [f"({mark})" for mark in listing.marks(row)]
    return [
        row["id"],
        "summary" if not row["path"] else "pinned" if row["pinned"] else "tape",
        listing.outcome(row),
        f"{row['seconds']:.2f} s",
        str(sum(row["tokens"].values()) or "-"),
        "-" if row["usd"] is None else money(row["usd"]),
        name,
        ",".join(row["models"]) or "-",
        ",".join(row["tools"]) or "-",
        " ".join(about),
    ]


def _print(rows: list[dict[str, Any]]) -> None:
    table = [["RUN (UTC)", "KEPT", "OUTCOME", "TIME", "TOKENS", "COST", "OF", "MODELS", "TOOLS", "LABELS"]]
    table += map(_cells, rows)
    widths = [min(max(map(len, column)), _WIDEST_NAME) for column in zip(*table, strict=True)]
    for cells in table:
        line = "  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)).rstrip()
        print(inert(line))
