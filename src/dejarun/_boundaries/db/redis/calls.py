"""Describes what a Redis client asks, and finishes what it is answered. Shared by the two kinds of client."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from inspect import isfunction
from typing import Any

from dejarun import ext
from dejarun.ext import Call, Codec, Crossing, Data, Database, Lane, Twin

Command = tuple[Sequence[Any], dict[str, Any]]  # as redis-py stacks them: the words, and options for the parser

HOLDS_A_CONNECTION = "_dejarun_holds"  # of a pipeline, which in a replay only would hold one
_UNPARSED = "_dejarun_unparsed"
_MAY_HOLD_PASSWORDS = ("AUTH", "HELLO", "MIGRATE", "ACL", "CONFIG", "SENTINEL")
_PASSWORD_SETTING = re.compile(r"requirepass|masterauth|.*-pass")
_HAS_NO_KEY = (*_MAY_HOLD_PASSWORDS, "EVAL", "EVAL_RO", "SCRIPT", "FUNCTION")
_NEVER_DECODED = ("DUMP", "FUNCTION", "INFO", "MEMORY", "PSYNC", "SYNC", "VEMB")
_LONGEST_KEY_IN_A_TITLE = 60
# The settings that change the form of a reply, with their defaults.
_FORM = {
    "decode_responses": False,
    "encoding": "utf-8",
    "encoding_errors": "strict",
    "protocol": None,
    "legacy_responses": True,
}
_KEPT = "_dejarun_kept"  # on the error of a pipeline, while the engine stores or rebuilds it


class _Redis(Database):
    def edited_answers(self, request: Data, value: Any, recorded: Data) -> list[tuple[str, Data]]:
        count = len(request["commands"])
        if request["op"] in ("pipeline", "transaction") and not (isinstance(value, list) and len(value) == count):
            raise ValueError(f"give a list with one reply for each of its {count} commands")
        return [("result", REPLY.dump(value if "decode_responses" in request.get("replies", ()) else _encoded(value)))]


_KIND = _Redis()


def _encoded(value: Any) -> Any:
    """A value as a client that does not decode would give it."""
    if isinstance(value, dict):
        return {_encoded(key): _encoded(item) for key, item in value.items()}
    return [*map(_encoded, value)] if isinstance(value, list) else value.encode() if isinstance(value, str) else value


def _load(data: Data) -> Any:
    return data["rows"] if "rows" in data else ext.values.load(data["reply"])  # the tape of an older fork has `rows`


REPLY: Codec[Any] = Codec(lambda reply: {"reply": ext.values.dump(reply)}, _load)
# hiredis pushes a list of a native class of its own.
MESSAGE: Codec[Any] = Codec(lambda reply: REPLY.dump(list(reply) if isinstance(reply, list) else reply), _load)
NO_REPLY: Codec[Any] = Codec(lambda _: None, lambda _: None)


def begin(lane: Lane, client: Any, op: str, commands: Sequence[Command], **more: Data) -> Crossing:
    """Start a step. `op` is `command`, `pipeline`, `transaction`, or `receive` for a subscriber's wait."""
    settings = _settings(client)
    lines = [_line(lane, settings, words) for words, _ in commands]
    request: dict[str, Data] = {"database": _database(client), "op": op, "commands": lines, **more}
    form = {name: str(settings[name]) for name, usual in _FORM.items() if settings.get(name, usual) != usual}
    for at, (_, options) in enumerate(commands):
        if options.get("groups"):
            form[f"groups {at}"] = str(options["groups"])
        if "NEVER_DECODE" in options and "decode_responses" in form and not _is_never_decoded(lines[at]):
            form[f"decoded {at}"] = "False"
        if (cast := options.get("score_cast_func", float)) is not float:
            form["scores"] = getattr(cast, "__qualname__", type(cast).__qualname__)
    if form:
        request["replies"] = form
    crossing = lane.begin(_KIND.call(_title(op, lines), request))
    if crossing.origin == "live":
        ext.require_password(settings.get("password"), request["database"])
    _check_own_parsers(lane, client, commands, crossing.origin == "live")
    return crossing


