"""Asks a model why one step decided as it did: the search, with real requests, and its result as data."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from dejarun._analysis import ModelStep, Tape, ToolStep
from dejarun._analysis.diff.data import Cleaner, brief
from dejarun._errors import DejarunError
from dejarun._experiments.budget import Budget
from dejarun._experiments.causes import search
from dejarun._experiments.causes.origins import origin
from dejarun._experiments.causes.prompt import TOOL, Prompt, without_signed_reasoning
from dejarun._experiments.causes.search import Count, Passages, Search, union
from dejarun._experiments.resample.client import Failed, Sender
from dejarun._experiments.resample.decisions import Recorded
from dejarun._experiments.resample.question import Question
from dejarun._experiments.resample.questions import Options, Questions
from dejarun._experiments.resample.stored_turns import CannotAsk
from dejarun._fork.validate import step_of
from dejarun._providers.parts import Json, Reply

_CEILING = 10  # times the expected calls, where --max-calls gives no other
_MOST_FAILURES = 4  # in a row
_NOTHING: Passages = frozenset()
_DOUBTS = {
    search.THIN: "the evidence is too thin. More --trials may settle it.",
    search.SPREAD: f"the decision moves only when more than {search.LARGEST_SET} messages are blanked together.",
    search.ENOUGH: f"the search ends at {search.MOST_CAUSES} causes.",
}

# Says what a reply decides instead, or None if it decides the same.
_Judge = Callable[[Reply], str | None]


class _Stopped(Exception):
    """No more replies are to be had. The message says why."""


def deciding_step(tape: Tape, n: int) -> ModelStep:
    """Step `n`, or for a tool step the model step that asked for it. Raises `DejarunError` if it decided nothing."""
    step, decided = step_of(tape, n, "--step"), {each.step.n or 0: each.step for each in tape.decisions}
    if found := decided.get((step.asked_by or 0) if isinstance(step, ToolStep) else n):
        return found
    what = f"no reply names this call of {step.name}" if isinstance(step, ToolStep) else "no model decided there"
    if not decided:
        raise DejarunError(f"--step {n}: {what}, or at any other step of this tape.")
    nearest = max((each for each in decided if each < n), default=min(decided))
    raise DejarunError(f"--step {n}: {what}. Name a model step, such as --step {nearest}.")


class Inquiry:
    """Made with its request checked and nothing sent.

    Attributes:
        question: The request with nothing blanked.
        expected_calls: What it takes to find one cause in a steady model.
        trouble: Why the model could not be asked, if that ended it.

    Raises:
        DejarunError: The step cannot be asked again, or a key, an address or a price is missing.
    """

    def __init__(
        self, tape: Tape, step: ModelStep, options: Options, trials: int, budget: Budget, volatile: tuple[str, ...]
    ) -> None:
        self._tape, self.step, self._trials, self._cleaner = tape, step, trials, Cleaner(tape, volatile)
        try:
            self.question: Question = Questions(tape, options).of(step)
        except CannotAsk as reason:
            raise DejarunError(f"step {step.n} cannot be asked again, as {reason}.") from None
        if budget.max_usd is not None:
            self.question.check_price()
        self._bare = without_signed_reasoning(self.question.body)
        self.prompt = Prompt(self._bare or self.question.body)
        if not self.prompt.passages:
            raise DejarunError(f"the prompt of step {step.n} holds no text to blank.")
        self.expected_calls = search.expected_calls(len(self.prompt.passages), trials)
        if budget.max_calls is None:
            budget.max_calls = _CEILING * self.expected_calls
        self.sender = Sender(budget)
        self.trouble: str | None = None
        self._recorded = Recorded(step, self._cleaner)
        self._replies: defaultdict[Passages, list[Reply]] = defaultdict(list)
        self._failures: list[str] = []  # since the latest reply
        self._notes = list(self.question.notes)
        self._stopped: str | None = "the search was interrupted."
        self._progress: Callable[[int], None] = lambda calls: None
        self._start(self._other_decision)

    def run(self, progress: Callable[[int], None]) -> None:
        """Search. `progress` is told how many calls have been made. After Ctrl-C, `to_json` has what was found."""
        self._progress = progress
        try:
            self._check_reasoning()
            for judge in self._judges():
                self._start(judge)
                self._search.run()
                if self._search.verdict != search.NO_CAUSE:
                    break
            self._stopped = None
        except _Stopped as reason:
            self._stopped = str(reason)
        finally:
            self.sender.close()

    def _check_reasoning(self) -> None:
        """Some models refuse a tool loop without their earlier reasoning. They get it back."""
        if self._bare is None:
            return
        with suppress(_Stopped):
            self._fetch(_NOTHING, 1)
        if any(failure.startswith("HTTP 400") for failure in self._failures):
            self.prompt = Prompt(self.question.body)
        else:
            self._notes.append("The model's earlier reasoning was left out of every request, as it cannot be blanked.")

    def _judges(self) -> Iterator[_Judge]:
        """The ways to compare a reply. Wording counts only where the model repeats it, and else is noise."""
        while len(control := self._replies[_NOTHING]) < self._trials:
            self._fetch(_NOTHING, self._trials - len(control))
        lenient = Recorded(self.step, self._cleaner, ignores_prose=True)
        if sum(lenient.other(each) is None for each in control) > sum(not self._judge(each) for each in control):
            self._recorded = lenient
            self._notes.append("Sentences in the call's arguments were not compared, as the model rewords them.")
        is_free_text = self._recorded.turn.is_free_text
        if not is_free_text or self.step.tools or any(each.tool_calls for each in self._tape.decisions):
            yield self._other_decision
        elif 2 * sum(map(self._recorded.is_repeated_by, control)) <= len(control):
            raise _Stopped(
                "the answer is free text, and the model words it differently each time. To compare it word for word, "
                "record and ask with a temperature of 0."
            )
        if is_free_text and 2 * sum(map(self._recorded.is_repeated_by, control)) > len(control):
            self._notes.append("The answer was compared word for word, as the model repeats it.")
            yield self._other_wording
        elif is_free_text:
            self._notes.append("Any answer in plain text counted as the same decision: wording was not compared.")

    def _other_decision(self, reply: Reply) -> str | None:
        other = self._recorded.other(reply)
        return other and other.words

    def _other_wording(self, reply: Reply) -> str | None:
        is_same = self._recorded.is_repeated_by(reply)
        return self._other_decision(reply) or (None if is_same else f"answers {brief(reply.text, 90)}")

    def _start(self, judge: _Judge) -> None:
        kinds: defaultdict[str, set[int]] = defaultdict(set)
        for message in self.prompt.messages:
            kinds[message.role].update(message.passages)
        # What came from outside is the most suspect, and what came last.
        order = sorted(self.prompt.messages, key=lambda message: (message.role != TOOL, -message.passages[0]))
        messages = [frozenset(message.passages) for message in order]
        self._judge = judge
        ask = partial(self._ask, Counter())
        self._search = Search(messages, [*map(frozenset, kinds.values())], ask, self._trials)

    def _ask(self, used: Counter[Passages], blanked: Passages, times: int) -> list[bool]:
        """A search sees each reply once. Those that an earlier search has paid for come first."""
        while len(replies := self._replies[blanked]) == used[blanked]:
            self._fetch(blanked, times)
        fresh = replies[used[blanked] :][:times]
        used[blanked] += len(fresh)
        return [self._judge(reply) is not None for reply in fresh]

    def _fetch(self, blanked: Passages, times: int) -> None:
        if self.sender.given_up or len(self._failures) >= _MOST_FAILURES:
            self.trouble = next(iter(self.sender.given_up.values()), None) or self._failures[-1]
            raise _Stopped(f"the model could not be asked: {self.trouble}")
        body, whole = self.prompt.without(blanked), self.question
        question = whole._replace(body=body, prompt_tokens=whole.tokens[0] * len(body) // len(whole.body))
        is_sent = False
        # After a failure, one call shows whether there is any use in more.
        for _, result in self.sender.ask_each([(None, question)] * (1 if self._failures else times)):
            if isinstance(result, Failed):
                self._failures.append(result.message)
            elif result is not None:
                self._replies[blanked].append(result)
                self._failures.clear()
            is_sent = is_sent or result is not None
            self._progress(self.sender.calls)
        if not is_sent:
            flag = "--max-calls" if self.sender.budget.left[0] == 0 else "--max-usd"
            raise _Stopped(f"the calls that {flag} allows are used up. Raise it to go further.")

    def to_json(self) -> Json:
        """docs/forks.md describes the fields."""
        found, sealed = self._search, ["The provider's own blocks, such as signed reasoning, could not be blanked."]
        return {
            "step": self.step.n,
            "decision": str(Recorded(self.step, self._cleaner).turn),
            "verdict": found.verdict,
            "reason": self._stopped or self._doubt(),
            "causes": list(self._causes()),
            "control": self._counts(_NOTHING, found.control),
            "rest": found.rest and self._counts(None, found.rest),
            "passages": len(self.prompt.passages),
            "calls": self.sender.calls,
            "usd": self.sender.usd,
            "notes": self._notes + sealed * self.prompt.has_sealed_parts,
        }

    def _doubt(self) -> str | None:
        if self._search.doubt != search.RARE:
            return _DOUBTS.get(self._search.doubt or "")
        if self._search.control.held:
            return "the model makes this decision too seldom for its loss to show. More --trials may settle it."
        return "the model did not make this decision again, even with nothing blanked. It may have been a rare slip."

    def _counts(self, blanked: Passages | None, count: Count) -> Json:
        replies = [] if blanked is None else self._replies[blanked]
        instead = Counter(filter(None, map(self._judge, replies))).most_common(1)
        return count._asdict() | {"interval": count.interval, "instead": instead[0][0] if instead else None}

    def _causes(self) -> Iterator[Json]:
        """One for each passage. Those that have to be blanked together share a `group` and its counts."""
        found = self._search

        def weakness(parts: list[Passages]) -> tuple[float, int]:
            count = found.counts[union(parts)]
            return count.held / count.trials, len(union(parts))

        for group, parts in enumerate(sorted(found.causes, key=weakness), 1):
            count = found.counts[union(parts)]
            evidence = self._counts(union(parts), count) | {"p": count.chance_beside(found.control)}
            for part in sorted(parts, key=min):
                passages = [self.prompt.passages[each] for each in sorted(part)]
                longest = max(passages, key=lambda passage: len(passage.text))
                step, source = origin(self._tape, self.step, self.prompt, longest)
                place = {"role": longest.message.role, "field": (longest.field or None) if len(part) == 1 else None}
                text = "\n".join(passage.text for passage in passages)
                yield {"step": step, "text": text, "source": source, **place, "group": group, **evidence}
