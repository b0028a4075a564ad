"""`dejarun record`."""

import argparse

from dejarun._errors import DejarunError


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"expected K=V, not {text!r}")
    return key, value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-o FILE] [--label K=V] -- CMD"
    parser.epilog = "Exits as the program did, or with 125 if it could not be started under the recorder."
    parser.add_argument("-o", "--output", metavar="FILE", help="where to write the tape (default: the store)")
    parser.add_argument("--label", metavar="K=V", type=_label, action="append", default=[], help="label the tape")
    parser.set_defaults(command=[])


def run(args: argparse.Namespace) -> int:
    from dejarun._launch import process, recording

    if not args.command:
        raise DejarunError("there is no command to record. Try: dejarun record -- python agent.py")
    return process.exit_like(recording.record(args.command, args.output, dict(args.label)))
