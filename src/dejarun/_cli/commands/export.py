"""`dejarun export`: a tape in a format that other tools read."""

import argparse
import sys

from dejarun import _settings
from dejarun._analysis import Tape
from dejarun._errors import DejarunError, TapeError, say
from dejarun._formats.write import jsonl, otlp, to_file
from dejarun._store.archive import resolve
from dejarun._viewer import page

_FORMATS = {"otlp": otlp.export, "jsonl": jsonl.export}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tape", metavar="TAPE", help="a path, a run id or a unique prefix of one, or `last`")
    parser.add_argument(
        "--format",
        required=True,
        choices=["html", *_FORMATS],
        help="the viewer as one offline file, an OpenTelemetry trace in JSON, or a line for each step",
    )
    parser.add_argument("--withhold", action="store_true", help="with html: leave out system prompts and source code")
    parser.add_argument("-o", "--output", metavar="FILE", help="write to this file, not to standard output")


def run(args: argparse.Namespace) -> int:
    if args.withhold and args.format != "html":
        raise DejarunError("--withhold works only with --format html. To remove a text from a tape: dejarun scrub")
    project = _settings.find_project()
    path = resolve(args.tape, project)
    try:
        tape = Tape(path)
        pieces = [page.export(tape, project, args.withhold)] if args.format == "html" else _FORMATS[args.format](tape)
        if args.output in (None, "-"):
            sys.stdout.writelines(pieces)
        elif to_file.write(pieces, args.output):
            say(f"replaced the earlier export {args.output}")
    except RecursionError:
        raise TapeError(f"{path} holds data that is nested too deeply to export.") from None
    return 0
