"""`dejarun erase`"""

import argparse

from dejarun._analysis.labels import counted
from dejarun._cli.commands.record import label_pair
from dejarun._cli.render.terminal import inert
from dejarun._errors import DejarunError
from dejarun._store import erasure
from dejarun._store.archive import Archive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if something may still hold the data: it is pinned, unreadable, or an old version."
    parser.add_argument("paths", metavar="PATH", nargs="*", help="tapes, or folders of them (default: the store)")
    which = parser.add_mutually_exclusive_group(required=True).add_argument
    which("--label", metavar="K=V", type=label_pair, action="append", default=[], help="the runs with this label")
    which("--grep", metavar="TEXT", help="the runs that hold this text, as `dejarun ls --grep` finds them")
    parser.add_argument("--yes", action="store_true", help="really erase them; without it, only say what would go")


def run(args: argparse.Namespace) -> int:
    if args.grep is not None and not args.grep.strip():
        raise DejarunError("--grep is empty, and would match every run. Give the text to erase.")
    archive, criterion = Archive(), erasure.Criterion(args.label, args.grep)
    plan = erasure.plan(archive, criterion, args.paths)
    has_work = bool(plan.tapes or plan.summaries or plan.suites)
    receipt = erasure.carry_out(archive, criterion, plan) if args.yes and has_work else None
    verb = "erased" if args.yes else "would erase"
    lines = [f"{verb} {run_id}  {'a fork of such a run' if run_id in plan.forks else 'tape'}" for run_id in plan.tapes]
    lines += [f"{verb} {run_id}  summary" for run_id in sorted(plan.summaries)]
    lines += [f"{verb} {folder}  a suite's results" for folder in plan.suites]
    lines += [f"kept {run_id}: it is pinned. Release it with: dejarun pin {run_id} --remove" for run_id in plan.pinned]
    lines += [f"could not be searched: {why}" for why in plan.unsearched]
    lines += [f"unfinished: {what}" for what in plan.unfinished]
    runs = counted(len(plan.tapes) + len(plan.summaries), "run")
    lines.append(f"{verb.capitalize()} {runs} of {', '.join(args.paths) or archive.name}.")
    if has_work:
        lines.append(f"Receipt: {receipt}" if receipt else "This was a dry run. To erase for good, add --yes.")
    print("\n".join(map(inert, lines)))
    return int(args.yes and bool(plan.pinned or plan.unsearched or plan.unfinished))
