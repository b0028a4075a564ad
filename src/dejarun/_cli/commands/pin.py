"""`dejarun pin`"""

import argparse

from dejarun._store import retention
from dejarun._store.archive import Archive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "tape", metavar="TAPE", help="a run id or a unique prefix of one, `last`, or a path in the store"
    )
    parser.add_argument("--remove", action="store_true", help="take the pin away")


def run(args: argparse.Namespace) -> int:
    run_id = retention.pin(Archive(), args.tape, args.remove)
    print(f"{run_id} is not pinned" if args.remove else f"pinned {run_id}: neither gc nor erase will take it")
    return 0
