"""`dejarun import`: tapes from what another tool recorded."""

import argparse
import os
import shlex
from collections import Counter

from dejarun._analysis.labels import counted
from dejarun._cli.render.terminal import inert
from dejarun._errors import say
from dejarun._formats.read import importing

_NAMES = {
    "vcr": "a VCR cassette",
    "har": "a HAR file",
    "otel": "OpenTelemetry spans",
    "langfuse": "a Langfuse export",
    "messages": "chat messages",
    "jsonl": "a dejarun export",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="a VCR cassette, HAR, OpenTelemetry or Langfuse trace, or list of chat messages"
    )
    parser.add_argument(
        "-o", "--output", metavar="PATH", help="the tape, or a folder if FILE holds several runs (default: the store)"
    )


def run(args: argparse.Namespace) -> int:
    tapes = importing.write(importing.read(args.file), args.file, args.output)
    paths = [tape.path if args.output else os.path.relpath(tape.path) for tape in tapes]
    lines = [f"imported {counted(len(tapes), 'run')} from {_NAMES[tapes[0].run.format]}, {args.file}"]
    for lack, count in Counter(lack for tape in tapes for lack in tape.run.lacks).items():
        lines.append(f"  {lack}" + ("" if count == len(tapes) else f" ({count} of the runs)"))
    lines += [f"  This replaced the tape that was at {tape.path}." for tape in tapes if tape.replaced]
    first = shlex.quote(paths[0])
    if tapes[0].run.replayable:
        lines += ["Good for show, diff, export and replay:", f"  dejarun replay {first} -- python agent.py"]
    else:
        lines += ["Good for show, diff and export, but not for replay:", f"  dejarun show {first}"]
    say("\n".join(map(inert, lines)))
    for path in paths:
        print(path)
    return 0
