"""`dejarun diff`: where two runs part."""

import argparse
import json
import re
import sys

from dejarun import _settings
from dejarun._analysis import Tape
from dejarun._analysis.diff import LEVELS, Diff, compare
from dejarun._cli.render.terminal import wants_colour
from dejarun._store.archive import resolve

_BOLD, _RED, _GREEN, _YELLOW = "1", "31", "32", "33"
_STYLES = (
    (re.compile(r"    A: "), _RED),
    (re.compile(r"    B: "), _GREEN),
    (re.compile(r"First change|\w.*:$"), _BOLD),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a path, a run id or a unique prefix of one, or `last`")
    parser.add_argument("b", metavar="B", help="the run to compare with it")
    parser.add_argument(
        "--level",
        choices=LEVELS,
        default="decision",
        help="compare every step, what the model chose (the default), or how the runs ended",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every change")


def run(args: argparse.Namespace) -> int:
    project = _settings.find_project()
    a, b = (Tape(resolve(name, project)) for name in (args.a, args.b))
    diff = compare(a, b, args.level, _settings.load(project).volatile)
    if args.json:
        print(json.dumps(diff.to_json(), indent=2))
    else:
        text = _coloured(diff) if wants_colour(sys.stdout) else str(diff)
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 0 if diff.same else 1


def _coloured(diff: Diff) -> str:
    lines = str(diff).split("\n")
    styles = [next((style for pattern, style in _STYLES if pattern.match(line)), None) for line in lines]
    styles[0] = f"{_BOLD};{ {True: _GREEN, False: _RED, None: _YELLOW}[diff.same] }"
    return "\n".join(f"\x1b[{s}m{line}\x1b[0m" if s else line for line, s in zip(lines, styles, strict=True))
