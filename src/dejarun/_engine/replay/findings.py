"""The account of how a replay differed from its tape: edits, drift, and the divergence, if any."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn
from urllib.parse import urlsplit

from dejarun._engine import callers, context, source_digests
from dejarun._engine.changes import REPLIES_AS_MODEL, Changes, what_is
from dejarun._engine.order.order import Order
from dejarun._engine.order.shuffle import Reordering
from dejarun._engine.replay import redacted_edits
from dejarun._engine.replay.matching import Matcher
from dejarun._engine.replay.tape_index import Entry, TapeIndex
from dejarun._engine.run import Lane, Run
from dejarun._engine.seam import Call, Reason
from dejarun._errors import DejarunError, Divergence
from dejarun._kinds.http import ignored_hosts
from dejarun._providers.endpoints import names_model
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._analysis import Step, Tape
    from dejarun._engine.paths import Paths
    from dejarun._engine.replay.sent_data import SentCheck
    from dejarun._redaction.redactor import Redactor
    from dejarun._settings import Settings
    from dejarun._tape.reader import Recording

_MOST_SWAPS = 8
_ADDRESS = r"\b0x[0-9a-f]{8,16}\b|\b1[234]\d{13}\b"  # of an object, or of a thread


class Account(Run):
    def __init__(
        self, recording: Recording, paths: Paths, settings: Settings, redactor: Redactor, changes: Changes
    ) -> None:
        super().__init__(paths, settings, redactor)
        self.recording = recording
        self.imported = "imported" in recording.header
        self.rules = recording.header.get("rules", self.rules)
        self.divergence: Divergence | None = None
        self.on_divergence: Callable[[Divergence], object] | None = None
        self.changes = changes
        self.problem: DejarunError | None = None  # the divergence is dejarun's failure, and not the program's
        self.sources_read: set[str] = set()
        self.order = Order(self) if changes.reorder is None else Reordering(self, changes.reorder)  # type: ignore[arg-type]
        self._swaps: list[str] = []
        self.index = TapeIndex(recording, self.order, settings.ignore_hosts)
        self.matcher = Matcher(self, recording, self.index)
        self.sending: list[SentCheck] = []
        self._facts = {table: dict(facts) for table, facts in recording.facts.items()}
        self._drift: dict[str, Entry | None] = {}
        self._untried: set[str] = set()  # of the drift
        self._edits: dict[str, None] = {}
        self._output: list[bytes] = []
        self._recent: deque[Entry] = deque(maxlen=3)
        self._last_finished: tuple[int, Entry] | None = None
        for path in self.facts("source"):
            is_code = path.endswith(".py") and not source_digests.is_data(self._facts, path)
            if is_code and (content := source_digests.read(os.path.join(paths.project, path))) is not None:
                Account.source(self, path, content)
        self.sources_read.clear()  # a tape named those
        if self.imported:
            self.drift(
                "miss",
                "",
                "the tape was imported, and holds only HTTP: clocks, the environment and files are read live",
            )

    @cached_property
    def tape(self) -> Tape:
        """The tape as people see it. It takes time to read, so that waits until there is something to report."""
        with context.passthrough():
            from dejarun._analysis import Tape

            return Tape(self.recording)

    @cached_property
    def _steps(self) -> dict[int | None, Step]:
        return {step.id: step for step in self.tape.steps}

    @cached_property
    def _replies_as_model(self) -> dict[str, bool]:
        """By the path of each endpoint that has answered a POST on the tape."""
        found: dict[str, bool] = {}
        for step in self.tape.steps:
            request = step._begin.request
            if request.get("method") == "POST" and (step.kind == "model" or (step.answered and not step._refused)):
                path = urlsplit(request["url"]).path
                found[path] = found.get(path, False) or step.kind == "model"
        return found

    def informed(self, call: Call) -> Call:
        """The call, with what the tape knows of its endpoint, where its path alone does not tell a model's."""
        if call.kind != "http" or call.request["method"] != "POST":
            return call
        path = urlsplit(call.request["url"]).path
        if (names_model(path) and not path.endswith(":predict")) or path not in self._replies_as_model:
            return call
        extra = call.request.get("extra", {}) | {REPLIES_AS_MODEL: self._replies_as_model[path]}
        return call._replace(request=call.request | {"extra": extra})

    def number(self, entry: Entry | None) -> int | None:
        return self._steps[entry.begin.id].n if entry is not None and entry.begin.id in self._steps else None

    def _title(self, entry: Entry) -> str:
        step = self._steps.get(entry.begin.id)
        return str(entry) if step is None else f"{step.n} {step.kind} {step.name}"

    def facts(self, table: str) -> dict[str, Data]:
        return self._facts.setdefault(table, {})

    def source(self, path: str, content: bytes) -> None:
        self.sources_read.add(path)
        recorded = self.facts("source").get(path)
        if recorded != source_digests.digest(content) and (
            recorded is not None or (self.recording.complete and not self.imported)
        ):
            self.edited(path)

    def edited(self, why: str) -> None:
        self._edits[why] = None

    def is_edited(self) -> bool:
        return bool(self._edits) or self.divergence is not None or not self.order.is_recorded

    def output(self, data: bytes) -> None:
        self._output.append(data)

    def drift(self, reason: Reason, subject: str, summary: str, *, untried: bool = False) -> None:
        self._drift.setdefault(summary, self._recent[-1] if self._recent else None)
        if untried:
            self._untried.add(summary)

    def uncaptured(self, what: str, cure: str) -> None:
        with context.passthrough():
            from dejarun._engine import culprits

            cure = culprits.cure(self, cure, culprits.stack())[0]
        raise self.diverged([f"Refused: {what}", "The tape cannot answer this, and a replay may not do it.", cure])

    def refuse(self, message: str) -> NoReturn:
        raise self.diverged(message.splitlines())

    def abandon_tape(self, error: BaseException) -> None:
        raise self.diverged([f"dejarun cannot go on: {error}"]) from error

    def step_finished(self, entry: Entry, event: int) -> None:
        if not entry.is_required:
            return
        if self._last_finished is None or event > self._last_finished[0]:
            self._last_finished = (event, entry)
        elif not context.collecting():
            other = self._last_finished[1]
            if not self.order.is_recorded:
                swap = f"step {self._title(other)} now ends before step {self._title(entry)}"
                if len(self._swaps) < _MOST_SWAPS:
                    self._swaps.append(swap)
                    self._drift[swap] = other
            elif not self.changes.is_fork:
                with suppress(Divergence):
                    details = [f"It was recorded as ending before step {self._title(other)}, and now ends after."]
                    self.differs("order", entry, details)

    def tolerates(self, difference: str, entry: Entry) -> bool:
        """`difference` is "order", "unused", "request", "result" or "sent"."""
        return self.changes.loose and difference in ("order", "unused", "request")

    def differs(self, difference: str, entry: Entry, details: list[str]) -> None:
        """Report drift if the CHANGES tolerate this, and else raise a divergence."""
        if not self.tolerates(difference, entry):
            if difference == "sent" and self.changes.is_fork:
                kind = entry.begin.kind
                details = [*details, "", "To go on, undo the change that led to this."]
                details.append(f"Or add --live {kind}, which really does every {kind} step, the recorded ones too.")
            raise self.diverged(details, entry)
        from dejarun._engine.replay import messages

        message = f"{self._title(entry).partition(' ')[2]}: " + "\n    ".join(details)
        self._drift.setdefault(messages.printable(message), entry)

    def live_calls(self) -> list[dict[str, str]]:
        return []

    def diverged(self, details: list[str], entry: Entry | None = None, call: Call | None = None) -> Divergence:
        """Make a divergence. The first one sticks, whether or not it is raised."""
        with context.passthrough():
            from dejarun._engine.replay import likely_causes, messages

            site = self.site() or (entry.begin.site if entry else None)
            step = self.number(entry)
            before = [self._title(other) for other in list(self._recent) if other is not entry][-2:]
            done = self.number(self._recent[-1]) if self._recent else 0
            where = f"at step {step} of" if step else f"after step {done} of" if done else "before the first step of"
            headline = f"Replay diverged {where} {len(self.tape.steps)}" if self.index.steps else "Replay diverged"
            subject = call and f"{call.kind} {call.name}"
            if entry is not None and (subject is None or subject == str(entry)):
                subject = self._title(entry).removeprefix(f"{step} ")
            headline += (f": {subject}" if subject else "") + (f" ({site})" if site else "")
            if not self.recording.complete and next(self.index.unused_steps(), None) is None:
                cause = f" by {name}" if (name := self.facts("outcome").get("signal")) else ""
                details = [*details, f"The tape is incomplete, and ends here: its recording was cut short{cause}."]
            if "each" in self.recording.header and self.recording.complete and not self.changes.is_fork:
                details = [*details, *messages.earlier_requests(list(self._edits), callers.user_function())]
            if self._swaps:
                details = [*details, "", "The result depends on the order in which steps finish:", *self._swaps]
            if self.divergence is None and self.problem is None:
                details = [*details, *likely_causes.explain(self, details)]
            carry_on = self._ways_on(call, entry) if call is not None and self.order.is_recorded else []
            around = messages.Surroundings(list(self._edits), self.live_calls(), str(self.recording.path), carry_on)
            text = messages.report(headline, before, details, step, around)
            divergence = Divergence(self.redactor.data(text), step, site)
            if self.divergence is None:
                self.divergence = divergence
                self.order.hurried = True
                if self.on_divergence is not None:
                    self.on_divergence(divergence)
        return divergence

    def _ways_on(self, call: Call, entry: Entry | None) -> list[str]:
        from dejarun._engine.replay import messages

        request = call.request
        is_query = call.kind == "db" and str(request.get("sql")).lstrip()[:6].upper() == "SELECT"
        only_reads = is_query or request.get("method") in ("GET", "HEAD") or request.get("op") == "read"
        can_be_set = call.kind in ("http", "call") or is_query or (call.kind == "file" and only_reads)
        step = self.number(entry) if can_be_set and entry is not None and entry.begin.name == call.name else None
        return messages.ways_on(what_is(self.informed(call)), step, only_reads)

    def _miss(self, lane: Lane, call: Call) -> Divergence:
        with context.passthrough():
            from dejarun._engine.replay import messages

            now = self.matcher.essence(call.kind, call.request)
            if used := self.matcher.alike(call.kind, call.request):
                steps = ", ".join(str(self.number(entry)) for entry in used)
                details = [f"The tape holds this call, but it was already used, at step {steps}. This is one more."]
                return self.diverged(details, None, call)
            advice = ignored_hosts.advice(call.kind, call.request, callers.calling_library())
            unused = [entry for entry in self.index.unused_steps() if entry.begin.kind == call.kind]
            candidates = [entry for entry in unused if entry.begin.lane == lane.n][:1] or unused[:20]
            recorded = [(self.matcher.essence(call.kind, self.recording.request(e.begin)), e) for e in candidates]
            if not recorded:
                details = ["The tape holds no such call:", *messages.describe_request(now), *advice]
                return self.diverged(details, None, call)
            nearest, entry = min(recorded, key=lambda pair: sum(1 for _ in messages.differences(pair[0], now)))
            details = messages.describe_differences(nearest, now) + (
                advice if nearest.get("url") != now.get("url") else []
            )
            return self.diverged(details, entry, call)

    def finish(self) -> None:
        if self.finished:
            return
        with suppress(Divergence):
            super().finish()
        self.finished = True
        self.order.wake_all()
        if self.divergence is not None:
            return
        with suppress(Divergence):
            for check in self.sending:
                check.finish()
        for entry in self.index.steps:
            if entry.is_log and not entry.used:
                self.drift("miss", "", f"other lines were logged to {entry.begin.request['path']}")
        if self._edits:
            redacted_edits.check_left_out(self, list(self._edits))
        # A daemon thread may have been cut off anywhere, so a step that it never finished need not be begun.
        unused = [entry for entry in self.index.unused_steps() if entry.packed or entry.begin.lane == 0]
        if self.changes.is_fork:
            unused = [entry for entry in unused if not self.tolerates("unused", entry)]
        if unused:
            left = "it" if len(unused) == 1 else f"it, and left {len(unused) - 1} later steps unused too"
            first = unused[0].begin
            advice = ignored_hosts.advice(first.kind, self.recording.request(first), None) if len(unused) == 1 else []
            with suppress(Divergence):
                details = [f"The recording made this call. The replay ended without making {left}.", *advice]
                self.differs("unused", unused[0], details)
        elif not self.recording.complete and not self.changes.is_fork:
            self.diverged(["The replay went on to an end that the tape does not hold."])

    def ended(self, exit_code: int | None, exception: dict[str, Data] | None) -> None:
        """Compare how the program ended, and then what it printed."""
        if self.divergence is not None or self.recording.end is None or self.imported:
            return
        was = (self.facts("outcome").get("exception") or {}).get("type")
        now = (exception or {}).get("type")
        if was != now:
            detail = f": {exception['message']}" if exception else ""
            self.diverged(
                [f"The recording ended with {was or 'no exception'}; the replay with {now or 'none'}{detail}."]
            )
        elif exit_code is not None and exit_code != self.recording.end.exit_code:
            self.diverged([f"The recording exited with {self.recording.end.exit_code}; the replay with {exit_code}."])
        else:
            self._compare_output()
            if exception is not None and self.divergence is None:
                texts = (self.facts("outcome")["exception"]["message"], exception["message"])
                then, message = (re.sub(_ADDRESS, "", self.matcher.comparable(self.redactor.data(t))) for t in texts)
                if then != message:
                    self.drift("miss", "", f"the {now} that ends the run says {message!r}; it said {then!r}")

    def _compare_output(self) -> None:
        both = b"".join(self.index.output), b"".join(self._output)
        if both[0] == both[1]:
            return
        recorded, now = (self.matcher.comparable(self.redactor.data(side), addresses=True) for side in both)
        if recorded == now:
            return
        from dejarun._engine.replay import messages

        lines = [line.removeprefix("$.") for line in messages.first_different_line(recorded, now)]
        if self._swaps and not self._edits and sorted(recorded.splitlines()) != sorted(now.splitlines()):
            self.diverged(["Standard output differs:", *lines])
        elif self._edits or self._drift or re.sub(_ADDRESS, "", recorded) == re.sub(_ADDRESS, "", now):
            self._drift[messages.printable("stdout differs from the recording: " + "\n  ".join(lines))] = None
        else:
            cause = "The code is unchanged, so it read something that is not captured, or threads raced without a lock."
            self.diverged(["Standard output differs:", *lines, *[cause] * ("each" not in self.recording.header)])

    def report(self) -> dict[str, Any]:
        found = self.divergence
        with context.passthrough():
            drift = [
                {"step": self.number(entry), "message": self.redactor.data(said), "untried": said in self._untried}
                for said, entry in list(self._drift.items())
            ]
        return {
            "verdict": "diverged" if found else "drifted" if self._drift else "reproduced",
            "divergence": {"step": found.step, "site": found.site, "message": found.message} if found else None,
            "live": self.live_calls(),
            "drift": drift,
        }
