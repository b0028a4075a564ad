"""The `dejarun` command. Each subcommand is a module with `add_arguments(parser)` and `run(args) -> int`."""

import argparse
import os
import sys
from importlib import import_module
from io import TextIOWrapper
from typing import NoReturn

from dejarun import __version__
from dejarun._errors import TROUBLE, DejarunError, say
from dejarun._system import require_posix

# Each job, and its commands with what they do.
_JOBS = {
    "Record and replay": {
        "demo": "watch an agent's rare bug be recorded, replayed, forked and blamed, offline",
        "record": "run a Python program, and put all that it meets on a tape",
        "replay": "run the program again from its tape, as it was or with a change",
    },
    "Understand a run": {
        "ls": "list the runs in the store",
        "show": "print a tape's steps",
        "view": "look at the store's runs, one run, or two side by side, in a browser",
        "diff": "compare two runs, and say where they part",
        "blame": "find the step that doomed a run, or the passage that decided a step",
    },
    "Test a change on many runs": {
        "test": "replay many tapes as a regression suite, and say what moved",
        "resample": "ask a model each recorded prompt again, and count the decisions that hold",
    },
    "Share and audit": {
        "import": "make tapes from a cassette, a trace or an agent's transcript",
        "export": "write a tape as one offline page, an OpenTelemetry trace or JSON Lines",
        "scrub": "copy a tape without some text, so that it can be shared and still replays",
        "sign": "sign a tape with an Ed25519 key",
        "verify": "check that a tape is unchanged, and say who recorded it",
    },
    "Keep the store": {
        "pin": "keep a tape from gc and erase",
        "gc": "delete the runs that are older than retain_days",
        "erase": "remove the runs that have a label or hold a text, for good",
    },
}
COMMANDS = {name: summary for commands in _JOBS.values() for name, summary in commands.items()}
_ONLY_READ = ("ls", "show", "view", "diff", "export", "verify", "resample")
_EXIT_AS_THE_PROGRAM = ("record", "replay")  # so their own trouble needs a code that programs seldom use


class _Parser(argparse.ArgumentParser):
    trouble = 2

    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        self.exit(self.trouble, f"{self.prog}: {message}\n")


class _KeepsTables(argparse.HelpFormatter):
    """Wraps a description as usual, but leaves its indented lines as they are."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        fill = super()._fill_text
        return "\n".join(indent + line if line[:1] == " " else fill(line, width, indent) for line in text.splitlines())


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    if not words or words[0] not in COMMANDS:
        _overview(words)
    name, *words = words
    summary, trouble = COMMANDS[name], TROUBLE if name in _EXIT_AS_THE_PROGRAM else 2
    try:
        if name not in _ONLY_READ:
            require_posix(f"`dejarun {name}`")
    except DejarunError as error:
        say(str(error))
        return trouble
    if sys.platform == "win32" and isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a pipe has a code page there, which cannot hold a tape's texts
    module = import_module(f"dejarun._cli.commands.{name}")
    parser = _Parser(prog=f"dejarun {name}", description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False)
    parser.trouble, parser.formatter_class = trouble, _KeepsTables
    module.add_arguments(parser)
    # A subcommand that takes `-- CMD` says so with a default for `command`. argparse never sees those words.
    args = argparse.Namespace(words=words)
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
    """Print the version, the commands by job, or that the first word is no command."""
    lines = ["usage: dejarun COMMAND ...", "", "Deterministic record and replay for LLM agents."]
    for job, commands in _JOBS.items():
        lines += ["", job, *(f"  {name:<10}{summary}" for name, summary in commands.items())]
    lines += ["", "Start with `dejarun demo`. `dejarun COMMAND --help` explains a command, and --version prints ours."]
    if not words:
        print(*lines, sep="\n", file=sys.stderr)
    elif words[0] in ("-h", "--help", "help", "--version"):
        print(*([f"dejarun {__version__}"] if words[0] == "--version" else lines), sep="\n")
        sys.exit(0)
    else:
        import difflib

        guess = "".join(f"Did you mean {name}? " for name in difflib.get_close_matches(words[0], COMMANDS, 1))
        say(f"{words[0]!r} is no command. {guess}`dejarun --help` lists them.")
    sys.exit(2)
