"""`dejarun export`: a tape in a format that other tools read."""

import argparse
import sys

from dejarun import _settings
from dejarun._analysis import Tape
from dejarun._archive.archive import resolve
from dejarun._errors import TapeError, say
from dejarun._exchange import exporting, jsonl, otlp

_FORMATS = {"otlp": otlp.export, "jsonl": jsonl.export}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tape", metavar="TAPE", help="a path, a run id or a unique prefix of one, or `last`")
    parser.add_argument(
        "--format", required=True, choices=_FORMATS, help="an OpenTelemetry trace in JSON, or a line for each step"
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="write to this file, not to standard output")


def run(args: argparse.Namespace) -> int:
    path = resolve(args.tape, _settings.find_project())
    try:
        pieces = _FORMATS[args.format](Tape(path))
        if args.output in (None, "-"):
            sys.stdout.writelines(pieces)
        elif exporting.write(pieces, args.output):
            say(f"replaced the earlier export {args.output}")
    except RecursionError:
        raise TapeError(f"{path} holds data that is nested too deeply to export.") from None
    return 0
