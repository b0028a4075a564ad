"""Follows a tape's database transactions, to tell which writes lasted.

A tape does not name the connection of a statement. Each answer says whether its connection is in a transaction, and
statements are grouped by database and lane. Where two connections of one lane end differently, the fate is unknown.
SQLite lets only one connection write, and its requests say if their connection was idle, so its fates are known.
"""

import re
from dataclasses import dataclass, field

from dejarun._analysis import Step, Tape
from dejarun._analysis.effects import fates
from dejarun._analysis.effects.fates import DONE, Fate
from dejarun._analysis.writing import tries_to_write
from dejarun._kinds.stores import sql
from dejarun._providers.parts import Json, listed, mapping, string
from dejarun._tape.header import is_request

_ROLLED_BACK = Fate("undone", "It was rolled back.")
_NEVER_COMMITTED = Fate("undone", "It was never committed.")
_LEFT_OPEN = Fate("unknown", "Its transaction was still open when the tape ended.")
_TANGLED = Fate("unknown", "Several connections were open, and the tape does not show which one committed.")
_STEERING = re.compile(
    r"(?i)\s*(?:(?P<back_to>rollback(?:\s+(?:work|transaction))?\s+to)|(?P<savepoint>savepoint)|(?P<release>release)"
    r"|(?P<commit>commit|end)|(?P<rollback>rollback|abort)|(?P<begin>begin|start\s+transaction))"
    r"(?:transaction)?\b"
)
_ROLLS_BACK_ON_ERROR = re.compile(r"(?i)\s*(insert|update)\s+or\s+rollback\b")
_IN_TRANSACTION, _ABORTED = 2, 3  # libpq's statuses


@dataclass
class _Transaction:
    writes: list[Step] = field(default_factory=list)
    savepoints: list[tuple[str, int]] = field(default_factory=list)  # each with the number of writes before it
    others: int = 0  # connections that were opened meanwhile, and have not ended a transaction yet
    is_postgres: bool = False  # where an error aborts it, so that its commit is a rollback
    is_aborted: bool = False
    is_other_speaking: bool = False  # the latest statement came from a connection that is in no transaction
    changes: int = 0  # SQLite's count of the rows that the connection has changed


def of_writes(tape: Tape) -> dict[Step, Fate]:
    """The fate of each write that succeeded inside a transaction."""
    follower = _Follower()
    steps = (step for step in (*tape.steps, *tape.housekeeping) if is_of_a_database(step) and not step.in_child)
    for step in sorted(steps, key=lambda step: step.id or 0):
        follower.see(step)
    # A request or a block may leave its connection to code that is not on the tape.
    has_exited = tape.complete and not is_request(tape.header) and not tape.header.get("block")
    for transaction in follower.open.values():
        follower.settle(transaction.writes, _NEVER_COMMITTED if has_exited else _LEFT_OPEN)
    return follower.fates


def is_of_a_database(step: Step) -> bool:
    return step.kind == "db" or (step.kind == "socket" and step._begin.request.get("extra", {}).get("what") == "db")


def statement(step: Step) -> str:
    """Its SQL, or else the name of its operation."""
    request = step._begin.request
    sent = next(iter(listed(request.get("send"))), None)
    if request.get("protocol") == "mysql":
        return string(mapping(sent).get("sql", sent)) or step.name
    return string(request.get("sql") or request.get("op")) or step.name.removeprefix(f"{request.get('protocol')} ")


def only_steers(step: Step) -> bool:
    """Whether a step only begins or ends a transaction, or a part of one."""
    text = statement(step)
    return is_of_a_database(step) and bool(_STEERING.match(text)) and ";" not in text.strip().rstrip(";")


