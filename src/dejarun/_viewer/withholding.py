"""Builds an export for a customer, with no system prompt, source code, host, command or SQL, out of what is allowed.

`_Page` names every field that is copied, and what it must be to stay. Anything else is left out, or becomes a mark.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from dejarun._analysis import Tape
from dejarun._providers.parts import Json, mapping
from dejarun._tape.records import Answer, Begin
from dejarun._viewer import machinery

PROMPT, WITHHELD = "[system prompt withheld]", "[withheld]"
_ROLES = ("system", "developer")
_FIELDS = ("system", "instructions", "system_instruction", "systemInstruction", "system_prompt", "preamble")
# An escape is no word. In scripts that have no spaces, each character is one.
_WORD = re.compile(r"\\+[nrt]|(\\u[0-9a-f]{4}|[\u0e00-\u0eff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+)")
_RUN = 6  # words in a row that show a passage to be a quotation
_NAME = re.compile(r"[\w.:/@+~%…-]{0,200}")
# Words and a sentence's punctuation, with no operator, escape or bracket that code needs.
_PROSE = re.compile(r"""(?:[\w\s.,:;!?'"%&@#*+/$~)-]|(?<![\w)])\(|[^\x00-\x7f])*+""")
_STATEMENT = re.compile(
    r"""(?m)^\s*(?:\d+\W+)?(?:(?:def|class|import|return|raise|assert|yield|elif|except|async|await|lambda)\b"""
    r"""|from \S+ import|(?:if|for|while|with|try|else)\b.*:$|File ".*", line \d|Traceback \(|#!|//|/\*)"""
    r"""|\"{3}|'{3}|;$|[\w+/]{60}"""
)
_SOURCE_FILE = re.compile(r"\.(?:py[iwx]?|ipynb|[cm]?[jt]sx?|go|rs|java|rb|c|cc|cpp|h|sh|sql)\b")
_LONGEST_RESULT = 200  # characters, of each text in a tool's result
_NUMBERS = (int, float, bool, type(None))
# What stands for the title of a step that is neither a model's nor a tool's.
_PLAIN_TITLES = {
    "http": "A request to a service",
    "socket": "A message to a service",
    "email": "An email",
    "db": "Work in a database",
    "file": "Work on a file",
    "process": "Another program",
    "model": "The provider's own tools",
    "input": "Input",
    "note": "A note",
}
_OTHER_TITLE = "A step of the program"


def withhold(data: Json, tape: Tape) -> Json:
    """`data` is the tape's export, without raw bytes."""
    return _Page(data, tape).build()


def _reading(tape: Tape) -> tuple[set[int | None], list[str]]:
    """The steps that opened a file or ran a command, and the source that the run read. Neither need be a step."""
    outer: set[int | None] = set()
    sources: dict[int, list[bytes]] = {}
    for record in tape._recording.records:
        if type(record) is Begin and record.kind in ("file", "process"):
            outer.add(record.inside)
            if _SOURCE_FILE.search(record.name):
                sources[record.id] = []
        elif type(record) is Answer and record.id in sources:
            pieces = record.value.values() if isinstance(record.value, dict) else [record.value]
            sources[record.id] += (piece for piece in pieces if isinstance(piece, bytes))
    for step in reversed(tape.steps):
        if step.id in outer:
            outer.add(step._begin.inside)
    texts = [b"".join(pieces).decode(errors="replace") for pieces in sources.values()]
    return {step.n for step in tape.steps if step.id in outer and not step.derived}, texts


def _is_prose(text: str) -> bool:
    return _PROSE.fullmatch(text) is not None and _STATEMENT.search(text) is None


def _parsed(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _strings(value: Any) -> Iterator[str]:
    """Every text in a value, with its keys, and those inside JSON."""
    value = _parsed(value)
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _strings(item)


def _is_plain_result(value: Any) -> bool:
    """Numbers and short phrases. One text that is more may be a file, and the others its lines."""
    texts = list(_strings(value))
    return all(len(text) <= _LONGEST_RESULT and "\n" not in text and _is_prose(text) for text in texts) and not any(
        _SOURCE_FILE.search(text) or text.lstrip().startswith("#") for text in texts
    )


def _names_source(value: Any) -> bool:
    return any(map(_SOURCE_FILE.search, _strings(value)))


def _numbers(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_numbers, value))
    if isinstance(value, dict):
        return {key: _numbers(item) for key, item in value.items() if _NAME.fullmatch(key)}
    return value if isinstance(value, _NUMBERS) else None


def _copy(source: Json, fields: dict[str, Callable[[Any], Any]]) -> Json:
    """The fields that are named, each as its function makes it. A key may list several names."""
    allowed = ((name, allow) for names, allow in fields.items() for name in names.split())
    return {name: None if source[name] is None else allow(source[name]) for name, allow in allowed if name in source}


def _each(allow: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda items: list(map(allow, items))


def _own_words(text: str) -> str:
    """A sentence of dejarun's, which quotes nothing of the run."""
    return text if _is_prose(text) else WITHHELD


def _mark(value: Any) -> Any:
    return value if isinstance(value, _NUMBERS) or value == "" else WITHHELD


class _Page:
    def __init__(self, data: Json, tape: Tape) -> None:
        self._data, self._steps = data, data["pack"]["steps"]
        self._prompts, self._code = _Passages(PROMPT), _Passages(WITHHELD)
        self._machinery = machinery.Machinery(tape)
        self._closed: set[str] = set()  # the results of tools that read a file, or were given a source file's name
        for text in _prompts([data["pack"]["pool"], [step.get("other") for step in self._steps]]):
            self._prompts.learn(text)
        read, sources = _reading(tape)
        for text in sources:
            self._code.learn(text)
        for step in self._steps:
            tool, other = mapping(step.get("tool")), mapping(step.get("other"))
            got = [tool.get("result"), other.get("response")]
            is_source = _names_source([tool.get("arguments"), other.get("request")])
            if tool and (is_source or step["n"] in read):
                self._closed.update(_strings(tool["result"]))
            for text in _strings(got):
                if is_source or _STATEMENT.search(text):
                    self._code.learn(text)

    def build(self) -> Json:
        outline, pack = self._data["outline"], self._data["pack"]
        rows = [self._row(row, step) for row, step in zip(outline["steps"], self._steps, strict=True)]
        return {
            "outline": self._outline(outline) | {"steps": rows},
            "summary": self._summary(self._data["summary"], {row["n"]: row for row in rows}),
            "pack": {"pool": list(map(self._pooled, pack["pool"])), "steps": list(map(self._step, self._steps))},
            "withheld": True,
        }

    def _name(self, name: Any) -> str:
        is_a_name = isinstance(name, str) and _NAME.fullmatch(name)
        return self._machinery.clean(self._prompts.clean(name), WITHHELD) if is_a_name else WITHHELD

    def _text(self, text: Any) -> Any:
        """Prose stays, without what it quotes. So does JSON that holds nothing else."""
        if isinstance(text, _NUMBERS):
            return text
        if isinstance(value := _parsed(text), list | dict):
            if not all(map(_is_prose, _strings(value))):
                return WITHHELD
            cleaned = self._inside(value)
            return cleaned if value is text else text if cleaned == value else json.dumps(cleaned, ensure_ascii=False)
        if not _is_prose(text) or (len(text) >= _RUN * 2 and text in self._closed):
            return WITHHELD
        return self._machinery.clean(self._code.clean(self._prompts.clean(text)), WITHHELD)

    def _inside(self, value: list[Any] | Json) -> Any:
        if isinstance(value, list):
            return list(map(self._text, value))
        if value.get("role") in _ROLES:
            return {"role": value["role"], "content": PROMPT}
        return {self._text(key): self._named(key, item) for key, item in value.items()}

    def _named(self, name: str, value: Any) -> Any:
        return _mark(value) if machinery.ARGUMENT.search(name) else self._text(value)

    def _result(self, value: Any) -> Any:
        is_open = _is_plain_result(value) and self._closed.isdisjoint(_strings(value))
        return self._text(value) if is_open else WITHHELD

    def _arguments(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._name(name): self._named(name, item) for name, item in value.items()}
        return self._text(value)

    def _problem(self, text: str) -> str:
        """An error's type, or a status. Its message may quote anything."""
        known = re.match(r"status \d+$|sent, and no answer was seen$|[\w.]+(?:Error|Exception)\b", text)
        return WITHHELD if known is None else text if known[0] == text else f"{known[0]}: {WITHHELD}"

    def _outline(self, outline: Json) -> Json:
        def fold(found: Json) -> Json:
            return _copy(found, {"first last": _numbers, "text": _own_words})

        def ending(text: str) -> str:
            head, colon, _ = text.partition(":")
            return f"{self._text(head)}{colon and ': ' + WITHHELD}"

        return _copy(
            outline,
            {
                "id started parent": self._name,
                "name": self._text,
                "flags": _mark,
                "command": lambda _: "",
                "lanes": lambda _: {},
                "folds": _each(fold),
                "labels": self._arguments,
                "imported complete failed seconds opens": _numbers,
                "ending": ending,
                "divergence": _mark,
            },
        )

    def _row(self, row: Json, step: Json) -> Json:
        """Its brief is made again from what is allowed, since a text that was cut short cannot be judged."""
        first, *rest = row["title"].split() or [""]
        title = " ".join([self._name(first), *[WITHHELD] * bool(rest)])
        title = title if row["kind"] in ("model", "tool") else _PLAIN_TITLES.get(row["kind"], _OTHER_TITLE)
        brief = row["brief"] if row["kind"] == "http" and row["brief"].isdecimal() else ""
        if "model" in step:
            reply = self._message(step["model"]["reply"] or {})
            calls = ", ".join(call["name"] for call in reply.get("tool_calls") or ())
            brief = f"calls {calls}" if calls else reply.get("content")
        elif "tool" in step:
            brief = _signature(self._arguments(step["tool"]["arguments"]))
        brief = " ".join(brief.split())[:_LONGEST_RESULT] if isinstance(brief, str) else ""
        return {"title": title, "brief": brief, "lane": 0, "finished": None} | _copy(
            row,
            {
                "n inside start seconds retry_of derived ran hosted tokens usd": _numbers,
                "kind origin": self._name,
                "problem": self._problem,
            },
        )

    def _summary(self, summary: Json, rows: dict[int, Json]) -> Json:
        def effect(found: Json) -> Json:
            text = _PLAIN_TITLES.get(found["kind"], _OTHER_TITLE)
            if found["kind"] == "tool":
                text = f"{rows[found['n']]['title']}({rows[found['n']]['brief']})"
            elif found["kind"] == "asked":
                text = self._name(found["text"].partition("(")[0])
            allowed = {"n": _numbers, "kind state why": _own_words, "through": _each(effect)}
            return _copy(found, allowed) | {"text": text, "result": ""}

        def said(turn: Json) -> Json:
            return _copy(turn, {"n": _numbers, "text": self._text})

        def gap(text: str) -> str:
            is_ours = text.startswith(("The recording stopped", "This is a scrubbed copy"))
            return str(self._text(text)) if is_ours else "A part of the run was not recorded."

        return _copy(
            summary,
            {
                "asked": _each(said),
                "answer": said,
                "effects bookkeeping": _each(effect),
                "bookkeeping_title remark": _own_words,
                "models": _each(self._text),
                "gaps": lambda gaps: list(dict.fromkeys(map(gap, gaps))),
                "output": _mark,
                "recorded_by commit": lambda _: None,
                "digest signer signed": str,
                "tampered": _numbers,
            },
        )

    def _pooled(self, item: Any) -> Any:
        """A message, or a tool that was offered."""
        if "role" in mapping(item):
            return self._message(item)
        return _copy(mapping(item), {"name": self._name, "description parameters": _mark})

    def _message(self, message: Json) -> Json:
        role = message.get("role")
        return _copy(
            message,
            {
                "role name": self._name,
                "content": (lambda _: PROMPT) if role in _ROLES else self._result if role == "tool" else self._text,
                "reasoning": _mark,
                "is_error": _numbers,
                "tool_calls": _each(lambda call: _copy(call, {"name": self._name, "arguments": self._arguments})),
            },
        )

    def _step(self, step: Json) -> Json:
        def setting(value: Any) -> Any:
            return self._name(value) if isinstance(value, str) and len(value) < 20 else _mark(value)

        def model(call: Json) -> Json:
            return _copy(
                call,
                {
                    "provider requested snapshot finish_reason": self._name,
                    "params": lambda params: {self._name(name): setting(value) for name, value in params.items()},
                    "params_changed": lambda pairs: {
                        self._name(name): _each(setting)(pair) for name, pair in pairs.items()
                    },
                    "messages tools dropped usage chunks base added": _numbers,
                    "reply": self._message,
                    "tools_added tools_removed": _each(self._name),
                },
            )

        return {"site": None, "source": None, "raw": None, "traceback": []} | _copy(
            step,
            {
                "n scrubbed partial": _numbers,
                "problem": self._problem,
                "warning": _mark,
                "model": model,
                "tool": lambda tool: _copy(
                    tool, {"arguments": self._arguments, "result": self._result, "asked_by": _numbers}
                ),
                "other": lambda other: _copy(other, {"request sent response": lambda _: WITHHELD}),
            },
        )


def _signature(arguments: Any) -> str:
    given = arguments.items() if isinstance(arguments, dict) else [("", arguments)]
    return ", ".join(f"{name}{name and '='}{json.dumps(value, ensure_ascii=False)}" for name, value in given)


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
    """Texts whose quotations are replaced by `mark`."""

    def __init__(self, mark: str) -> None:
        self._mark = mark
        self._runs: dict[int, set[tuple[str, ...]]] = {}  # by length, as a text may be shorter than a run

    def learn(self, text: str) -> None:
        words = [found[1] for found in _words(text)]
        if words and len(text) >= 8 and (self._mark == PROMPT or len(words) >= _RUN):
            size = min(len(words), _RUN)
            self._runs.setdefault(size, set()).update(zip(*(words[shift:] for shift in range(size)), strict=False))

    def clean(self, text: str) -> str:
        found = _words(text) if self._runs else []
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
                pieces += [text[kept_from : found[start].start()], self._mark]
            covered = max(covered, end)
            kept_from = found[covered - 1].end()
        return "".join([*pieces, text[kept_from:]])
