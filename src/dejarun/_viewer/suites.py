"""Reads the store's suite results for the page, with the sentences that `dejarun test` printed for them."""

import json
import os
import shlex
from collections.abc import Callable
from contextlib import suppress

from dejarun._experiments.suite import JOURNAL, RESULTS, candidate_table, wording
from dejarun._providers.parts import Json
from dejarun._store.archive import SUITES, Archive
from dejarun._viewer.stored_results import with_defaults

_SUPERSEDED = "These results are old: the suite was started again, and that run is under way or was killed."


def read_suites(archive: Archive, admit: Callable[[str], str]) -> list[Json]:
    """Newest first. `admit` gives the key by which the page may open a tape's file."""
    found = []
    for folder in archive.folder.folders(SUITES):
        with suppress(OSError, ValueError, LookupError, TypeError):  # one that has not ended, or a stray file
            results = with_defaults(json.loads(archive.folder.read(f"{folder}/{RESULTS}")))
            for each in (results, *results["candidates"]):
                for tape in each["tapes"]:
                    tape |= _links(tape, results, admit)
            results["notes"] += [_SUPERSEDED] * _was_started_again(archive.folder.file(folder))
            found.append(results | _words(results) | {"id": os.path.basename(folder)})
    return sorted(found, key=lambda results: str(results["finished"]), reverse=True)


def _words(results: Json) -> Json:
    table = None
    if len(results["candidates"]) > 1:
        table = {"headings": candidate_table.HEADINGS, "rows": candidate_table.rows(results)}
    return {
        "outcome": wording.outcome(results),
        "headline": wording.headline(results),
        "conclusions": list(wording.conclusions(results)),
        "table": table,
    }


def _links(tape: Json, results: Json, admit: Callable[[str], str]) -> Json:
    """The keys of a tape and of its new run, and their comparison. If the terminal offers a diff, it is that one."""

    def key(path: str | None) -> str | None:
        return path and admit(os.path.join(results["folder"], path))

    match shlex.split(tape["open"] or ""):
        case ["dejarun", "diff", old, new]:
            level = "decision"
        case ["dejarun", "diff", old, new, "--level", level]:
            pass
        case _:
            old, new, level = tape["tape"], tape["new_tape"], results["level"]
    comparison = new and {"a": key(old), "b": key(new), "level": level}
    return {"key": key(tape["tape"]), "new_key": key(tape["new_tape"]), "comparison": comparison}


def _was_started_again(folder: str) -> bool:
    with suppress(FileNotFoundError):
        return os.path.getmtime(os.path.join(folder, JOURNAL)) > os.path.getmtime(os.path.join(folder, RESULTS))
    return False
