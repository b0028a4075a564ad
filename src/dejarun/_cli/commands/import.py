"""`dejarun import`: tapes from what another tool recorded."""

import argparse
import json
import os
import shlex
from collections import Counter

from dejarun._analysis.labels import counted
from dejarun._cli.render.terminal import inert
from dejarun._errors import say
from dejarun._formats.read import accounting, importing
from dejarun._values import Data

_MOST_LACKS = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        metavar="FILE",
        help="a cassette, HAR file, trace, agent's transcript, evaluation log or list of messages",
    )
    parser.add_argument(
        "-o", "--output", metavar="PATH", help="the tape, or a folder if FILE holds several runs (default: the store)"
    )
    parser.add_argument("--json", action="store_true", help="print the tapes, and what each left out, as JSON")


def run(args: argparse.Namespace) -> int:
    tapes = importing.write(importing.read(args.file), args.file, args.output)
    paths = [tape.path if args.output else os.path.relpath(tape.path) for tape in tapes]
    lines = [f"imported {counted(len(tapes), 'run')} from {importing.LAYOUTS[tapes[0].run.format].name}, {args.file}"]
    lacks = Counter(lack for tape in tapes for lack in tape.run.lacks)
    for lack, count in lacks.most_common(_MOST_LACKS):
        lines.append(f"  {lack}" + ("" if count == len(tapes) else f" ({count} of the runs)"))
    if len(lacks) > _MOST_LACKS:
        lines.append(f"  And {len(lacks) - _MOST_LACKS} more such notes, which --json lists.")
    left_out = accounting.together([tape.run for tape in tapes])
    lines += [f"  {sentence}" for sentence in accounting.sentences(left_out)]
    lines += [f"  This replaced the tape that was at {tape.path}." for tape in tapes if tape.replaced]
    first = shlex.quote(paths[0])
    if tapes[0].run.replayable:
        lines += ["Good for show, diff, export and replay:", f"  dejarun replay {first} -- python agent.py"]
    else:
        lines += ["Good for show, diff and export, but not for replay:", f"  dejarun show {first}"]
    say("\n".join(map(inert, lines)))
    if args.json:
        described = [_described(tape, path) for tape, path in zip(tapes, paths, strict=True)]
        print(json.dumps({"format": tapes[0].run.format, "tapes": described, "left_out": left_out}, indent=2))
    else:
        print(*paths, sep="\n")
    return 0


def _described(tape: importing.Imported, path: str) -> dict[str, Data]:
    run = tape.run
    return {"path": path, "replayable": run.replayable, "lacks": run.lacks, "left_out": run.left_out}