class _Follower:
    def __init__(self) -> None:
        self.fates: dict[Step, Fate] = {}
        self.open: dict[tuple[str, int], _Transaction] = {}
        self._waits_for_commit: set[str] = set()  # the servers that were told not to commit each statement
        self._has_just_ended: set[int] = set()  # lanes

    def settle(self, writes: list[Step], fate: Fate) -> None:
        for write in writes:
            self.fates[write] = fate if self.fates.get(write, fate).state == fate.state else _TANGLED

    def see(self, step: Step) -> None:
        request, text = step._begin.request, statement(step)
        steering = _STEERING.match(text) if only_steers(step) else None
        verb = steering and steering.lastgroup
        key = self._key(step, bool(verb) and verb != "begin")
        has_just_ended = step.lane in self._has_just_ended
        self._has_just_ended.discard(step.lane)
        if request.get("op") in ("connect", "acquire", "close"):
            if key in self.open and not (text == "close" and has_just_ended):
                self._count_connection(key, step)
        elif verb in ("commit", "rollback"):
            self._has_just_ended.add(step.lane)
            self._end(key, step, verb)
        elif verb in ("savepoint", "release", "back_to"):
            self._mark(key, step, verb, re.findall(r"\w+", text)[-1].lower())
        else:
            self._run(key, step, is_a_begin=verb == "begin")

    def _key(self, step: Step, may_have_moved: bool) -> tuple[str, int]:
        """A connection can pass from lane to lane, as when each of its calls is a job of a pool."""
        request = step._begin.request
        key = string(request.get("address") or request.get("database")), step.lane
        same = [other for other in self.open if other[0] == key[0] or (not key[0] and other[1] == key[1])]
        is_movable = may_have_moved and step.n is not None
        return same[0] if key not in self.open and len(same) == 1 and (is_movable or not key[0]) else key

    def _count_connection(self, key: tuple[str, int], step: Step) -> None:
        transaction = self.open[key]
        if step._begin.request["op"] != "close":
            transaction.others += bool(_head(step))  # SQLite's has no answer, and lets only one connection write
        elif transaction.others and transaction.is_other_speaking:
            transaction.others -= 1
        else:
            self._finish(key, _NEVER_COMMITTED)

    def _finish(self, key: tuple[str, int], fate: Fate) -> None:
        transaction = self.open[key]
        self.settle(transaction.writes, fate)
        if transaction.others:
            transaction.others -= 1
        else:
            del self.open[key]

    def _end(self, key: tuple[str, int], step: Step, verb: str) -> None:
        is_routine = step.n is None and step.kind == "db" and "by_setting" not in step._begin.request
        had_none_to_end = _was_idle(step) or is_routine
        if key not in self.open or had_none_to_end:
            return
        if verb == "rollback" or self.open[key].is_aborted:
            return self._finish(key, _ROLLED_BACK)
        state = fates.of_a_write(step).state
        if state == "failed" and "locked" in str(step.error):  # SQLite keeps the transaction for another try
            return
        outcomes = {"done": DONE, "failed": Fate("undone", "Its commit failed.")}
        self._finish(key, outcomes.get(state, Fate("unknown", "Its commit was sent, and no answer was seen.")))

    def _mark(self, key: tuple[str, int], step: Step, verb: str, name: str) -> None:
        transaction = self.open.setdefault(key, _Transaction())
        names = [each for each, _ in transaction.savepoints]
        if verb == "savepoint":
            transaction.savepoints.append((name, len(transaction.writes)))
        elif name in names and not step.error:
            place = len(names) - 1 - names[::-1].index(name)
            if verb == "back_to":
                kept = transaction.savepoints[place][1]
                self.settle(transaction.writes[kept:], _ROLLED_BACK)
                transaction.writes, transaction.is_aborted = transaction.writes[:kept], False
            del transaction.savepoints[place + (verb == "back_to") :]
        if _head(step).get("in_transaction") is False:  # in SQLite, to release the outermost one is to commit
            self._finish(key, DONE)

    def _run(self, key: tuple[str, int], step: Step, is_a_begin: bool) -> None:
        head, transaction = _head(step), self.open.get(key)
        is_written = tries_to_write(step) and not is_a_begin and fates.of_a_write(step).state == "done"
        if step._begin.request.get("op") == "executescript" and (fate := _of_a_script(step)):
            self.fates[step], is_written = fate, False
        if transaction and (step.error or mapping(step.response if step.kind == "socket" else None).get("error")):
            transaction.is_aborted |= transaction.is_postgres and not transaction.others
            if _ROLLS_BACK_ON_ERROR.match(statement(step)) and "IntegrityError" in str(step.error):
                self._finish(key, _ROLLED_BACK)
            return
        if transaction and "total_changes" in head:
            if step._begin.request["op"] == "executescript":  # which commits first
                self._finish(key, DONE)
            elif is_written and _is_of_another_connection(step, head, transaction):
                self._finish(key, _NEVER_COMMITTED)  # it could write, so the one before it was closed
        if not self._is_in_transaction(key, step, head, is_a_begin):
            if transaction:
                transaction.is_other_speaking = True
            return
        transaction = self.open.setdefault(key, _Transaction())
        transaction.is_other_speaking, transaction.changes = False, head.get("total_changes", 0)
        transaction.is_postgres = "connection" in head or step._begin.request.get("protocol") == "postgresql"
        transaction.writes += [step] * is_written

    def _is_in_transaction(self, key: tuple[str, int], step: Step, head: Json, is_a_begin: bool) -> bool:
        if step.kind == "db":
            status = mapping(head.get("connection")).get("transaction")
            return bool(head.get("in_transaction")) or status in (_IN_TRANSACTION, _ABORTED)
        sent = step._begin.request.get("send")
        if step._begin.request.get("protocol") == "mongodb":
            return mapping(sent).get("autocommit") is False
        if setting := re.match(r"(?i)set autocommit\s*=\s*(\w+)", statement(step)):
            is_off = setting[1].lower() in ("0", "off", "false")
            (self._waits_for_commit.add if is_off else self._waits_for_commit.discard)(key[0])
            return False
        if step._begin.request.get("protocol") == "mysql" and re.match(
            r"(?i)\s*(create|alter|drop)\b", statement(step)
        ):
            if key in self.open:
                self._finish(key, DONE)  # MySQL commits around these
            return False
        return is_a_begin or key in self.open or key[0] in self._waits_for_commit


def _was_idle(step: Step) -> bool:
    """Whether a step's SQLite connection was in no transaction before it."""
    return bool(mapping(step._begin.request.get("extra")).get("idle"))


def _is_of_another_connection(write: Step, head: Json, transaction: _Transaction) -> bool:
    rows = max(head.get("rowcount") or 0, 0)
    return bool((_was_idle(write) and rows > 0) or head["total_changes"] < transaction.changes + rows)


def _of_a_script(step: Step) -> Fate | None:
    """The fate of an SQLite script that ran to its end, if it rolled back some of its own work."""
    found = (_STEERING.match(each) for each in sql.statements(statement(step)))
    verbs = [steering and steering.lastgroup for steering in found]
    if step.error or "rollback" not in verbs:
        return None
    is_all_undone = (verbs[0], verbs[-1]) == ("begin", "rollback") and not any(verbs[1:-1])
    return _ROLLED_BACK if is_all_undone else Fate("unknown", "It rolled back a part of its own work.")


def _head(step: Step) -> Json:
    """A driver's first answer, with the connection's state as its last answer gives it."""
    answers = [answer.value for answer in step._answers if isinstance(answer.value, dict)] if step.kind == "db" else []
    return {name: value for answer in answers for name, value in answer.items() if name != "rows"}
