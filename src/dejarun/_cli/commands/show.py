"""`dejarun show`: a tape's steps, for people or as JSON."""

import argparse
import json
import sys
from collections.abc import Iterator

from dejarun._analysis import Step, Tape
from dejarun._analysis.effects import effects
from dejarun._analysis.effects.asked import asked
from dejarun._analysis.jsonable import jsonable
from dejarun._cli.render import run_text
from dejarun._cli.render.terminal import Terminal, inert
from dejarun._errors import DejarunError, TapeError
from dejarun._store.archive import resolve

_WARNINGS = 5
_KINDS = ("model", "tool", "http", "db", "file", "process", "socket", "call", "input", "note", "request")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tape", metavar="TAPE", help="a path, a run id or a unique prefix of one, or `last`")
    parser.add_argument("--step", type=int, metavar="N", help="print this step in full")
    parser.add_argument("--only", metavar="KIND,...", help="only the steps of these kinds, such as model,tool")
    parser.add_argument(
        "--all",
        action="store_true",
        help="fold nothing, and add housekeeping, clocks, facts and output; with --step, a model call's HTTP",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with nothing shortened")


def run(args: argparse.Namespace) -> int:
    path = resolve(args.tape)
    try:
        tape = Tape(path)
        only = None if args.only is None else _of_kinds(tape, args.only)
        one = None if args.step is None else _step(tape, args.step)
        steps = [one] if one else tape.steps if only is None else only
        if args.json:
            sys.stdout.writelines(_as_json(tape, steps, args.all))
        else:
            terminal = Terminal(sys.stdout)
            for line in run_text.lines(tape, args.tape, one, args.all, terminal, only):
                terminal.write(line)
    except RecursionError:
        raise TapeError(f"{path} holds data that is nested too deeply to show.") from None
    _warn([step for step in steps if step.warning])
    return 0


def _warn(steps: list[Step]) -> None:
    sys.stdout.flush()
    for step in steps[:_WARNINGS]:
        shown = ", so it is shown as http" if step.kind == "http" else ""
        print(inert(f"dejarun: warning: step {step.n}: {step.warning}{shown}"), file=sys.stderr)
    if steps[_WARNINGS:]:
        print(f"dejarun: warning: {len(steps) - _WARNINGS} more steps have a `warning` in --json", file=sys.stderr)


def _of_kinds(tape: Tape, given: str) -> list[Step]:
    kinds, known = {kind.strip().lower() for kind in given.split(",")}, {*_KINDS, *(step.kind for step in tape.steps)}
    if unknown := kinds - known:
        raise DejarunError(f"--only: {min(unknown)!r} is no kind of step. Give some of {', '.join(sorted(known))}.")
    return [step for step in tape.steps if step.kind in kinds]


def _step(tape: Tape, n: int) -> Step:
    if not 1 <= n <= len(tape.steps):
        has = f"its steps are 1 to {len(tape.steps)}" if tape.steps else "it has no steps"
        raise DejarunError(f"{tape.path} has no step {n}: {has}.")
    return tape.steps[n - 1]


def _as_json(tape: Tape, steps: list[Step], everything: bool) -> Iterator[str]:
    """One step at a time, as all the requests of a long conversation may not fit in memory."""
    summary = {
        "id": tape.id,
        "format": tape.format,
        "complete": tape.complete,
        "parent": tape.parent,
        "replaces": tape.replaces,
        "other_prompts": tape.other_prompts,
        "labels": tape.labels,
        "exit_code": tape.outcome.exit_code,
        "exception": tape.outcome.exception,
        "traceback": tape.traceback,
        "status": tape.status,
        "flags": tape.flags,
        "header": tape.header,
        "uncaptured": tape.uncaptured,
    }
    if len(steps) == len(tape.steps):
        found = effects(tape)
        summary |= {
            "asked": [turn._asdict() for turn in asked(tape)],
            "effects": [each.to_json() for each in found.work],
            "bookkeeping": [each.to_json() for each in found.bookkeeping],
        }
    if everything:
        summary |= {
            "housekeeping": [step.to_json() for step in tape.housekeeping],
            "lanes": tape.lanes,
            "values": tape.values,
            "facts": tape.facts,
            "stdout": jsonable(tape.stdout),
        }
    yield json.dumps(summary, indent=2).removesuffix("\n}") + ',\n  "steps": ['
    for index, step in enumerate(steps):
        yield ("," if index else "") + "\n    " + json.dumps(step.to_json())
    yield "\n  ]\n}\n"
