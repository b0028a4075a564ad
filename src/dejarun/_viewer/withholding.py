"""Takes system prompts and source code out of an export, wherever they turn up, and leaves a mark in their place."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from dejarun._providers.parts import Json, mapping

PROMPT, SOURCE, BODY = "[system prompt withheld]", "[source withheld]", "[withheld: it may hold a system prompt]"
_ROLES = ("system", "developer")
_FIELDS = ("system", "instructions", "system_instruction", "systemInstruction", "system_prompt", "preamble")
# An escape is no word. In scripts that have no spaces, each character is one.
_WORD = re.compile(r"\\+[nrt]|(\\u[0-9a-f]{4}|[\u0e00-\u0eff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+)")
_RUN = 6  # words in a row that show a passage to be a prompt's
_TRACEBACK_LINE = re.compile(r'(File "[^"\n]*", line \d+[^\n]*\n)(?: {4}[^\n]*\n)+')


def withhold(data: Json) -> Json:
    """`data` is an export without raw bytes."""
    pack, outline = data["pack"], data["outline"]
    passages = _Passages()
    for text in _prompts([pack["pool"], [step.get("other") for step in pack["steps"]]]):
        passages.learn(text)
    for row, step in zip(outline["steps"], pack["steps"], strict=True):
        step["source"], other = None, step.get("other")
        if other and row["kind"] == "file":
            if re.search(r"\.py[iw]?$", row["title"]):
                step["other"] = {"request": row["title"], "sent": None, "response": SOURCE}
            elif passages.clean(other) != other:  # the rest of a template is the prompt's too
                step["other"] = {"request": row["title"], "sent": None, "response": PROMPT}
        elif other and row["kind"] == "http" and step["warning"]:
            other["request"], other["response"] = other["request"] | {"body": BODY}, BODY
    outline["command"] = re.sub(r"(?s)(^\S*python\S*(?: -\w+)*? -\w*c) .*", rf"\1 {SOURCE}", outline["command"])
    cleaned: Json = passages.clean(data)
    return cleaned | {"withheld": True}


def _prompts(value: Any, is_prompt: bool = False) -> Iterator[str]:
    if isinstance(value, str):
        if is_prompt:
            yield value
    elif isinstance(value, list):
        for item in value:
            yield from _prompts(item, is_prompt)
    elif isinstance(value, dict):
        body = mapping(value.get("body")) if value.get("method") == "POST" else {}  # of a provider that we cannot read
        yield from _prompts([body.get(field) for field in _FIELDS], True)
        for key, item in value.items():
            if key not in ("role", "type"):
                yield from _prompts(item, is_prompt or (value.get("role") in _ROLES and key == "content"))


def _words(text: str) -> list[re.Match[str]]:
    return [found for found in _WORD.finditer(text) if found[1]]


class _Passages:
    def __init__(self) -> None:
        self._runs: dict[int, set[tuple[str, ...]]] = {}  # by length, as a prompt may be shorter than a run

    def learn(self, prompt: str) -> None:
        for form in {prompt, json.dumps(prompt)}:
            if words := [found[1] for found in _words(form)]:
                size = min(len(words), _RUN)
                runs = zip(*(words[shift:] for shift in range(size)), strict=False)
                self._runs.setdefault(size, set()).update(runs if len(prompt) >= 8 else ())

    def clean(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(_TRACEBACK_LINE.sub(rf"\1    {SOURCE}\n", value))
        if isinstance(value, list):
            return [self.clean(item) for item in value]
        if isinstance(value, dict):
            if value.get("role") in _ROLES and "content" in value:
                return {"role": value["role"], "content": PROMPT}
            return {key: self.clean(item) for key, item in value.items()}
        return value

    def _text(self, text: str) -> str:
        found = _words(text)
        words = [each[1] for each in found]
        spans = sorted(
            (at, at + size)
            for size, runs in self._runs.items()
            for at, run in enumerate(zip(*(words[shift:] for shift in range(size)), strict=False))
            if run in runs
        )
        pieces, kept_from, covered = [], 0, -1
        for start, end in spans:
            if start > covered:
                pieces += [text[kept_from : found[start].start()], PROMPT]
            covered = max(covered, end)
            kept_from = found[covered - 1].end()
        return "".join([*pieces, text[kept_from:]])
