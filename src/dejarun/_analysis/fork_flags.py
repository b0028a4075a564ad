"""Gives the flags with which a fork was made."""

import json
import shlex
from collections.abc import Iterator

from dejarun._analysis.tape import Tape
from dejarun._providers.parts import Json, listed, mapping
from dejarun._values import Data


def fork_flags(tape: Tape) -> str:
    """As they were typed. For a fork that a suite or Python made, the flags that have the same effect."""
    changes = mapping(tape.header.get("changes"))
    return shlex.join(map(str, listed(changes.get("typed")) or _equivalent(tape, changes)))


def _equivalent(tape: Tape, changes: Json) -> Iterator[Data]:
    tools = mapping(changes.get("tools"))
    # The header names an edited step by its place on the parent's tape, which is not its number.
    answers = sorted(mapping(changes.get("steps")).items(), key=lambda pair: (len(pair[0]), pair[0]))
    edited = [step.n for step in tape.steps if step.origin == "edited" and step.id and step.name not in tools]
    for place, (_, answer) in enumerate(answers):
        yield from ("--set", f"{edited[place] if len(edited) == len(answers) else 'N'}={_spelled(answer)}")
    for field, flag, prefix in (
        ("tools", "--set", "tool:"),
        ("params", "--param", ""),
        ("env", "--env", ""),
        ("defaults", "--default", "tool:"),
        ("other_defaults", "--default", ""),
    ):
        for name, value in mapping(changes.get(field)).items():
            yield from (flag, f"{prefix}{name}={_spelled(value)}")
    for field in ("start", "live", "model", "allow", "reorder", "entry"):
        for value in (listed(changes[field]) or [changes[field]]) if field in changes else ():
            yield from ("--from" if field == "start" else f"--{field}", value)
    if changes.get("loose"):
        yield "--loose"


def _spelled(value: Data) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
