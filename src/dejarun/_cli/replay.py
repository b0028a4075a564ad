"""`dejarun replay`."""

import argparse

from dejarun._errors import DejarunError, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s TAPE [--report FILE] [-- CMD]"
    parser.epilog = (
        "CMD replaces the recorded command. "
        "Exits as the program did, with 123 if it diverged, or with 125 if it could not be replayed."
    )
    parser.add_argument("tape", metavar="TAPE", help="a path, a run id or its prefix, or `last`")
    parser.add_argument("--report", metavar="FILE", help="write the verdict here, as JSON")
    parser.set_defaults(command=[])


def run(args: argparse.Namespace) -> int:
    import json

    from dejarun import _session, _settings
    from dejarun._launch import process, replaying
    from dejarun._tape import store

    tape = store.resolve(args.tape, _settings.find_project())
    if args.report:
        _session.check_writable(args.report, "the report")
        if _session.is_tape(args.report):
            raise DejarunError(f"{args.report} is a tape, and the report would destroy it. Give --report another file.")
    replayed = replaying.replay(tape, args.command)
    say(replayed.text, prefix=replayed.report["verdict"] != "diverged")
    if args.report:
        with open(args.report, "w", encoding="utf-8") as file:
            file.write(json.dumps(replayed.report, indent=2) + "\n")
    return process.exit_like(replayed.code)
