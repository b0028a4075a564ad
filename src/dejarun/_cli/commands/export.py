"""`dejarun export`: a tape in a format that other tools read."""

import argparse
import sys
import tempfile
from collections.abc import Iterable

from dejarun import _settings
from dejarun._analysis import Tape
from dejarun._cli import filter_flags
from dejarun._errors import DejarunError, TapeError, say
from dejarun._formats.write import jsonl, otlp, to_file
from dejarun._store.archive import Archive, resolve
from dejarun._tape import reader

_FORMATS = {"otlp": otlp.export, "jsonl": jsonl.export}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "tapes",
        metavar="TAPE",
        nargs="*",
        help="a path, a run id or a unique prefix of one, or `last`; with none, FILTERS choose from the store",
    )
    parser.add_argument(
        "--format",
        required=True,
        choices=["html", *_FORMATS],
        help="the viewer as one offline file, an OpenTelemetry trace in JSON, or a line for each step",
    )
    parser.add_argument(
        "--withhold",
        action="store_true",
        help="with html: a page for a customer, with no system prompt, source, host, command or SQL",
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="write to this file, not to standard output")
    filter_flags.add_arguments(parser, "--model")


def run(args: argparse.Namespace) -> int:
    if args.withhold and args.format != "html":
        raise DejarunError("--withhold works only with --format html. To remove a text from a tape: dejarun scrub")
    project = _settings.find_project()
    paths = _chosen(args, project)
    if len(paths) > 1 and args.format != "html":
        raise DejarunError(f"--format {args.format} holds one run, and these are {len(paths)}. Name one, or use html.")
    try:
        pieces: Iterable[str]
        if args.format == "html":
            from dejarun._viewer import page

            pieces = [page.export(map(Tape, paths), project, args.withhold)]
        else:
            pieces = _FORMATS[args.format](_in_little_memory(paths[0]))
        if args.output in (None, "-"):
            sys.stdout.writelines(pieces)
        elif to_file.write(pieces, args.output):
            say(f"replaced the earlier export {args.output}")
    except RecursionError:
        raise TapeError(f"{' or '.join(paths)} holds data that is nested too deeply to export.") from None
    return 0


def _in_little_memory(path: str) -> Tape:
    """The tape, with most of its bodies in a temporary file that has no name."""
    with tempfile.TemporaryDirectory(prefix="dejarun-export-") as folder:
        return Tape(reader.read(path, spill=folder, shares_headers=True))


def _chosen(args: argparse.Namespace, project: str) -> list[str]:
    wanted = filter_flags.chosen(args)
    if args.tapes:
        paths = list(dict.fromkeys(resolve(name, project) for name in args.tapes))
        paths = list(filter(wanted.keeps, paths)) if wanted else paths
    elif wanted:
        rows = wanted.runs(Archive(project))
        paths = [resolve(row["id"], project) for row in rows if row["path"]]
        if summaries := [row["id"] for row in rows if not row["path"]]:
            say(f"left out, as only a summary was kept: {', '.join(summaries)}")
    else:
        raise DejarunError("Name a TAPE, such as `last`, or choose runs with a filter, such as --label KEY=VALUE.")
    if not paths:
        raise DejarunError(f"No tape matches {' '.join(filter_flags.as_words(args))}. `dejarun ls` lists the runs.")
    return paths
