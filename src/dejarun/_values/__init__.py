"""The plain data that a tape holds. `values.py` turns Python objects into it, and back."""

from collections.abc import Iterator
from typing import Any

Data = Any
MAX_NESTING = 400


def texts(data: Data) -> Iterator[bytes]:
    """Each text and each run of bytes in some data, at any depth, as bytes. A dictionary's keys are left out."""
    if isinstance(data, str):
        yield data.encode("utf-8", "surrogatepass")
    elif isinstance(data, bytes):
        yield data
    elif isinstance(data, dict | list | tuple):
        for item in data.values() if isinstance(data, dict) else data:
            yield from texts(item)
