"""Works out what Redis gives for a text, a hash or a list after absorbed writes."""

from typing import Any

from dejarun._fork.bookkeeping.ledger import Done
from dejarun._fork.bookkeeping.scratch_sql import CannotTell
from dejarun._kinds.kind import Answers, first_result
from dejarun._kinds.stores.access import ANYWHERE, text_of
from dejarun._values import values

_EXPIRING = ("EXPIRE", "PEXPIRE", "EXPIREAT", "PERSIST")
Commands = list[list[str]]


def answers(then: list[Done], read: Done, now: list[Done]) -> Answers:
    """The answers to `read` after the calls `now`, given its recorded ones after the calls `then`."""
    if read.request["op"] != "command" or len(read.request["commands"][0]) < 2 or read.failed:
        raise CannotTell
    name, key, *rest = map(text_of, read.request["commands"][0])
    recorded = _mapped(values.load(first_result(read.answers).get("reply")), text_of)
    before, after = _writes_to(key, then), _writes_to(key, now)
    reply: Any
    if name == "GET":
        reply = _text(after)
    elif name == "HGET" and rest[0] in _fields(after):
        reply = _fields(after)[rest[0]]
    elif name == "HGETALL" and _fields(before).keys() <= _fields(after).keys():
        reply = recorded | _fields(after)
    elif name == "LRANGE":
        reply = _list(recorded, before, after, is_whole=rest == ["0", "-1"])
    else:
        raise CannotTell
    if "decode_responses" not in read.request.get("replies", ()):
        reply = _mapped(reply, lambda text: text.encode(errors="surrogateescape"))
    return [("result", {"reply": values.dump(reply)})]


def _mapped(value: Any, convert: Any) -> Any:
    if isinstance(value, dict):
        return {convert(name): convert(item) for name, item in value.items()}
    return list(map(convert, value)) if isinstance(value, list) else None if value is None else convert(value)


def _writes_to(key: str, calls: list[Done]) -> Commands:
    writes = [each for each in calls if not each.access.writes.isdisjoint((key, ANYWHERE))]
    if any(ANYWHERE in each.access.writes or each.failed for each in writes):
        raise CannotTell
    commands = (list(map(text_of, words)) for each in writes for words in each.request["commands"])
    return [words for words in commands if key in words[1:] and words[0] not in _EXPIRING]


def _text(writes: Commands) -> str:
    match writes[-1:]:
        case [["SET", _, value, *options]] if not {"NX", "XX"} & {option.upper() for option in options}:
            return value
        case [["SETEX" | "PSETEX", _, _, value]]:
            return value
    raise CannotTell


def _fields(writes: Commands) -> dict[str, str]:
    if any(words[0] not in ("HSET", "HMSET") for words in writes):
        raise CannotTell
    return {name: value for words in writes for name, value in zip(words[2::2], words[3::2], strict=False)}


def _list(recorded: list[str], before: Commands, after: Commands, is_whole: bool) -> list[str]:
    names = {words[0] for words in before + after}
    if len(pushing := names - {"LTRIM"}) != 1 or not pushing <= {"RPUSH", "LPUSH"}:
        raise CannotTell
    was, now = ([item for words in side if words[0] in pushing for item in words[2:]] for side in (before, after))
    direction = 1 if "RPUSH" in pushing else -1
    oldest_first, older = recorded[::direction], len(recorded) - len(was)
    if older < 0 or oldest_first[older:] != was or (len(now) != len(was) and ("LTRIM" in names or not is_whole)):
        raise CannotTell
    return (oldest_first[:older] + now)[::direction]
