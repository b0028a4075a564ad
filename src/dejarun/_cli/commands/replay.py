"""`dejarun replay`."""

import argparse

from dejarun._cli import change_flags, upload
from dejarun._errors import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s TAPE [CHANGES] [--at-recorded] [--break N|error [--eval EXPR]] [options] [-- CMD]"
    parser.epilog = (
        "CMD replaces the recorded command. "
        "Exits as the program did, with 123 if it diverged, or with 125 if it could not be replayed."
    )
    parser.add_argument("tape", metavar="TAPE", help="a path, a run id or its prefix, or `last`")
    parser.add_argument("--report", metavar="FILE", help="write the verdict here, as JSON")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="write the replay as a tape (a fork's default: the store)"
    )
    parser.add_argument(
        "--break", dest="break_", metavar="N|error", help="open the debugger before step N, or at the failure"
    )
    parser.add_argument(
        "--eval", metavar="EXPR", action="append", default=[], help="print this there and go on, with no prompt"
    )
    parser.add_argument("--debugpy", metavar="PORT", type=int, help="wait for an editor to attach on this port")
    parser.add_argument(
        "--at-recorded", action="store_true", help="replay on a copy of the code that made the tape, edits included"
    )
    parser.add_argument("--max-usd", metavar="DOLLARS", type=float, help="the most to spend on live model calls")
    change_flags.add_arguments(parser)
    parser.set_defaults(command=[])


def run(args: argparse.Namespace) -> int:
    import json

    from dejarun._launch import claims, replay, supervise
    from dejarun._session.output_paths import check_report
    from dejarun._store.archive import resolve

    tape = resolve(args.tape)
    if args.report:
        check_report(args.report, "--report")
    changes = change_flags.keywords(args)
    if args.max_usd is not None:
        from dejarun._experiments.budget import checked

        changes["max_usd"] = checked("--max-usd", args.max_usd)
    with claims.claimed(args.output):
        start = replay.replay_as_recorded if args.at_recorded else replay.replay
        debugger = {"break_": args.break_, "debugpy": args.debugpy, "expressions": args.eval}
        replayed = start(tape, args.command, changes, args.output, typed=change_flags.as_typed(args), **debugger)
    say(replayed.text, prefix=replayed.report["verdict"] != "diverged")
    if replayed.tape is not None:
        _tell_of_the_new_tape(tape, replayed.tape, replayed.report["verdict"])
    if args.report:
        with open(args.report, "w", encoding="utf-8") as file:
            file.write(json.dumps(replayed.report, indent=2) + "\n")
    if replayed.tape is not None:
        upload()
    return supervise.exit_like(replayed.code)


def _tell_of_the_new_tape(parent: str, tape: str, verdict: str) -> None:
    from dejarun import _api
    from dejarun._analysis import labels

    say(f"wrote {labels.path(tape)}" + (", as far as it got" if verdict in ("diverged", "stopped") else ""))
    if verdict == "forked":
        say(f"\n{_api.diff(parent, tape)}", prefix=False)
