"""Asks a model each recorded prompt again, and counts how often it decides as it did."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from dejarun._analysis import ModelStep, Tape
from dejarun._analysis.diff.data import Cleaner
from dejarun._errors import DejarunError
from dejarun._experiments.budget import Budget
from dejarun._experiments.resample.client import Failed, Sender
from dejarun._experiments.resample.decisions import Other, Recorded
from dejarun._experiments.resample.question import Question
from dejarun._experiments.resample.questions import Options, Questions
from dejarun._experiments.resample.stored_turns import CannotAsk
from dejarun._providers import prices
from dejarun._providers.parts import Json, Reply


@dataclass
class Tally:
    """What came of asking one step again.

    Attributes:
        tokens, usd: What one trial is expected to take, in and out, and to cost.
        planned: How many trials it is to have.
        reworded: How many of the same decisions came in other words.
        instead: The other decisions, with how often each came.
        failures: The reasons why trials got no reply. They are no part of `trials`.
    """

    tape: str
    recorded: Recorded
    questions: Questions
    tokens: tuple[int, int]
    usd: float | None
    planned: int = 0
    same: int = 0
    reworded: int = 0
    instead: Counter[Other] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)

    @property
    def step(self) -> ModelStep:
        return self.recorded.turn.step

    @property
    def trials(self) -> int:
        return self.same + self.instead.total()

    def count(self, reply: Reply) -> None:
        if other := self.recorded.other(reply):
            self.instead[other] += 1
        else:
            self.same += 1
            self.reworded += not self.recorded.is_repeated_by(reply)

    def to_json(self) -> Json:
        return {
            "tape": self.tape,
            "n": self.step.n,
            "trials": self.trials,
            "same": self.same,
            "failed": self.failures.total(),
            "recorded": str(self.recorded.turn),
            "instead": [{"decision": other.words, "count": count} for other, count in self.instead.most_common()],
            "errors": [{"message": words, "count": count} for words, count in self.failures.most_common()],
        }


class Resampling:
    """Made with every request checked and none sent.

    Attributes:
        skipped: `{tape, n, reason}` for each step that cannot be asked.
        notes: How the requests depart from the recorded ones.
        targets: Each model that is asked, and where.

    Raises:
        DejarunError: A tape, a key, an address, a model or a price is missing, or there is nothing to ask.
    """

    def __init__(
        self,
        paths: list[str],
        options: Options,
        trials: int,
        max_calls: int | None,
        volatile: tuple[str, ...],
        max_usd: float | None = None,
    ) -> None:
        self.tallies: list[Tally] = []
        self.skipped: list[Json] = []
        self.notes: dict[str, None] = {}
        self.targets: dict[str, None] = {}
        self.sender = Sender(Budget(max_calls, max_usd))
        self._options = options
        for path in paths:
            self._add(path, volatile)
        if not self.tallies:
            why = "no model decided anything there"
            if self.skipped:
                why = "step {n} of {tape} cannot be asked, as {reason}".format(**self.skipped[0])
            raise DejarunError(f"there is nothing to resample: {why}. See the steps with `dejarun show`.")
        self._plan(trials)

    def _plan(self, trials: int) -> None:
        """Spread the trials that the caps allow evenly over the steps."""
        budget = Budget(*self.sender.budget.left)
        for _ in range(trials):
            for tally in self.tallies:
                tally.planned += budget.take(tally.usd) is not None

    def _add(self, path: str, volatile: tuple[str, ...]) -> None:
        tape = Tape(path)
        questions, cleaner = Questions(tape, self._options), Cleaner(tape, volatile)
        for step, _, _ in tape.decisions:
            try:
                asked = questions.of(step)
            except CannotAsk as reason:
                self.skipped.append({"tape": path, "n": step.n, "reason": str(reason)})
                continue
            if self.sender.budget.max_usd is not None:
                asked.check_price()
            self.tallies.append(Tally(path, Recorded(step, cleaner), questions, asked.tokens, asked.usd()))
            self.notes |= dict.fromkeys(asked.notes)
            self.targets[asked.target] = None
        for unread in (step for step in tape.steps if step.kind == "http" and step.warning):
            self.skipped.append({"tape": path, "n": unread.n, "reason": "its reply could not be read"})

    @property
    def planned(self) -> int:
        return sum(tally.planned for tally in self.tallies)

    @property
    def expected_usd(self) -> float | None:
        return prices.total(None if tally.usd is None else tally.usd * tally.planned for tally in self.tallies)

    @property
    def unjudged(self) -> list[str]:
        """The tapes in which free text is all that the model gave, and now differs."""
        judged = {tally.tape for tally in self.tallies if not tally.recorded.turn.is_free_text}
        return sorted({tally.tape for tally in self.tallies if tally.reworded} - judged)

    def _trials(self) -> Iterator[tuple[tuple[Tally, bool], Question]]:
        """Requests are built again as they are due, since those of a long run may not fit in memory together."""
        batches = [(tally, tally.planned) for tally in self.tallies if tally.planned]
        if self.sender.budget.max_usd is not None:  # it may run out early, so every step gets its first trial first
            rounds = range(max((planned for _, planned in batches), default=0))
            batches = [(tally, 1) for done in rounds for tally, planned in batches if done < planned]
        for tally, times in batches:
            asked = tally.questions.of(tally.step)
            yield from [((tally, asked.is_pinned), asked)] * times

    def run(self, progress: Callable[[int], None]) -> None:
        """Make the trials. `progress` is told how many are over. After Ctrl-C the tallies hold what was learnt."""
        try:
            for over, ((tally, is_pinned), result) in enumerate(self.sender.ask_each(self._trials()), 1):
                if isinstance(result, Failed):
                    tally.failures[result.message] += 1
                elif result is not None:
                    tally.count(result)
                    if is_pinned and tally.step.model and result.model not in (None, tally.step.model):
                        self.notes[f"{tally.step.model} answered in the recording, and {result.model} did now."] = None
                progress(over)
        finally:
            self.sender.close()

    @property
    def groups(self) -> list[Json]:
        """The steps that changed alike, the largest group first. A step that changed in two ways is in both."""
        found: dict[str, Counter[tuple[int, Other]]] = {}
        for place, tally in enumerate(self.tallies):
            for other, count in tally.instead.items():
                found.setdefault(other.summary, Counter())[place, other] = count
        groups = [self._group(summary, members) for summary, members in found.items()]
        return sorted(groups, key=lambda group: (-len(group["steps"]), -group["count"], group["message"]))

    def _group(self, summary: str, members: Counter[tuple[int, Other]]) -> Json:
        steps: dict[int, Json] = {}
        for (place, _), count in members.items():
            tally = self.tallies[place]
            steps.setdefault(place, {"tape": tally.tape, "n": tally.step.n, "count": 0, "trials": tally.trials})
            steps[place]["count"] += count
        place, other = members.most_common(1)[0][0]
        tally = self.tallies[place]
        example = {"tape": tally.tape, "n": tally.step.n, "recorded": str(tally.recorded.turn), "decision": other.words}
        return {"message": summary, "count": members.total(), "steps": list(steps.values()), "example": example}

    def to_json(self) -> Json:
        return {
            "steps": [tally.to_json() for tally in self.tallies],
            "groups": self.groups,
            "skipped": self.skipped,
            "unjudged": self.unjudged,
            "calls": self.sender.calls,
            "usd": self.sender.usd,
            "notes": list(self.notes),
        }
