"""Stored objects as plain data, for people. No type is looked up."""

import struct

from dejarun._values import Data
from dejarun._values.forms import TAG

_NUMBERS = {"f2": "e", "f4": "f", "f8": "d", "b1": "?"}
_NUMBERS |= {f"i{size}": code for size, code in zip((1, 2, 4, 8), "bhiq", strict=True)}
_NUMBERS |= {f"u{size}": code for size, code in zip((1, 2, 4, 8), "BHIQ", strict=True)}
_MAX_REPEATED = 100_000  # values; shared parts of shared parts grow exponentially when written out


def written_out(stored: Data) -> Data:
    """An object that is there twice is written twice, unless it holds itself."""
    earlier: dict[int, tuple[Data, int]] = {}
    total = repeated = 0

    def expand(data: Data) -> Data:
        nonlocal total, repeated
        start, total = total, total + 1
        if isinstance(data, list):
            return [expand(item) for item in data]
        if not isinstance(data, dict):
            return data
        number = data.get("id") if TAG in data else None
        if not isinstance(number, int):
            return {key: expand(value) for key, value in data.items()}
        if data[TAG] != "again":
            earlier.pop(number, None)
            earlier[number] = {key: expand(value) for key, value in data.items()}, total - start
        elif number in earlier and repeated + (size := earlier[number][1]) <= _MAX_REPEATED:
            total, repeated = total + size, repeated + size
        else:
            return data
        return earlier[number][0]

    try:
        return expand(stored)
    except RecursionError:
        return stored


def simplify(data: Data) -> Data:
    if isinstance(data, list):
        return [simplify(item) for item in data]
    if not isinstance(data, dict):
        return data
    match data.get(TAG):
        case "dict":
            pairs = (next(iter(item.items())) if isinstance(item, dict) else item for item in data["items"])
            return {str(simplify(key)): simplify(value) for key, value in pairs}
        case "object":
            for content in ("fields", "items", "value"):
                if content in data:
                    return simplify(data[content])
            state = simplify(data.get("state", {}))
            extra = state.get("__pydantic_extra__") or {}
            return {name: value for name, value in state.items() if not name.startswith("__")} | extra
        case "exception":
            return {"type": data["type"].rpartition(":")[2], "message": data["message"]}
        case "enum":
            return data["name"] if data["value"] is None else data["value"]
        case "datetime" | "time":
            return data["text"]
        case "timedelta":
            days, seconds, microseconds = data["items"]
            return float(days) * 86400 + seconds + microseconds / 1e6
        case "stand-in":
            return data["repr"]
        case "ref":
            return f"<{data['name']}>"
        case "again":
            return "<the same object as before>"
        case "numpy":
            return _array(data)
        case str() if "items" in data or "value" in data:
            return simplify(data["items"] if "items" in data else data["value"])
    return {key: simplify(value) for key, value in data.items()}


def _array(data: Data) -> Data:
    dtype, shape = data["dtype"], data["shape"]
    if "items" in data:
        items = simplify(data["items"])
    elif isinstance(dtype, str) and dtype[1:] in _NUMBERS and len(data["value"]) % int(dtype[2:]) == 0:
        layout = (">" if dtype[0] == ">" else "<") + _NUMBERS[dtype[1:]]
        items = [number for (number,) in struct.iter_unpack(layout, data["value"])]
    else:
        return {"dtype": simplify(dtype), "shape": shape, "bytes": data["value"]}
    if not shape:
        return items[0]
    for size in reversed(shape[1:]):
        items = [items[at : at + size] for at in range(0, len(items), size or 1)]
    return items
