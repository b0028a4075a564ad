"""Sorts decisions into conversations, and pairs the conversations of two runs.

Lanes alone cannot do it: some frameworks start one for each turn, and imported traces may have none.
"""

import json
import re
from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from dejarun._analysis.diff.data import canonical
from dejarun._analysis.diff.turns import Turn
from dejarun._redaction.resent import Recent
from dejarun._values import Data

_LONG_BODY = 8192  # beyond this, a prompt that only extends an earlier one is not parsed
_MOST_COMPARISONS = 40_000


@dataclass(eq=False)
class Thread:
    """One conversation.

    Attributes:
        system: Its first system prompt.
        task: The rest of its first prompt.
        concurrent: Its place among the others is an accident of timing.
    """

    system: str
    task: str
    turns: list[Turn] = field(default_factory=list)
    concurrent: bool = False

    @property
    def opening(self) -> tuple[str, str]:
        return self.system, self.task

    @property
    def decisions(self) -> Hashable:
        return tuple(turn.item.key for turn in self.turns)


def threads(turns: list[Turn]) -> list[Thread]:
    found: list[Thread] = []
    waiting: dict[str, list[Thread]] = {}  # by the mark of their latest reply
    by_opening: dict[tuple[str, str], Thread] = {}
    bodies: Recent[tuple[Thread, Turn]] = Recent()
    for turn in turns:
        body = turn.step._posted()
        overlap = bodies.closest(body) if len(body) > _LONG_BODY else None
        if overlap and _extends(body[overlap.prefix :], overlap.base, overlap.prefix + overlap.suffix, *overlap.note):
            thread = overlap.note[0]
        else:
            messages = turn.step.messages
            fresh = _start(messages)
            replies = [message for message in messages if message.get("role") == "assistant"]
            rivals = waiting.get(_mark(replies[-1]), []) if replies else []
            alike = [t for t in rivals if t.opening == fresh.opening] or [t for t in rivals if t.task == fresh.task]
            if candidates := alike or rivals:
                thread = next((t for t in candidates if t.turns[-1].step.lane == turn.step.lane), candidates[0])
            elif (known := by_opening.get(fresh.opening)) and len(replies) > _replies(known.turns[0]):
                thread = known  # the program rewrote the reply before it sent it back
            else:
                found.append(thread := fresh)
        if thread.turns:
            waiting[_mark(thread.turns[-1].step.reply_message)].remove(thread)
        thread.turns.append(turn)
        waiting.setdefault(_mark(turn.step.reply_message), []).append(thread)
        by_opening[thread.opening] = thread
        if len(body) > _LONG_BODY:
            bodies.add(body, (thread, turn), overlap)
    _mark_concurrent(found)
    return found


def _extends(added: bytes, base: bytes, kept: int, thread: Thread, turn: Turn) -> bool:
    """Whether a request is the conversation's latest one, with its reply and more put in."""
    sign = next((call["id"] for call in turn.step.tool_calls), turn.step.text[:24]) or ""
    quoted = (json.dumps(sign, ensure_ascii=escape)[1:-1].encode(errors="replace") for escape in (True, False))
    return kept == len(base) and thread.turns[-1] is turn and len(thread.turns) > 2 and any(q in added for q in quoted)


def _replies(turn: Turn) -> int:
    return sum(message.get("role") == "assistant" for message in turn.step.messages)


def _start(messages: list[dict[str, Data]]) -> Thread:
    system, task = [], []
    for message in messages:
        if message.get("role") in ("assistant", "tool"):
            break
        if message.get("role") == "system":
            system.append(str(message.get("content")))
        else:
            task.append(f"{message.get('content')} {canonical(message.get('attachments') or [])}")
    return Thread("\n".join(system), "\n".join(task))


def _mark(reply: dict[str, Data]) -> str:
    calls = [[call.get("name"), call.get("arguments")] for call in reply.get("tool_calls") or ()]
    return canonical(calls) if calls else str(reply.get("content")).strip()


def _mark_concurrent(found: list[Thread]) -> None:
    lanes = Counter(thread.turns[0].step.lane for thread in found)
    longest: Thread | None = None
    until = ""
    for thread in found:
        first, last = thread.turns[0].step, thread.turns[-1].step
        thread.concurrent = len(found) > 1 and (first.inside is not None or lanes[first.lane] == 1)
        if longest and (first.started or "") < until:
            thread.concurrent = longest.concurrent = True
        if (last.ended or "") > until:
            longest, until = thread, last.ended or ""


def paired(a: list[Thread], b: list[Thread]) -> list[tuple[list[Turn], list[Turn]]]:
    """The sequences to line up. Conversations that follow one another, and have no clear counterpart, make one."""
    pairs: list[tuple[list[Turn], list[Turn]]] = []
    left, right = dict.fromkeys(a), dict.fromkeys(b)

    def take(x: Thread, y: Thread) -> None:
        del left[x], right[y]
        pairs.append((x.turns, y.turns))

    def match(key: Callable[[Thread], Hashable], sole: Callable[[Thread], Hashable] | None, concurrent: bool) -> None:
        """Pair by `key` those that are concurrent, if asked, and those whose `sole` is their own in both runs."""
        counts = Counter(map(sole, a)) | Counter(map(sole, b)) if sole else Counter()

        def is_free(thread: Thread) -> bool:
            return (concurrent and thread.concurrent) or (sole is not None and counts[sole(thread)] == 1)

        queues: dict[Hashable, deque[Thread]] = {}
        for y in right:
            queues.setdefault(key(y), deque()).append(y)
        for x in list(left):
            if y_ := next((y for y in queues.get(key(x), ()) if is_free(x) or is_free(y)), None):
                queues[key(x)].remove(y_)
                take(x, y_)

    match(lambda t: (t.opening, t.decisions), None, True)
    match(lambda t: t.opening, lambda t: t.opening, True)
    match(lambda t: t.task, lambda t: t.task, False)
    match(lambda t: t.system, lambda t: t.system, False)
    xs, ys = ([thread for thread in side if thread.concurrent] for side in (left, right))
    if len(xs) * len(ys) > _MOST_COMPARISONS:
        match(lambda t: t.decisions, None, True)
    else:
        for x, y in _by_likeness(xs, ys):
            if x in left and y in right:
                take(x, y)
    rest = [
        sorted((turn for t in side for turn in t.turns), key=lambda turn: turn.step.n or 0) for side in (left, right)
    ]
    return [*pairs, (rest[0], rest[1])]


def _by_likeness(xs: list[Thread], ys: list[Thread]) -> list[tuple[Thread, Thread]]:
    """Every pair, the most alike first. Words that all the openings hold, or only one run's, tell nothing."""
    if not xs or not ys:
        return []
    words = {thread: set(re.findall(r"\w+", " ".join(thread.opening).lower())) for thread in (*xs, *ys)}
    telling = set().union(*(words[x] for x in xs)) & set().union(*(words[y] for y in ys))
    telling -= set.intersection(*words.values())
    words = {thread: own & telling for thread, own in words.items()}
    decisions = {thread: hash(thread.decisions) for thread in words}

    def likeness(pair: tuple[Thread, Thread]) -> float:
        x, y = pair
        return len(words[x] & words[y]) / (len(words[x] | words[y]) or 1) + 0.3 * (decisions[x] == decisions[y])

    return sorted(((x, y) for x in xs for y in ys), key=likeness, reverse=True)
