"""The setting `ignore`: the headers, query parameters, JSON paths and tables that a user leaves out of matching."""

import json
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any


class Ignored:
    """Attributes: `unmatched`, the rules that have not applied to anything yet."""

    def __init__(self, rules: Iterable[str] = ()) -> None:
        self.unmatched = dict.fromkeys(rules)
        self._names = [(rule, *rule.lower().rpartition(":")[::2]) for rule in rules if not rule.startswith("$")]
        paths = (rule for rule in rules if rule.startswith("$") or ":" not in rule)
        self._paths = [(rule, _pattern_of(rule if rule.startswith("$") else f"$.{rule}")) for rule in paths]

    def has(self, part: str, name: str) -> bool:
        """Whether a `header`, a `query` parameter or a `table` of this name is left out."""
        found = [rule for rule, of, glob in self._names if of in ("", part) and fnmatchcase(name.lower(), glob)]
        return self._apply(found)

    def has_table(self, name: str) -> bool:
        return self.has("table", name)

    def _apply(self, rules: list[str]) -> bool:
        for rule in rules:
            self.unmatched.pop(rule, None)
        return bool(rules)

    def left_out_of(self, value: Any, path: str = "$") -> Any:
        """A JSON value without the parts that a path names."""
        if not self._paths or not isinstance(value, dict | list):
            return value
        if isinstance(value, list):
            items = ((f"{path}[{index}]", item) for index, item in enumerate(value))
            return [None if self._has_path(at) else self.left_out_of(item, at) for at, item in items]
        fields = ((name, f"{path}.{name}") for name in value)
        return {name: self.left_out_of(value[name], at) for name, at in fields if not self._has_path(at)}

    def _has_path(self, path: str) -> bool:
        return self._apply([rule for rule, pattern in self._paths if pattern.fullmatch(path)])


def _pattern_of(path: str) -> re.Pattern[str]:
    wildcards = {"..": r".*\.", "[*]": r"\[\d+\]", "*": r"[^.\[]*"}
    return re.compile("".join(wildcards.get(part) or re.escape(part) for part in re.split(r"(\.\.|\[\*\]|\*)", path)))


def advice(present: Iterable[str], rules: list[str]) -> list[str]:
    """Lines that suggest adding some rules to the setting."""
    line = json.dumps(list(dict.fromkeys([*present, *rules])), ensure_ascii=False)
    return ["If that does not matter, put this under [tool.dejarun] in pyproject.toml:", f"  ignore = {line}"]
