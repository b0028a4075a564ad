"""Finds the smallest sets of passages whose blanking moves a decision, from a model that also varies by itself.

Blanking more is taken to move it no less. So the first message that tips it can be found by a binary search, and then
the first passage. That search keeps a belief for each place, and one unlucky reply cannot derail it. It only proposes:
a set is named after fresh trials have told it from the unchanged prompt. It is then kept, and the rest is searched.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain
from math import ceil, comb, log2
from typing import NamedTuple

from dejarun._experiments.suite import statistics

BLAMED, NO_CAUSE, CANNOT_TELL = "blamed", "no cause", "cannot tell"
RARE, THIN, SPREAD, ENOUGH = "rare", "thin", "spread", "enough"  # why a search ends before it has covered all
MOST_CAUSES, LARGEST_SET = 5, 6

_ALPHA = 0.01
_ROUNDS = 4  # of trials, where fewer leave it open
_MOST_MISSES = 3  # proposals in a row that the trials do not bear out
_FEWEST = 5  # decisions that held, before a set is cleared
_WEAKEST = 0.4  # a cause is looked for that leaves the decision at most this share of its usual rate

Passages = frozenset[int]
# Asks up to so many times with these passages blanked, and gives for each reply whether the decision moved.
Ask = Callable[[Passages, int], list[bool]]
_NOTHING: Passages = frozenset()


class Count(NamedTuple):
    trials: int = 0
    moved: int = 0

    @property
    def held(self) -> int:
        return self.trials - self.moved

    @property
    def rate(self) -> float:
        """The chance of moving, which is never taken to be 0 or 1."""
        return (self.moved + 0.5) / (self.trials + 1)

    @property
    def interval(self) -> tuple[float, float]:
        return statistics.interval(self.moved, self.trials)

    def chance_beside(self, control: "Count") -> float:
        """The chance of so many moves or more, if blanking did nothing: Fisher's exact test."""
        moves = self.moved + control.moved
        ways = sum(comb(self.trials, k) * comb(control.trials, moves - k) for k in range(self.moved, moves + 1))
        return ways / comb(self.trials + control.trials, moves)


def expected_calls(passages: int, trials: int) -> int:
    """To find one cause in a steady model: four sets of trials, and a search of the messages and of the passages."""
    return 4 * trials + ceil(1.5 * log2(passages + 1)) + 8


