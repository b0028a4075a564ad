"""The end of `dejarun test --update`: replaces the tapes whose new runs are accepted, and advises on the rest.

Nothing is replaced before every run has been made, so that each successor tells of the same state of the checkout.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from dejarun._analysis import labels
from dejarun._engine.replay.messages import pasteable
from dejarun._errors import DejarunError
from dejarun._experiments.suite.planning import ALL, PASSED, Request
from dejarun._experiments.suite.running import Run
from dejarun._experiments.suite.verdicts import ERROR, SAME
from dejarun._kinds.database import READS
from dejarun._providers.parts import Json
from dejarun._store.replacing import Replacer

_NOT_WITH_LOOSE = ("loose", "allow", "live", "from_", "model")


def changed_runs(runs: Iterable[Run]) -> list[Run]:
    """The runs that only `--update=all` accepts."""
    return [run for run in runs if run.result.successor and run.result.verdict.name != SAME]


def carry_out(results: Json, runs: Iterable[Run], project: str, accepts_changes: bool) -> bool:
    """Replace the tapes, and put what came of that in the results. Returns whether all of them could be written."""
    tapes, replacer = {tape["tape"]: tape for tape in results["tapes"]}, Replacer(project)
    has_failed, green = False, {path for path, tape in tapes.items() if tape["verdict"] == SAME}
    for run in runs:
        tape, successor = tapes[run.job.tape], run.result.successor
        if successor and run.new_tape and (accepts_changes or run.result.verdict.name == SAME):
            try:
                place = replacer.replace(run.job.tape, run.new_tape)
            except (DejarunError, OSError) as error:
                tape["kept"], has_failed = str(error), True
                continue
            tape |= {"updated": True, "successor": labels.path(place), "other_prompts": successor.other_prompts}
            results["updated"].append(run.job.tape)
            green.update([run.job.tape] * (not successor.drifts))
    results["exit_code"] = 2 if has_failed or results["counts"][ERROR] else int(len(green) < len(tapes))
    return not has_failed


class Typed(NamedTuple):
    """A `dejarun test` command as it was given: its CHANGES, and its other words but for `--update` and `-- CMD`."""

    words: list[str]
    changes: list[str]
    command: list[str]

    def again(self, update: str, *more: str, allow: Sequence[str] = ()) -> str:
        """The same command as an update, with more CHANGES, and with those WHATs allowed in place of `--loose`."""
        changes = [word for word in self.changes if word != "--loose" or not allow]
        for what in allow:
            changes += ["--allow", what] * (("--allow", what) not in pairwise(changes))
        words = [*self.words, "--update=all" if update == ALL else "--update", *changes, *more]
        return " ".join(["dejarun test", *map(pasteable, [*words, *["--"] * bool(self.command), *self.command])])


def advice(results: Json, runs: list[Run], request: Request, typed: Typed) -> list[Json]:
    """What to do about the tapes that did not pass and were not updated, as `{text, command}`."""
    left = {tape["tape"] for tape in results["tapes"] if tape["verdict"] not in (SAME, ERROR) and not tape["updated"]}
    left -= {tape["tape"] for tape in results["tapes"] if tape["kept"]}
    found = _ways_on([run for run in runs if run.job.tape in left], request, typed)
    return [{"text": text, "command": command} for text, command in (*_moved(runs, request, typed), *found)]


def _moved(runs: list[Run], request: Request, typed: Typed) -> Iterator[tuple[str, str]]:
    if "entry" not in request.changes:  # the flag is given once
        for entry in sorted({run.result.verdict.entry or "" for run in runs} - {""}):
            size = _size([run for run in runs if run.result.verdict.entry == entry])
            text = f"The entry of {size} seems to be {entry} now. If so, update, and no flag is needed afterwards:"
            yield text, typed.again(request.update or PASSED, "--entry", entry)


def _ways_on(runs: list[Run], request: Request, typed: Typed) -> Iterator[tuple[str, str | None]]:
    stopped = defaultdict(list)
    for run in runs:
        if run.result.verdict.allow:
            stopped[run.result.verdict.allow].append(run)
    mode, given = request.update or PASSED, request.changes
    to = "To update" if request.update else "If that is meant, update"
    at_the_model = stopped.pop("model", [])
    if at_a_query := stopped.pop(READS, None):  # the model is likely to be shown the new rows
        text = f"{_size(at_a_query)} stopped at a new query. {to}, reading and asking only what has changed"
        yield f"{text}, and writing nothing:", typed.again(mode, allow=["model", READS])
    elif at_the_model:
        text = f"{_size(at_the_model)} stopped where the model would be told something new."
        yield f"{text} {to}, asking only what has changed:", typed.again(mode, allow=["model"])
        if all(run.result.verdict.is_reworded for run in at_the_model) and given.keys().isdisjoint(_NOT_WITH_LOOSE):
            yield "Or offline, keeping the replies to the old prompts:", typed.again(mode, "--loose")
    if not request.update:
        return
    for what, some in stopped.items():
        also = ["model"] * ("loose" in given)
        text = f"{_size(some)} stopped at a call that only the world can answer. Undo the change that led to it, record"
        yield f"{text} again, or really make that call for each tape:", typed.again(mode, allow=[*also, what])
    if some := changed_runs(runs):
        is_paid = any(run.job.may_be_live for run in some)
        these = "these very runs, with no new live call" if is_paid else "that"
        yield f"{_size(some)} changed more than --update accepts. To accept {these}:", typed.again(ALL)
    if some := [run for run in runs if not (run.result.successor or run.result.verdict.allow)]:
        yield f"{_size(some)} cannot be updated, for the reasons above. Undo that change, or record again.", None


def _size(runs: list[Run]) -> str:
    return labels.counted(len({run.job.tape for run in runs}), "tape")
