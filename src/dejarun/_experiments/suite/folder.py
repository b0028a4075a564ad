"""A suite's folder in the store: its last results, the new tapes that they name, and the journal that resumes it."""

import json
import os
import shutil
import tempfile
import time
from contextlib import suppress
from hashlib import sha256
from typing import Any

from dejarun._errors import DejarunError, say
from dejarun._experiments.suite import JOURNAL, RESULTS
from dejarun._experiments.suite.jobs import Job, Result
from dejarun._experiments.suite.judging import Judgement
from dejarun._experiments.suite.planning import ALL, Request
from dejarun._experiments.suite.sources import digest_of
from dejarun._experiments.suite.succession import Successor
from dejarun._experiments.suite.verdicts import CUT, ERROR, SAME, Cost, Verdict
from dejarun._experiments.tape_paths import SUITE_MARK, id_of
from dejarun._tape import store

_KEPT_SUITES = 20
_SHOWN = "shown.jsonl"  # the journal of an update that ended with runs which `--update=all` may yet accept
_SHOWN_LASTS = 24 * 3600  # seconds
_UNDER_WAY = "it was under way when the suite was interrupted, and is not run again as it may have had a side effect"


def _name(*parts: object) -> str:
    return sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def old_copy(new_tape: str) -> str:
    """Where the tape is kept that a changed run may replace, so that the two can still be compared afterwards."""
    return f"{new_tape.removesuffix(store.SUFFIX)}.old{store.SUFFIX}"


