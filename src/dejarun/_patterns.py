"""Regular expressions that are compiled when first used. Most runs need few of them, and each would slow the start."""

import re
from typing import Any, AnyStr


class _Later:
    def __init__(self, source: Any, flags: int) -> None:
        self._source, self._flags = source, flags

    def __getattr__(self, name: str) -> Any:
        found = vars(self)[name] = getattr(re.compile(self._source, self._flags), name)
        return found


def lazy(source: AnyStr, flags: int = 0) -> "re.Pattern[AnyStr]":
    return _Later(source, flags)  # type: ignore[return-value]
