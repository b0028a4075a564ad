"""`dejarun gc`"""

import argparse

from dejarun import _settings
from dejarun._analysis.labels import counted
from dejarun._errors import say
from dejarun._store import retention
from dejarun._store.archive import Archive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Set retain_days in [tool.dejarun]: a number, or { failed = 90, healthy = 7 }."
    parser.add_argument("--dry-run", action="store_true", help="only say what would go")


def run(args: argparse.Namespace) -> int:
    project = _settings.find_project()
    days = _settings.load(project).retain_days
    if days == _settings.Retention():
        say("nothing expires. Set retain_days in [tool.dejarun]: a number, or { failed = 90, healthy = 7 }.")
        return 0
    archive = Archive(project)
    found = retention.expired(archive, days)
    if not args.dry_run:
        retention.remove(archive, found)
    verb = "would delete" if args.dry_run else "deleted"
    for name in (*found.tapes, *found.suites):
        print(verb, ascii(name)[1:-1])
    bare = f", and the summaries of {counted(len(found.summaries), 'other run')}" * bool(found.summaries)
    kept = f" Kept {counted(len(found.pinned), 'pinned tape')}." * bool(found.pinned)
    print(f"{verb.capitalize()} {counted(len(found.tapes), 'tape')}{bare}.{kept}")
    return 0