class Search:
    """One search. Its attributes hold what is known so far, also if `ask` ends it with an exception.

    Args:
        messages: The passages of each message, the most suspect message first.
        kinds: The passages of each kind of message.

    Attributes:
        causes: For each cause, the parts that have to be blanked together: passages, or else whole messages.
        counts: The trials of each set, without the replies that led to it.
        rest: The trials with all else blanked, if they have shown that there is no other cause.
        doubt: Otherwise, why the search has ended.
    """

    def __init__(self, messages: Sequence[Passages], kinds: Sequence[Passages], ask: Ask, trials: int) -> None:
        self._messages, self._kinds, self._ask, self._trials = messages, kinds, ask, trials
        self.causes: list[list[Passages]] = []
        self.counts: dict[Passages, Count] = {_NOTHING: Count()}
        self.rest: Count | None = None
        self.doubt: str | None = None

    @property
    def control(self) -> Count:
        return self.counts[_NOTHING]

    @property
    def verdict(self) -> str:
        return BLAMED if self.causes else CANNOT_TELL if self.rest is None else NO_CAUSE

    def run(self) -> None:
        self.doubt = self._find_causes() if self._can_be_told() else THIN if self.control.moved == 0 else RARE

    def _can_be_told(self) -> bool:
        """Whether the unchanged prompt gives the decision so often that its loss would show."""
        for rounds in range(1, _ROUNDS + 1):
            control = self._count(_NOTHING, rounds)
            if Count(control.trials, control.trials).chance_beside(control) <= _ALPHA:
                return True
            if rounds > 1 and not control.held:
                break
        return False

    def _find_causes(self) -> str | None:
        left, misses, is_masked = union(self._messages), 0, False
        while True:
            pool, moves = left, bool(left) and self._moves(left)
            # With all blanked, a model may decide the same for want of a task: it answers in words, say.
            is_masked = is_masked or not (moves or self.causes)
            if is_masked and not moves and (found := self._unmasked(left)):
                pool, moves = found, True
            if not moves:
                self.rest = None if moves is None else self.counts.get(left, Count())
                return THIN if moves is None else None
            if len(self.causes) == MOST_CAUSES:
                return ENOUGH
            parts = self._proposed(pool)
            if len(parts) <= LARGEST_SET and self._moves(union(parts)):
                self.causes.append(self._pruned(parts))
                left, misses = left - union(self.causes[-1]), 0
            elif (misses := misses + 1) == _MOST_MISSES or (len(parts) > LARGEST_SET and misses > 1):
                return SPREAD if len(parts) > LARGEST_SET else THIN

    def _count(self, blanked: Passages, rounds: int) -> Count:
        while (count := self.counts.get(blanked, Count())).trials < rounds * self._trials:
            moves = self._ask(blanked, rounds * self._trials - count.trials)
            self.counts[blanked] = Count(count.trials + len(moves), count.moved + sum(moves))
        return count

    def _moves(self, blanked: Passages) -> bool | None:
        """Whether blanking these moves the decision more than chance does. None if the trials leave it open."""
        for rounds in range(1, _ROUNDS + 1):
            control, count = self._count(_NOTHING, rounds), self._count(blanked, rounds)
            if count.chance_beside(control) <= _ALPHA:
                return True
            usual = 1 - Count(control.trials + count.trials, control.moved + count.moved).rate
            weak = _WEAKEST * (1 - control.rate)
            odds = (weak / usual) ** count.held * ((1 - weak) / (1 - usual)) ** count.moved
            if odds < 0.02 and count.held >= _FEWEST and weak < usual:
                return False
        return None

    def _unmasked(self, left: Passages) -> Passages | None:
        """A part of the prompt that moves the decision, though the whole does not."""
        usual = 1 - self.control.rate
        for pool in dict.fromkeys(self._parts_of(left)):
            if pool and pool != left and self._tips(pool, 1 - usual / 5, sure=0.9) and self._moves(pool):
                return pool
        return None

    def _parts_of(self, left: Passages) -> Iterator[Passages]:
        """Few sets, among which any passage is blanked beside any other that is kept: by each bit of their places."""
        for kind in self._kinds:
            yield from (left & kind, left - kind)
        order = sorted(left)
        for bit in reversed(range((len(order) - 1).bit_length())):
            half = frozenset(passage for place, passage in enumerate(order) if place >> bit & 1)
            yield from (half, left - half)

    def _proposed(self, pool: Passages) -> list[Passages]:
        """A small set within one that moves the decision. It has more than `LARGEST_SET` parts if there is none."""
        rate = min(self.counts[pool].rate, 0.9 + self.control.rate / 10)
        messages = self._needed([message & pool for message in self._messages if message & pool], rate)
        if len(messages) > LARGEST_SET:
            return messages
        passages = [frozenset([each]) for message in messages for each in sorted(message)]
        if len(needed := self._needed(passages, rate)) > LARGEST_SET and self._moves(union(messages)):
            # A set also grows if more is expected of it than its cause can do. So measure that, and expect less.
            least = self._count(union(messages), 2).interval[0]
            needed = self._needed(passages, max(least, (rate + self.control.rate) / 2))
        return needed if len(needed) <= LARGEST_SET else messages

    def _needed(self, parts: list[Passages], rate: float) -> list[Passages]:
        """Find the part that tips the decision, keep it blanked, and go on among those before it until that does."""
        needed: list[Passages] = []
        while parts and len(needed) <= LARGEST_SET:
            if not (count := self._how_many(union(needed), parts, rate, sure=0.95)):
                break
            needed.append(parts[count - 1])
            parts = parts[: count - 1]
        return needed

    def _pruned(self, parts: list[Passages]) -> list[Passages]:
        """The set without any part that an unlucky reply has brought into it."""
        for part in list(parts):
            others = [each for each in parts if each != part]
            rate = self.counts[union(parts)].rate
            if others and self._tips(union(others), rate, sure=0.995) and self._moves(union(others)):
                parts = others
        return parts

    def _tips(self, blanked: Passages, rate: float, sure: float) -> bool:
        """A quick guess at whether blanking these moves the decision at this rate, or not at all."""
        return self._how_many(blanked, [_NOTHING], rate, sure) == 0

    def _how_many(self, blanked: Passages, parts: list[Passages], rate: float, sure: float) -> int:
        """How many of the first parts must be blanked, beside `blanked`, for the decision to move at this rate."""
        usual, none = self.control.rate, 0.5 if blanked else 0.0
        beliefs = [none] + [(1 - none) / len(parts)] * len(parts)
        for _ in range(ceil(2 * (log2(len(beliefs)) + 4) / max((rate - usual) ** 2, 0.05))):
            if max(beliefs) >= sure:
                break
            splits = [abs(total - 0.5) for total in accumulate(beliefs[:-1])]
            cut = splits.index(min(splits))
            for moved in self._ask(blanked | union(parts[:cut]), 1):
                enough, too_few = (rate, usual) if moved else (1 - rate, 1 - usual)
                weights = [belief * (enough if count <= cut else too_few) for count, belief in enumerate(beliefs)]
                total = sum(weights)
                beliefs = [weight / total for weight in weights]
        return beliefs.index(max(beliefs))


def union(parts: Sequence[Passages]) -> Passages:
    return frozenset(chain.from_iterable(parts))
