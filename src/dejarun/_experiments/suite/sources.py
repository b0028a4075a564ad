"""Tells whether the code and the packages are still those that made a tape."""

import os
from functools import cache

from dejarun._analysis import Tape
from dejarun._engine import source_digests


@cache
def digest_of(path: str) -> str | None:
    """Of a file as it was when this process first looked."""
    content = source_digests.read(path) if os.path.isfile(path) else None
    return None if content is None else source_digests.digest(content)


def edited(tape: Tape, project: str) -> list[str]:
    """The tape's source files that the disk now holds otherwise."""
    facts = tape.facts
    code = {path: was for path, was in facts.get("source", {}).items() if not source_digests.is_data(facts, path)}
    return [path for path, was in code.items() if _is_edited(project, path, was)]


def _is_edited(project: str, path: str, was: object) -> bool:
    if (now := digest_of(os.path.join(project, path))) is None:
        return path.endswith(".py") and not path.startswith(("/", "$", "~", "<"))
    return was not in (now, source_digests.digest(bytes.fromhex(now)))  # the second is for a file too large to copy


def are_as_recorded(recorded: Tape, replay: Tape) -> bool:
    """Whether a replay ran no other source, package or Python than its recording. It may load less, or more."""
    then, now = recorded.facts, replay.facts
    return (
        recorded.header.get("python") == replay.header.get("python")
        and all(then.get("source", {}).get(path) == digest for path, digest in now.get("source", {}).items())
        and all(
            then.get("package", {}).get(name, version) == version for name, version in now.get("package", {}).items()
        )
    )