def _is_never_decoded(line: list[Data]) -> bool:
    """Whether it is redis-py that asks for bytes, and not the program."""
    return bool(line) and (line[0] in _NEVER_DECODED or "." in line[0])  # the second is a module's


def _check_own_parsers(lane: Lane, client: Any, commands: Sequence[Command], is_run: bool) -> None:
    """Report edits to the program's code that the client calls as it reads a reply. The tape holds what that made."""
    parsers = [options.get("score_cast_func") for _, options in commands]
    if hasattr(client, "response_callbacks"):  # a subscriber's `parse_response` is above the step
        parsers.append(type(client).parse_response)
    for given in filter(None, parsers):
        if ext.is_users_code(parser := getattr(given, "func", given)):
            name = getattr(parser, "__qualname__", type(parser).__qualname__)
            ext.check_hook(lane, f"parser {name}", parser, is_run=is_run)
            has_own_values = not isfunction(given) or set(given.__code__.co_freevars) - {"__class__"}
            if has_own_values and not is_run and lane.run.is_edited():
                lane.run.drift(
                    "unused",
                    name,
                    f"{name} parsed a Redis reply and does not run in a replay, so an edit to it cannot be seen",
                )


def housekeeping(client: Any, op: str) -> Call:
    return _KIND.call(op, {"database": _database(client), "op": op}, numbered=False, optional=True)


def _settings(client: Any) -> dict[str, Any]:
    return getattr(getattr(client, "connection_pool", client), "connection_kwargs", {})


def _database(client: Any) -> str:
    pool, settings = getattr(client, "connection_pool", client), _settings(client)
    place = getattr(pool, "service_name", None) or settings.get("path")  # Sentinel's pools have no fixed host
    place = place or f"{settings.get('host', 'localhost')}:{settings.get('port', 6379)}"
    return f"redis://{place}/{settings.get('db', 0)}"


def _text(word: object) -> str:
    return word.decode(errors="backslashreplace") if isinstance(word, bytes) else str(word)


def _word(word: object) -> Data:
    """A word as Redis sees it, to which 1, "1" and b"1" are the same."""
    if isinstance(word, str):
        return str.__str__(word)
    if isinstance(word, bytes | bytearray | memoryview):
        return bytes(word)
    if isinstance(word, int | float) and not isinstance(word, bool):
        return repr(word)
    return {"invalid": type(word).__qualname__}  # the client is about to refuse it


def _line(lane: Lane, settings: dict[str, Any], words: Sequence[Any]) -> list[Data]:
    line: list[Data] = [*_text(_word(words[0])).upper().split(), *map(_word, words[1:])] if words else []
    if line and line[0] in _MAY_HOLD_PASSWORDS:
        ext.learn_password(lane, settings.get("password"))  # a reply may hold it
        for at in _passwords([_text(word).lower() for word in line]):
            ext.learn_password(lane, _text(line[at]).lstrip("<>#!"))
            line[at] = "REDACTED"
    return line


def _passwords(words: list[str]) -> list[int]:
    """The places of the passwords in a command."""

    def is_password(at: int) -> bool:
        match words[0]:
            case "auth":
                return at == len(words) - 1
            case "hello":
                return at > 2 and words[at - 2] == "auth"
            case "migrate":
                return at > 6 and (words[at - 1] == "auth" or words[at - 2] == "auth2")
            case "acl":
                return words[1] == "setuser" and words[at].startswith(("<", ">", "#", "!"))
        return "set" in words[1:3] and _PASSWORD_SETTING.fullmatch(words[at - 1]) is not None

    return [at for at in range(1, len(words)) if is_password(at)]


def _title(op: str, lines: list[list[Data]]) -> str:
    if op != "command" or not lines[0]:
        return " ".join([op, *dict.fromkeys(line[0] for line in lines if line)])
    name, *rest = lines[0]
    keys = [] if name in _HAS_NO_KEY else rest[2:3] if name.startswith("EVALSHA") else rest[:1]
    # A key is never cut short: half a secret would not be known for one.
    return " ".join([name, *(_text(key) for key in keys if len(key) <= _LONGEST_KEY_IN_A_TITLE)])


