"""Opens the pickles and compressed data that a program stores, so that their values can be compared."""

import base64
import io
import pickletools
import re
import uuid
import zlib
from contextlib import suppress
from datetime import date, datetime
from typing import Any

_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_COMPRESSED = re.compile(rb"\x1f\x8b|x[\x01\x5e\x9c\xda]")
_IN_BASE64 = re.compile(rb"(gA[JNSW]|H4sI|eJ)[\w+/\n-]{12,}=*\s*")
_LARGEST = 64 << 20  # bytes, once decompressed
_DEEPEST = 4  # layers
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}


def opened(data: bytes, depth: int = 0) -> Any:
    """What these bytes hold, or they themselves if they are in no form that is known."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError, zlib.error):
        if _PICKLE.match(data):
            return _parsed(data)
        if depth < _DEEPEST and _COMPRESSED.match(data):
            stream = zlib.decompressobj(32 + zlib.MAX_WBITS)  # gzip or zlib
            inner = stream.decompress(data, _LARGEST)
            return opened(inner, depth + 1) if stream.eof and not stream.unused_data else data
        if depth < _DEEPEST and _IN_BASE64.fullmatch(data):
            inner = base64.urlsafe_b64decode(data)
            return data if (found := opened(inner, depth + 1)) is inner else found
    return data


def _parsed(data: bytes) -> list[Any]:
    """The values of one pickle or more, as lists and dicts. They are only parsed: nothing is imported or called."""
    found, file, repeated = [], io.BytesIO(data), 0
    while file.tell() < len(data):
        stack: list[Any] = []
        marks: list[int] = []
        memo: dict[Any, Any] = {}
        for op, argument, _ in pickletools.genops(file):
            name, taken = op.name, op.stack_before
            if name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
                # A container is compared where it first stands. To repeat it could make a cycle, or gigabytes.
                kept = "(as above)" if isinstance(stack[-1], dict | list) else stack[-1]
                memo[len(memo) if name == "MEMOIZE" else argument] = kept
            elif name in ("BINGET", "LONG_BINGET"):
                stack.append(memo[argument])
                if (repeated := repeated + len(str(stack[-1]))) > _LARGEST:
                    raise ValueError("this pickle is too large once it is spelled out")
            elif name == "MARK":
                marks.append(len(stack))
            elif taken:
                has_a_mark = pickletools.markobject in taken
                start = marks.pop() - taken.index(pickletools.markobject) if has_a_mark else len(stack) - len(taken)
                stack[start:] = [_made(name, stack[start:])] if op.stack_after or name == "STOP" else []
            elif op.stack_after:
                stack.append({} if name == "EMPTY_DICT" else [] if "EMPTY" in name else _CONSTANTS.get(name, argument))
        found.append(stack.pop())
    return found


def _made(op: str, parts: list[Any]) -> Any:
    """What one instruction makes of the values that it takes."""
    match op, parts:
        case "STOP", [value]:
            return value
        case "SETITEM" | "SETITEMS", [target, *items]:
            added = dict(zip(map(str, items[::2]), items[1::2], strict=True))
            return target | added if isinstance(target, dict) else [target, added]
        case "APPEND" | "APPENDS", [list() as target, *items]:
            return target + items
        case "ADDITEMS", [target, *items]:
            return sorted(target + items, key=str)
        case "FROZENSET", _:
            return sorted(parts, key=str)
        case "STACK_GLOBAL", [module, name]:
            return f"{module} {name}"
        case "REDUCE", ["datetime datetime", [bytes() as state, *zone]]:
            return [datetime(state).isoformat(), *zone]  # type: ignore[arg-type, call-arg]
        case "REDUCE", ["datetime date", [bytes() as state]]:
            return date(state).isoformat()  # type: ignore[arg-type, call-arg]
        case "BUILD", [["uuid UUID", _], {"int": int() as number}]:
            return str(uuid.UUID(int=number))
    return parts
