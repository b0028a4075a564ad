"""The `dejarun` command. Each subcommand is a module with `add_arguments(parser)` and `run(args) -> int`."""

import argparse
import os
import sys
from importlib import import_module
from typing import NoReturn

from dejarun import __version__
from dejarun._errors import TROUBLE, DejarunError, say

# The command -> what it does, and its exit code when it cannot.
COMMANDS = {
    "demo": ("watch an agent's rare bug be recorded, replayed, forked and blamed, offline", 2),
    "record": ("run a Python program, and put all that it meets on a tape", TROUBLE),
    "replay": ("run the program again from its tape, with the world shut out", TROUBLE),
    "blame": ("find the step that doomed a failed run, or the part of a step's prompt that decided it", 2),
    "ls": ("list the runs in the store", 2),
    "show": ("print a tape's steps", 2),
    "view": ("look at the store's runs, one run, or two side by side, in a browser", 2),
    "diff": ("compare two runs, and say where they part", 2),
    "test": ("replay many tapes as a regression suite, and say what moved", 2),
    "resample": ("ask a model each recorded prompt again, and count how often its decisions hold", 2),
    "import": ("make tapes from a cassette, a HAR file, a trace or a list of chat messages", 2),
    "export": ("write a tape as one offline page, an OpenTelemetry trace or JSON Lines", 2),
    "sign": ("sign a tape with an Ed25519 key", 2),
    "verify": ("check that a tape is unchanged, and say who recorded it", 2),
    "scrub": ("copy a tape without some text, so that it can be shared and still replays", 2),
    "erase": ("remove the runs that have a label or hold a text, for good", 2),
    "pin": ("keep a tape from gc and erase", 2),
    "gc": ("delete the runs that are older than retain_days", 2),
}


class _Parser(argparse.ArgumentParser):
    trouble = 2

    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        self.exit(self.trouble, f"{self.prog}: {message}\n")


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    if not words or words[0] not in COMMANDS:
        _overview(words)
    name, *words = words
    module = import_module(f"dejarun._cli.commands.{name}")
    summary, trouble = COMMANDS[name]
    parser = _Parser(prog=f"dejarun {name}", description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False)
    parser.trouble = trouble
    module.add_arguments(parser)
    # A subcommand that takes `-- CMD` says so with a default for `command`. argparse never sees those words.
    args = argparse.Namespace()
    if parser.get_default("command") is not None and "--" in words:
        cut = words.index("--")
        words, args.command = words[:cut], words[cut + 1 :]
    args, unknown = parser.parse_known_args(words, args)
    if unknown:
        hint = "; put the program's command after --" if hasattr(args, "command") else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    try:
        code: int = module.run(args)
        if sys.stdout is not None:
            sys.stdout.flush()
        if name in ("import", "blame", "ls"):
            upload()
    except BrokenPipeError:  # the reader has seen enough; the interpreter must not flush again
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except (DejarunError, OSError) as error:
        say(str(error))
        return trouble
    except KeyboardInterrupt:
        return 130
    return code


def upload() -> None:
    """Send what waits in the spool, if the store is on S3."""
    if os.environ.get("DEJARUN_STORE", "").startswith("s3://"):
        from dejarun import _settings
        from dejarun._store import uploading

        uploading.send_pending(_settings.find_project())


def _overview(words: list[str]) -> NoReturn:
    parser = _Parser(prog="dejarun", description="Deterministic record and replay for LLM agents.")
    parser.add_argument("--version", action="version", version=f"dejarun {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, (summary, _) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.parse_args(words)
    parser.print_help(sys.stderr)
    sys.exit(2)
