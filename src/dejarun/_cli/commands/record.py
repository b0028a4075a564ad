"""`dejarun record`."""

import argparse

from dejarun import _settings
from dejarun._cli import upload
from dejarun._errors import DejarunError


def label_pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"expected K=V, not {text!r}")
    return key, value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-o FILE] [--label K=V] [--each MODULE:NAME] [--keep all|failures] [--sample RATE] -- CMD"
    parser.epilog = "Exits as the program did, or with 125 if it could not be started under the recorder."
    parser.add_argument("-o", "--output", metavar="FILE", help="where to write the tape (default: the store)")
    parser.add_argument("--label", metavar="K=V", type=label_pair, action="append", default=[], help="label the tape")
    add = parser.add_argument_group("a service").add_argument
    add("--each", metavar="MODULE:NAME", help="one tape for each call of this function, or request of this app")
    add("--keep", choices=("all", "failures"), help="which tapes to keep; the others leave a summary (default: all)")
    add("--sample", metavar="RATE", type=float, help="with --keep failures, the share of other tapes to keep, as 0.01")
    parser.set_defaults(command=[])


def run(args: argparse.Namespace) -> int:
    from dejarun._launch import claims, record, serving, supervise

    if not args.command:
        raise DejarunError("there is no command to record. Try: dejarun record -- python agent.py")
    if _settings.is_switched_off():
        serving.run_unrecorded(args.command)
    if args.each is not None:
        if args.output:
            raise DejarunError("-o names one tape, and --each makes many. To say where they go, set DEJARUN_STORE.")
        code = serving.serve(args.command, args.each, args.keep or "all", args.sample or 0, dict(args.label))
        return supervise.exit_like(code)
    if args.keep or args.sample is not None:
        raise DejarunError("--keep and --sample choose among the requests of a service. Add --each MODULE:NAME.")
    with claims.claimed(args.output):
        code = record.record(args.command, args.output, dict(args.label))
    upload()
    return supervise.exit_like(code)