class Folder:
    """One for each way of calling `dejarun test`, whatever its --trials, --max-calls and --jobs."""

    def __init__(self, project: str, names: list[str], request: Request) -> None:
        self._project = project
        key = _name(os.getcwd(), names, request._replace(tapes=[], trials=0, update=request.update and ALL))[:10]
        try:
            self.path = os.path.join(store.store_folder(project), "suites", key)
            os.makedirs(self.path, mode=0o700, exist_ok=True)
            with open(os.path.join(self.path, SUITE_MARK), "w", encoding="ascii"):
                self._in_store = True
        except (DejarunError, OSError) as error:
            self.path, self._in_store = tempfile.mkdtemp(prefix="dejarun-suite-"), False
            say(f"the results go to {self.path}, and this suite cannot resume. {error}")
        self.journal, self._shown = os.path.join(self.path, JOURNAL), os.path.join(self.path, _SHOWN)
        if request.update == ALL and not os.path.exists(self.journal):
            with suppress(FileNotFoundError):
                if time.time() - os.path.getmtime(self._shown) < _SHOWN_LASTS:
                    os.replace(self._shown, self.journal)

    def _key(self, job: Job) -> str:
        check = job.check and digest_of(job.check.rpartition(":")[0])
        return _name(job._replace(number=0, max_calls=None, max_usd=None, dearest_usd=0.0), digest_of(job.tape), check)

    def earlier(self, jobs: list[Job]) -> dict[int, tuple[Result, str | None]]:
        """The results that an unfinished suite left, with their new tapes, where the tape and the code still hold."""
        lines: dict[str, dict[str, Any]] = {}
        by_successor: dict[str | None, dict[str, Any]] = {}
        with suppress(FileNotFoundError), open(self.journal, "rb") as file:
            for line in file:
                with suppress(ValueError, KeyError, TypeError):  # a torn line
                    entry = json.loads(line)
                    lines[entry["job"]] = entry
                    if entry.get("successor"):
                        by_successor[entry["successor"][0]] = entry
        found: dict[int, tuple[Result, str | None]] = {}
        for job in jobs if lines else ():
            with suppress(KeyError, TypeError, AttributeError):
                has_replaced = bool(by_successor) and id_of(job.tape) in by_successor
                entry = by_successor[id_of(job.tape)] if has_replaced else lines[self._key(job)]
                if "verdict" not in entry:
                    found[job.number] = Result(job.number, Verdict(ERROR, _UNDER_WAY, _UNDER_WAY)), None
                elif entry["sources"] == self._digests(entry["sources"]):
                    found[job.number] = (
                        (Result(job.number, Verdict(SAME)), None) if has_replaced else self._of(job, entry)
                    )
        return found

    def _of(self, job: Job, entry: dict[str, Any]) -> tuple[Result, str | None]:
        """The result on a line of the journal. Raises `KeyError` if its successor has gone."""
        before, after = (cost and Cost(*cost) for cost in entry["costs"])
        successor = entry["successor"] and Successor(*entry["successor"])
        tape = entry["tape"] and os.path.join(self.path, entry["tape"])
        if successor and id_of(tape) != successor.id:
            raise KeyError(successor.id)
        verdict = Verdict(*entry["verdict"])
        verdict = verdict._replace(judgement=verdict.judgement and Judgement(*verdict.judgement))
        return Result(job.number, verdict, 0, entry["seconds"], before, after, successor=successor), tape

    def _digests(self, paths: Any) -> dict[str, str | None]:
        return {path: digest_of(os.path.join(self._project, path)) for path in paths}

    def _append(self, job: Job, entry: dict[str, Any]) -> None:
        with open(self.journal, "a", encoding="ascii") as file:
            file.write("\n" + json.dumps({"job": self._key(job), **entry}))

    def starting(self, job: Job) -> None:
        if job.acts:
            self._append(job, {})

    def finished(self, job: Job, result: Result) -> str | None:
        """Returns where its new tape is kept."""
        path = None
        if result.tape is not None:
            stem = os.path.basename(job.tape).removesuffix(store.SUFFIX)[:40]
            path = os.path.join(self.path, f"{stem}-{self._key(job)[:6]}{store.SUFFIX}")
            with open(path, "wb") as file:
                file.write(result.tape)
            if result.successor and result.verdict.name != SAME:
                shutil.copyfile(job.tape, old_copy(path))
        verdict = result.verdict
        is_settled = verdict.name not in (CUT, ERROR) or (result.calls and not verdict.is_transient)
        if job.acts or ((job.may_be_live or job.judge) and is_settled and verdict.name != CUT):
            if verdict.name == CUT:
                verdict = Verdict(ERROR, _UNDER_WAY, _UNDER_WAY)
            entry = {"verdict": verdict, "seconds": result.seconds, "costs": [result.before, result.after]}
            entry["successor"] = result.successor
            self._append(
                job, entry | {"sources": self._digests(result.sources), "tape": path and os.path.basename(path)}
            )
        return path

    def close(self, results: dict[str, Any], is_over: bool, awaits_acceptance: bool = False) -> None:
        """Save the results. A suite that is over starts afresh next time, and keeps only the tapes that they name.

        Args:
            awaits_acceptance: `--update=all` is to take these runs, and not pay for others that nobody has seen.
        """
        path = os.path.join(self.path, RESULTS)
        with open(temporary := f"{path}.{os.getpid()}", "w", encoding="ascii") as file:
            json.dump(results, file)
        os.replace(temporary, path)
        if is_over:
            named = {os.path.basename(tape["new_tape"] or "") for tape in results["tapes"]}
            named |= {*map(old_copy, named), *[_SHOWN] * awaits_acceptance}
            if awaits_acceptance:
                with suppress(FileNotFoundError):
                    os.replace(self.journal, self._shown)
            for name in os.listdir(self.path):
                if (name in (JOURNAL, _SHOWN) or name.endswith(store.SUFFIX)) and name not in named:
                    with suppress(FileNotFoundError):
                        os.unlink(os.path.join(self.path, name))
        if self._in_store:
            with suppress(OSError):
                self._forget_old_suites()

    def _forget_old_suites(self) -> None:
        suites = [each.path for each in os.scandir(os.path.dirname(self.path))]
        over = [
            path
            for path in suites
            if all(os.path.exists(os.path.join(path, name)) for name in (SUITE_MARK, RESULTS))
            and not os.path.exists(os.path.join(path, JOURNAL))
        ]
        for path in sorted(over, key=os.path.getmtime)[:-_KEPT_SUITES]:
            shutil.rmtree(path)
