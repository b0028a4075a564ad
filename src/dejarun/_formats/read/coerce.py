"""Reads values that each tool spells in its own way."""

import json
import re
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

from dejarun._analysis.jsonable import EPOCH, fits
from dejarun._values import Data


def parsed(value: Data) -> Data:
    """The list or object that a text holds as JSON, even if encoded twice. Anything else is returned as it is."""
    inner = value
    for _ in range(3):
        if not isinstance(inner, str) or not inner.lstrip().startswith(("{", "[", '"')):
            break
        try:
            inner = json.loads(inner)
        except (ValueError, RecursionError):
            break
    return inner if isinstance(value, str) and isinstance(inner, dict | list) and fits(inner) else value


def is_cut(value: Data) -> bool:
    """Whether this is the start of a JSON list or object, without its end."""
    if not isinstance(value, str) or not re.match(r'\s*(\[\s*)?\{\s*"', value):
        return False
    try:
        json.JSONDecoder(strict=False).raw_decode(value.lstrip())
    except (ValueError, RecursionError):
        return True
    return False


def as_text(value: Data) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, str):
        return value
    return "" if value is None else json.dumps(value, ensure_ascii=False, default=as_text)


def integer(value: Data) -> int | None:
    if isinstance(value, str):
        return int(value) if re.fullmatch(r"\s*-?\d{1,30}\s*", value) else None
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    return value if type(value) is int else None


def instant(value: Data) -> int | None:
    """Microseconds since the epoch, from a date, `[seconds, nanoseconds]`, or a number whose size tells its unit."""
    if isinstance(value, list) and len(value) == 2:
        value = (integer(value[0]) or 0) * 10**9 + (integer(value[1]) or 0)
    number = value if isinstance(value, float) else integer(value)
    if number is not None:
        if not 0 < number < 1e20:
            return None
        return int(
            number // 1000 if number > 1e17 else number * (1 if number > 1e14 else 1000 if number > 1e11 else 10**6)
        )
    if not isinstance(value, str):
        return None
    for parse in (datetime.fromisoformat, parsedate_to_datetime):
        try:
            moment = parse(value)
        except ValueError:
            continue
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1)
    return None