class _OwnCallback:
    """The program's own parser for a reply. It is code, so it runs in a replay too, on the reply as Redis gave it."""

    def __init__(self, parse: Callable[..., Any]) -> None:
        self.parse = parse

    def __call__(self, reply: Any, **options: Any) -> Any:
        return reply if options.get(_UNPARSED) else self.parse(reply, **options)


def own_callback(client: Any, command: Command) -> Callable[[Any], Any] | None:
    """What is left to do with the reply to a command that was sent `unparsed`. None if the parser is redis-py's."""
    words, options = command
    callback = client.response_callbacks.get(words[0]) if words and isinstance(words[0], str) else None
    if callback is None or "EMPTY_RESPONSE" in options or _is_stock(words[0], callback):
        return None
    if type(callback) is not _OwnCallback:
        callback = client.response_callbacks[words[0]] = _OwnCallback(callback)
    kept = {name: value for name, value in options.items() if name not in ("keys", "NEVER_DECODE", _UNPARSED)}
    return lambda reply: callback.parse(reply, **kept)


def _is_stock(name: str, callback: Any) -> bool:
    """Whether a parser is redis-py's. Some of those are builtins, such as `int`, and so may the program's be."""
    if str(getattr(callback, "__module__", "")).startswith("redis."):
        return True
    return any(table.get(name.upper()) is callback for table in _stock_tables())


@cache
def _stock_tables() -> list[dict[str, Any]]:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("redis._parsers.")]
    tables = [table for module in modules for name, table in vars(module).items() if name.startswith("_RedisCallbacks")]
    return tables or [getattr(sys.modules["redis"].Redis, "RESPONSE_CALLBACKS", {})]  # redis-py 4


def unparsed(options: dict[str, Any]) -> dict[str, Any]:
    return options | {_UNPARSED: True}


def in_fixed_order(reply: Any) -> Any:
    """Refill a set in sorted order. Its own order depends on how it was filled, which a tape does not keep."""
    return set(sorted(reply, key=repr)) if type(reply) is set else reply  # noqa: C414


def clear_pipeline(pipeline: Any) -> None:
    """Leave a pipeline as the client does at the end of a live call."""
    vars(pipeline).update(command_stack=[], scripts=set(), watching=False, explicit_transaction=False)
    vars(pipeline).pop(HOLDS_A_CONNECTION, None)


async def execute_pipeline(lane: Lane, real: Twin, pipeline: Any, raise_on_error: bool) -> Iterator[Any]:
    """Make one step of a pipeline's commands, and give their replies. It leaves the pipeline as the live call did."""
    commands: list[Command] = list(pipeline.command_stack)
    parsers = [own_callback(pipeline, command) for command in commands]
    more: dict[str, Data] = {} if raise_on_error else {"raise_on_error": False}
    if any(parsers):
        more["parsed"] = [parse is None for parse in parsers]
    is_transaction = pipeline.is_transaction if real.is_async else pipeline.transaction
    op = "transaction" if is_transaction or pipeline.explicit_transaction else "pipeline"
    crossing = begin(lane, pipeline, op, commands, **more)

    async def live() -> Any:
        pipeline.command_stack = [
            (words, unparsed(options) if parse else options)
            for (words, options), parse in zip(commands, parsers, strict=True)
        ]
        try:
            return await real(pipeline, raise_on_error)
        except Exception as error:
            if pipeline.command_stack:  # it got no connection, and may be executed again
                pipeline.command_stack, vars(error)[_KEPT] = commands, True
            raise

    is_kept = False
    try:
        replies = await real.answer(crossing, "result", live, REPLY, last=True)
    except Exception as error:
        is_kept = vars(error).pop(_KEPT, False)
        raise
    finally:
        if crossing.origin != "live" and not is_kept:
            clear_pipeline(pipeline)
        vars(pipeline).pop(HOLDS_A_CONNECTION, None)
    return (
        parse(reply) if parse and not isinstance(reply, Exception) else in_fixed_order(reply)
        for reply, parse in zip(replies, parsers, strict=False)
    )
