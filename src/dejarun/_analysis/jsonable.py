"""A tape's data as strict JSON values."""

import json
import math
from base64 import b64encode
from datetime import UTC, datetime, timedelta

from dejarun._values import Data, values

MAX_DEPTH = 100
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def readable(stored: Data) -> Data:
    """What `values.dump` stored, as JSON."""
    return jsonable(values.plain(stored))


def jsonable(data: Data) -> Data:
    """Bytes become text, or `{base64}`. Numbers that JSON cannot hold become text."""
    if isinstance(data, bytes):
        try:
            return data.decode()
        except UnicodeDecodeError:
            return {"base64": b64encode(data).decode()}
    if isinstance(data, dict):
        return {str(key): jsonable(value) for key, value in data.items()}
    if isinstance(data, list):
        return [jsonable(item) for item in data]
    if isinstance(data, float) and not math.isfinite(data):
        return str(data)
    if isinstance(data, int) and data.bit_length() > 2000:  # Python may refuse to print it in decimal
        return hex(data)
    return data if data is None or isinstance(data, str | int | float) else repr(data)


def body(content: Data) -> Data:
    """A JSON value where it parses, else text, else `{base64}`."""
    text = jsonable(content)
    if not isinstance(text, str):
        return text
    try:
        value = json.loads(text, parse_constant=_finite, parse_float=_finite)
    except (ValueError, RecursionError):
        return text
    return value if fits(value) else text


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def fits(value: Data) -> bool:
    """Whether it is nested no deeper than the limit."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        groups = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [member for group in groups for member in group]):
            return True
    return False


def moment(microseconds: int) -> str | None:
    """ISO 8601, in UTC."""
    try:
        return (EPOCH + timedelta(microseconds=microseconds)).isoformat(timespec="microseconds")
    except OverflowError:
        return None
