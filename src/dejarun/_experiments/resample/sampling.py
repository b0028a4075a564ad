"""Asks a model each recorded prompt again, and counts how often it decides as it did."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from queue import SimpleQueue

from dejarun._analysis import ModelStep, Tape
from dejarun._analysis.diff.calls import Call, mismatch
from dejarun._analysis.diff.data import Cleaner, brief, describe, structured
from dejarun._analysis.diff.turns import Turn
from dejarun._errors import DejarunError
from dejarun._experiments.resample.client import AT_ONCE, Failed, NotSent, Sender
from dejarun._experiments.resample.questions import CannotAsk, Options, Question, question
from dejarun._providers.parts import Json, Reply, objects
from dejarun._providers.write_request import inferred_tools

_BYTES_PER_TOKEN = 4


@dataclass
class Tally:
    """What came of asking one step again.

    Attributes:
        planned: How many trials it is to have.
        reworded: How many of the same decisions came in other words.
        instead: The other decisions, in words, with how often each came.
        failures: The reasons why trials got no reply. They are no part of `trials`.
    """

    tape: str
    step: ModelStep
    cleaner: Cleaner
    guessed_tools: list[Json]
    tokens: tuple[int, int]  # in and out, for one trial
    planned: int = 0
    same: int = 0
    reworded: int = 0
    instead: Counter[str] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)
    _words: dict[object, str] = field(default_factory=dict)

    @property
    def trials(self) -> int:
        return self.same + self.instead.total()

    @property
    def recorded(self) -> Turn:
        return self._turn(self.step)

    def _turn(self, reply: ModelStep | Reply) -> Turn:
        calls = [Call.of(call["name"], call["arguments"], self.cleaner) for call in reply.tool_calls]
        return Turn(self.step, calls, None if calls else self.cleaner.data(structured(reply.text)), reply.text)

    def count(self, reply: Reply) -> None:
        turn = self._turn(reply)
        if not (turn.calls or reply.text.strip()):
            self.instead[f"says nothing ({reply.finish_reason or 'no reason given'})"] += 1
        elif (turn.item.key, turn.label) == (self.recorded.item.key, self.recorded.label):
            self.same += 1
            self.reworded += reply.text.strip() != self.step.text.strip()
        else:
            self.instead[self._words.setdefault((turn.item.key, turn.label), self._in_words(turn, reply))] += 1

    def _in_words(self, turn: Turn, reply: Reply) -> str:
        """A long value is cut short, so a decision of the same kind is told by where it differs."""
        old = self.recorded
        if turn.calls and old.calls:
            left = mismatch(old.calls, turn.calls)
            return left.message if left.altered else str(turn)
        if turn.data is not None and old.data is not None:
            return f"answers with {describe(old.facts, turn.facts)}"
        return str(turn) if turn.calls or turn.data is not None else f"answers {brief(reply.text, 90)}"

    def to_json(self) -> Json:
        return {
            "tape": self.tape,
            "n": self.step.n,
            "trials": self.trials,
            "same": self.same,
            "failed": self.failures.total(),
            "recorded": str(self.recorded),
            "instead": [{"decision": words, "count": count} for words, count in self.instead.most_common()],
            "errors": [{"message": words, "count": count} for words, count in self.failures.most_common()],
        }


class Resampling:
    """Made with every request checked and none sent.

    Attributes:
        skipped: `{tape, n, reason}` for each step that cannot be asked.
        notes: How the requests depart from the recorded ones.
        targets: Each model that is asked, and where.

    Raises:
        DejarunError: A tape, a key, an address or a model is missing, or there is nothing to ask.
    """

    def __init__(
        self, paths: list[str], options: Options, trials: int, max_calls: int | None, volatile: tuple[str, ...]
    ) -> None:
        self.tallies: list[Tally] = []
        self.skipped: list[Json] = []
        self.notes: dict[str, None] = {}
        self.targets: dict[str, None] = {}
        self.sender = Sender(max_calls)
        self._options = options
        for path in paths:
            self._add(path, volatile)
        if not self.tallies:
            why = "no model decided anything there"
            if self.skipped:
                why = "step {n} of {tape} cannot be asked, as {reason}".format(**self.skipped[0])
            raise DejarunError(f"there is nothing to resample: {why}. See the steps with `dejarun show`.")
        wanted = trials * len(self.tallies)
        each, more = divmod(wanted if max_calls is None else min(wanted, max_calls), len(self.tallies))
        for place, tally in enumerate(self.tallies):
            tally.planned = each + (place < more)

    def _add(self, path: str, volatile: tuple[str, ...]) -> None:
        tape = Tape(path)
        decisions, cleaner = tape.decisions, Cleaner(tape, volatile)
        guessed: list[Json] = []
        if "imported" in tape.header and not any(decision.step.tools for decision in decisions):
            earlier = (message for decision in decisions[-1:] for message in decision.step.messages)
            calls = [call for message in earlier for call in objects(message.get("tool_calls"))]
            guessed = inferred_tools([*calls, *(call for decision in decisions for call in decision.tool_calls)])
        for step, calls, text in decisions:
            try:
                asked = question(step, guessed, self._options)
            except CannotAsk as reason:
                self.skipped.append({"tape": path, "n": step.n, "reason": str(reason)})
                continue
            except DejarunError as error:
                raise DejarunError(f"cannot ask step {step.n} of {path} again: {error}") from None
            tokens_in = step.usage.get("input_tokens") or len(asked.body) // _BYTES_PER_TOKEN
            tokens_out = step.usage.get("output_tokens") or len(f"{text}{calls}") // _BYTES_PER_TOKEN
            self.tallies.append(Tally(path, step, cleaner, guessed, (tokens_in, tokens_out)))
            self.notes |= dict.fromkeys(asked.notes)
            self.targets[f"{asked.model or 'the model'} at {asked.url.split('/')[2]}"] = None
        for unread in (step for step in tape.steps if step.kind == "http" and step.warning):
            self.skipped.append({"tape": path, "n": unread.n, "reason": "its reply could not be read"})

    @property
    def planned(self) -> int:
        return sum(tally.planned for tally in self.tallies)

    @property
    def unjudged(self) -> list[str]:
        """The tapes in which free text is all that the model gave, and now differs."""
        judged = {tally.tape for tally in self.tallies if not tally.recorded.is_free_text}
        return sorted({tally.tape for tally in self.tallies if tally.reworded} - judged)

    def _trials(self) -> Iterator[tuple[Tally, Question]]:
        """Requests are built again as they are due, since those of a long run may not fit in memory together."""
        for tally in self.tallies:
            if tally.planned:
                asked = question(tally.step, tally.guessed_tools, self._options)
                yield from ((tally, asked) for _ in range(tally.planned))

    def run(self, progress: Callable[[int], None]) -> None:
        """Make the trials. `progress` is told how many are over. After Ctrl-C the tallies hold what was learnt."""
        results: SimpleQueue[tuple[Tally, Question, Reply | Exception]] = SimpleQueue()

        def ask(tally: Tally, asked: Question) -> None:
            try:
                results.put((tally, asked, self.sender.ask(asked)))
            except Exception as error:
                results.put((tally, asked, error))

        trials, started = self._trials(), 0
        try:
            for over in range(self.planned):
                # The first call goes alone: it shows whether the key and the model are good.
                while started - over < (AT_ONCE if over else 1) and (trial := next(trials, None)):
                    threading.Thread(target=ask, args=trial, daemon=True).start()
                    started += 1
                self._count(*results.get())
                progress(over + 1)
        finally:
            self.sender.close()

    def _count(self, tally: Tally, asked: Question, result: Reply | Exception) -> None:
        if isinstance(result, Reply):
            tally.count(result)
            if asked.is_pinned and tally.step.model and result.model not in (None, tally.step.model):
                self.notes[f"{tally.step.model} answered in the recording, and {result.model} did now."] = None
        elif isinstance(result, Failed):
            tally.failures[str(result)] += 1
        elif not isinstance(result, NotSent):
            raise result

    def to_json(self) -> Json:
        steps = [tally.to_json() for tally in self.tallies]
        left_out = {"skipped": self.skipped, "unjudged": self.unjudged}
        return {"steps": steps, **left_out, "calls": self.sender.calls, "notes": list(self.notes)}
