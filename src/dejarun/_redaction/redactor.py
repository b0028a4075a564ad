"""Replaces secrets with placeholders of the same length, by name, by value and by pattern. See `docs/security.md`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any

from dejarun._patterns import lazy
from dejarun._redaction import base64_text, columns, http, resent, secret_names, tokens
from dejarun._redaction.base64_text import AMID_LINES, BREAK, PACKED_RUN
from dejarun._redaction.known_secrets import (
    PLACEHOLDERS,
    WORD,
    Edit,
    Secrets,
    Traces,
    apply,
    decodings,
    is_placeholder,
    outside,
)
from dejarun._redaction.scanner import KEY_BYTES, MAX_SECRET, MOST_HELD, Found, Scan, in_value
from dejarun._values import MAX_NESTING, Data

if TYPE_CHECKING:
    from dejarun._settings import Settings

_MARGIN = 512  # how far from a change in a resent body the name or the start of a secret is looked for
_USER_OPTIONS = ("-u", "-U", "--user", "--proxy-user")
_SECRET_STR = "_secret_value"  # where pydantic keeps what the program itself calls a secret
_SHORTEST_BASE64 = 22  # characters of an archive: the two that mark it, and 20 more
_SLACK = 2  # a placeholder's end is unsure by the letters x that follow it
# A union that is spelled out in a call is built anew each time.
_TEXT, _NUMBER, _BINARY, _SEQUENCE = (str, bytes), (int, float), (bytes, bytearray, memoryview), (list, tuple)
_SHORT, _LONGEST_HEADER = 200, 4096  # the longest text, and the longest value of a header, that are remembered
_MAX_CACHED = 4096
_MANY_ROWS, _ROWS_IN_A_PART = 32, 1024
_PLAIN_CELLS = frozenset({str, int, float, bool, type(None)})
_OPTION = lazy(rb"\n-[-uUpa]")
# How they begin: zip, gzip, bz2, xz, zstd and PDF, and zlib at each of its levels.
PACKED: tuple[bytes, ...] = (b"PK\3\4", b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd", b"%PDF-")
PACKED += (b"x\1", b"x^", b"x\x9c", b"x\xda")


def is_packed(data: bytes) -> bool:
    """Whether it begins as an archive does, or as compressed data."""
    return data.startswith(PACKED) or data.startswith(b"ustar", 257)


def neutral(text: str) -> str:
    """`text` with every placeholder made the same, so that a replay's requests can be compared with the tape's."""
    return PLACEHOLDERS.sub("REDACTED", text) if "REDA" in text else text


def placeholder_spans(data: bytes) -> list[tuple[int, int]]:
    return [found.span() for found in PLACEHOLDERS.finditer(data.decode("latin-1"))] if b"REDA" in data else []


def is_generated(text: str) -> bool:
    """Whether a machine made this value, as it does a digest, or it stands for such a one."""
    # A + in base64 that was not escaped reads as a space.
    raw = _bytes(text.replace(" ", "+") if len(text) > 10 * text.count(" ") else text)
    return WORD in raw or secret_names.looks_generated(raw, 8) or re.fullmatch(rb"[0-9a-f]{8,}", raw) is not None


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _remember(cache: dict[Any, Any], key: object, value: object) -> None:
    if len(cache) >= _MAX_CACHED:
        cache.clear()
    cache[key] = value


class Redactor:
    """Learns a run's secrets, and removes them from data. Safe to use from any thread."""

    def __init__(self, settings: Settings) -> None:
        self._secrets = Secrets()
        self.traces = Traces()
        self._patterns = [re.compile(pattern) for pattern in settings.redact]
        globs = [glob.lower().replace("-", "_") for glob in settings.redact_names]
        self._chosen = None
        if globs:
            from fnmatch import translate

            self._chosen = re.compile("|".join(map(translate, globs)))
        words = (max(re.split(r"\[.*?\]|[*?_]", glob), key=len) for glob in globs)
        self._anchors = tuple({*secret_names.ANCHORS, *(_bytes(word) for word in words if word)})
        self._of_environment: set[bytes] = set()
        self._strengths: dict[str, int] = {}
        self._clean: dict[str, object] = {}  # short texts, and the secrets that were known when they were found clean
        self._plain: dict[bytes, Scan] = {}  # short data in which nothing looks like a secret
        self._headers: dict[object, tuple[object, str | bytes]] = {}  # the secrets that were known, and the result
        self._recent: resent.Recent[tuple[int, list[Edit]]] = resent.Recent()

    def copy(self) -> Redactor:
        """One that knows what this knows now, and learns by itself from here on."""
        twin = object.__new__(Redactor)
        vars(twin).update(
            vars(self), _secrets=self._secrets.copy(), _headers={}, _recent=resent.Recent(), traces=Traces(self.traces)
        )
        return twin

    def follow(self, original: Redactor) -> None:
        """Have a copy know and learn together with its original again."""
        self._secrets, self.traces, self._recent = original._secrets, original.traces, resent.Recent()

    @property
    def mark(self) -> tuple[int, int]:
        """It changes when what was redacted before may have to be redacted again."""
        return self._secrets.serial, self.traces.splits

    def learn_stand_ins(self, table: Mapping[str, Data]) -> None:
        """Keep as secrets what a replay makes in place of generated ones. `table` is the tape's `GENERATED`."""
        for text, placeholder in table.items():
            if re.fullmatch(r"(?:[0-9a-f]{2}){8,4096}", text):
                with suppress(ValueError, TypeError):
                    self._secrets.assign(bytes.fromhex(text), bytes.fromhex(placeholder))
                self._secrets.learn(bytes.fromhex(text), lasting=True)
        self._of_environment, self._headers = self._secrets.lasting_forms(), {}

    def joined(self, text: bytes, is_one_text: bool) -> bytes:
        """Redact the joined fragments of a stream. If they may be unrelated, only known secrets are looked for."""
        if is_one_text:
            return apply(text, self._search(text, 0, len(text)))
        return apply(text, self._edits(text, [], 0, len(text), text))

    def is_secret_name(self, name: str) -> bool:
        """Whether a header, field or variable of this name may hold a secret."""
        return self._strength(name) != secret_names.NO

    def mentions_secret(self, text: str) -> bool:
        """Whether such a name may be somewhere in a text. It is quick, and errs towards yes."""
        lowered = _bytes(text.lower())
        return any(lowered.find(anchor) >= 0 for anchor in self._anchors)

    def stored(self, name: str, value: str | bytes) -> str | bytes:
        """As `data`, for the value of a database's column."""
        return self._labelled(name, value, certain=self._strength(name) >= secret_names.STRONG)

    def learn(self, name: str, value: str | bytes | None) -> None:
        """Keep `value`, or a part of it, as a secret if its name or its form says that it is one."""
        if value:
            raw = _bytes(value) if isinstance(value, str) else value
            found = [*self._scan(raw, 0, len(raw)).found, *self._in_value(name, raw, certain=True)]
            self._learn(raw, found, lasting=True)

    def learn_environment(self, environment: Mapping[str, str]) -> None:
        for name, value in sorted(environment.items()):
            self.learn(name, value)
        self._of_environment = self._secrets.lasting_forms()

    def learn_answer(self, prompt: str, answer: str | bytes | None) -> None:
        """Keep what a person typed as a secret, if the prompt asks for one."""
        if answer and len(answer.split()) == 1:
            words = re.findall(r"[A-Za-z0-9]+", prompt.strip().rpartition("\n")[2][-_SHORT:].lower())
            names = ["token" if word in ("key", "pat") else word for word in words]
            names += map("_".join, pairwise(words))
            self.learn(max(names, key=self._strength, default=""), answer.strip())

    def is_given(self, data: bytes, start: int, end: int) -> bool:
        """Whether the secret at this place of `data` is a placeholder already, or is one of the environment's."""
        return is_placeholder(data[start:end]) or any(
            data.find(form, max(end - len(form) - _SLACK, 0), end + _SLACK) >= 0 for form in self._of_environment
        )

    def data(self, data: Data) -> Data:
        """A deep copy without secrets. Redacting it again changes nothing.

        Raises:
            ValueError: It is nested more deeply than a tape allows.
        """
        serial = self._secrets.serial
        redacted = self._walk(data, 0)
        # A later part may have taught a secret that an earlier part holds.
        return redacted if serial == self._secrets.serial else self._walk(data, 0)

    def named(self, name: str, value: Data) -> Data:
        """As `data`, for the value of a variable or a header."""
        if isinstance(value, str | bytes):
            self.learn(name, value)
            return self._labelled(name, value, certain=True)
        return self.data(value)

    def unpacked(self, data: bytes) -> bytes:
        """`data` without the secrets in what is compressed within it. Text is not looked at."""
        if len(data) < 20 or not (data.startswith(PACKED) or data.find(b"\0", 0, 1 << 16) >= 0):
            return data
        from dejarun._redaction import repacking

        return repacking.redacted(data, lambda part: apply(part, self._search(part, 0, len(part))), self.traces)

    def settled(self, data: bytes, start: int, final: bool) -> bytes:
        """The redacted bytes of a stream from `start` on, as far as no later bytes can change them."""
        scan = self._scan(data, 0, len(data))
        end = len(data)
        # A very long secret decides how much must be held back, so it is learned first, once it has ended.
        long = (found for found in scan.found if found.start + MAX_SECRET < found.end < scan.unfinished)
        self._learn(data, [found for found in long if data[found.end] not in KEY_BYTES], lasting=False)
        near = max(end - self._secrets.longest - 2 * _MARGIN, 0)
        if not final and BREAK.search(data, max(end - 160, 0)) and (wrapped := AMID_LINES.search(data, near)):
            whole = max(data.rfind(b'"', 0, wrapped.start()) + 1, start)
            is_archive = PACKED_RUN.match(data, whole)
            end = min(whole if is_archive else max(wrapped.start(), len(data) - MOST_HELD), scan.unfinished)
        elif not final and not (data.endswith(b"\n") and scan.unfinished == end and not self._secrets.multiline):
            tail = data[-max(MAX_SECRET, self._secrets.longest) :]
            run = end - len(tail) + len(tail.rstrip(KEY_BYTES))
            if end - run == len(tail) and PACKED_RUN.match(data, whole := len(data.rstrip(KEY_BYTES))):
                run = whole
            end = min(scan.unfinished, run, self._secrets.unfinished(data))
            if self._patterns:
                end = min(end, max(data.rfind(b"\n") + 1, len(data) - MAX_SECRET))
            if (pem := data.rfind(b"-----BEGIN ", -48)) >= 0 and b"\n" not in data[pem:]:
                end = min(end, pem)
        end = outside(max(end, start), ((found.start, found.end) for found in scan.found))
        edits = self._edits(data, [found for found in scan.found if start < found.end <= end], 0, len(data), scan.runs)
        edits += self._in_base64(data, edits, 0, end if PACKED_RUN.match(data, end) else len(data), scan.runs)
        if not edits:
            return data[start:end]
        end = max(outside(end, ((at, at + len(text)) for at, text in edits)), start)
        return apply(data, edits)[start:end]

    def _strength(self, name: str) -> int:
        level = self._strengths.get(name)
        if level is None:
            chosen = self._chosen and self._chosen.match(name.lower().replace("-", "_"))
            level = secret_names.CHOSEN if chosen else secret_names.strength(name)
            _remember(self._strengths, name, level)
        return level

    def _walk(self, data: Data, depth: int, certain: bool = False) -> Data:
        """`certain` says that the names directly inside `data` are those of headers or variables."""
        if isinstance(data, str):
            return data if self._clean.get(data) is self._secrets.known else self._text(data)
        if data is None or isinstance(data, _NUMBER):
            return data
        if isinstance(data, _BINARY):
            return self._content(self.unpacked(bytes(data)))
        if depth >= MAX_NESTING:
            raise ValueError(f"a value is nested more than {MAX_NESTING} deep, the most that a tape can hold")
        if isinstance(data, dict):
            if "headers" in data and isinstance(data.get("body"), bytes):
                data = self._compressed(data)
            elif "sql" in data or "send" in data or "commands" in data:
                data = columns.request(self, data)
            elif "rows" in data and isinstance(data.get("columns"), list):
                data = data | {"rows": columns.rows(self, data["columns"], data["rows"])}
            copy = {}
            for key, value in data.items():
                if not isinstance(key, str):
                    raise TypeError(f"a dict on a tape has text keys, not {type(key).__name__}")
                if isinstance(value, _TEXT) and self._strength(key):
                    copy[self._text(key)] = self._labelled(key, value, certain or key == _SECRET_STR)
                elif key.endswith(("headers", "trailers")) or key in ("env", "environ"):
                    copy[self._text(key)] = self._walk(value, depth + 1, certain=True)
                else:
                    copy[self._text(key)] = self._walk(value, depth + 1)
            return copy
        if not isinstance(data, _SEQUENCE):
            return data
        if len(data) > _MANY_ROWS and not certain and depth + 1 < MAX_NESTING and type(data[0]) in _SEQUENCE:
            return self._rows(data, depth)
        return self._items(data, depth, certain)

    def _rows(self, rows: Sequence[Data], depth: int) -> list[Data]:
        """Redacts a long table in parts. Nearly every part holds nothing, and one search shows that."""
        if not (kinds := set(map(type, rows))) <= {list, tuple}:
            return self._items(rows, depth, False)
        items: list[Data] = []
        for at in range(0, len(rows), _ROWS_IN_A_PART):
            part = rows[at : at + _ROWS_IN_A_PART]
            if self._hold_nothing(part):
                items += map(list, part) if list in kinds else part  # a tuple of plain cells needs no copy
            else:
                items += self._items(part, depth, False)
        return items

    def _hold_nothing(self, rows: Sequence[Sequence[Data]]) -> bool:
        """Whether rows of numbers and text are sure to have no secret. In a row, a name or an option may mark one."""
        cells = list(chain.from_iterable(rows))
        if self._patterns or not _PLAIN_CELLS.issuperset(map(type, cells)):
            return False
        if 2 in map(len, rows) and self.mentions_secret("\n".join([str(row[0]) for row in rows if len(row) == 2])):
            return False
        text = _bytes("\n".join(["", *[cell for cell in cells if type(cell) is str]]))
        return not _OPTION.search(text) and not self._search(text, 0, len(text))

    def _items(self, data: Sequence[Data], depth: int, certain: bool) -> list[Data]:
        items: list[Data] = []
        previous = None
        for item in data:
            if item is None or type(item) is int:
                items.append(item)
            elif certain and self._is_clean_header(item):
                items.append([*item])
            elif isinstance(item, str) and isinstance(previous, str) and (lead := _lead(data[0], previous, item)):
                items.append(self._text(lead + item)[len(lead) :])
            elif isinstance(item, str) and isinstance(previous, str) and _is_option(previous, item):
                items.append(self._labelled(previous.lstrip("-"), item, certain=False))
            elif isinstance(item, _SEQUENCE) and (name := self._pair_name(item, certain)):
                items.append([item[0], self._labelled(name, item[1], certain)])
            else:
                items.append(self._walk(item, depth + 1))
            previous = item
        return items

    def _is_clean_header(self, pair: Data) -> bool:
        """Nearly every header has been seen before."""
        if type(pair) is not list or len(pair) != 2 or not type(pair[0]) is type(pair[1]) is str:
            return False
        clean, known = self._clean.get, self._secrets.known
        return clean(pair[0]) is clean(pair[1]) is known and self._strengths.get(pair[0]) == 0 and pair[0][:1] != "-"

    def _pair_name(self, pair: list[Data] | tuple[Data, ...], certain: bool) -> str | None:
        if len(pair) != 2 or not isinstance(pair[0], str | bytes) or not isinstance(pair[1], str | bytes):
            return None
        name = pair[0] if isinstance(pair[0], str) else pair[0].decode("latin-1")
        if len(name) > _SHORT or not self._strength(name):
            return None
        # Elsewhere than in headers, ["password", "email"] is more likely a list of columns.
        value = _bytes(pair[1]) if isinstance(pair[1], str) else pair[1]
        return name if certain or b"=" in value or secret_names.looks_generated(value.rpartition(b" ")[2]) else None

    def _compressed(self, message: dict[str, Data]) -> dict[str, Data]:
        names = http.encodings(message["headers"])
        if not names or (decoded := http.decode_body(message["headers"], message["body"])) is message["body"]:
            return message
        if (redacted := self._content(decoded)) == decoded:
            return message
        [body] = http.encode(names, [redacted])
        return {**message, "headers": http.with_length(message["headers"], len(body)), "body": body}

    def _in_value(self, name: str, value: bytes, certain: bool) -> Iterable[Found]:
        level = self._strength(name)
        return in_value(name, level, value, certain) if level else ()

    def _labelled(self, name: str, value: str | bytes, certain: bool) -> str | bytes:
        """Redacts a value that has a name. A header or a variable is remembered, since each request repeats it."""
        known, key = self._secrets.known, (name, type(value), value)
        if certain and (seen := self._headers.get(key)) and seen[0] is known:
            return seen[1]
        raw = _bytes(value) if isinstance(value, str) else value
        scan = self._scan(raw, 0, len(raw))
        named = list(self._in_value(name, raw, certain))
        inner = [f for f in scan.found if not any(n.start <= f.start and f.end <= n.end for n in named)]
        redacted = apply(raw, self._edits(raw, named + inner, 0, len(raw), scan.runs))
        result = _decoded(redacted) if isinstance(value, str) else redacted
        if certain and len(raw) <= _LONGEST_HEADER:
            _remember(self._headers, key, (known, result))
        return result

    def _text(self, text: str) -> str:
        known = self._secrets.known
        if self._clean.get(text) is known:
            return text
        raw = _bytes(text)
        if (redacted := self._content(raw)) is not raw:
            return _decoded(redacted)
        if len(text) <= _SHORT:
            _remember(self._clean, text, known)
        return text

    def _content(self, data: bytes) -> bytes:
        """Of a body that repeats an earlier one, only what is new is searched."""
        if len(data) < 4 * _MARGIN:
            return apply(data, self._search(data, 0, len(data)))
        serial, overlap, edits = self._secrets.serial, self._recent.closest(data), None
        if overlap:
            searched_at, earlier = overlap.note
            margin = _MARGIN + self._secrets.longest
            shift = len(data) - len(overlap.base)
            spans = [(at - _MARGIN, at + len(text) + _MARGIN) for at, text in earlier]
            low = max(outside(overlap.prefix - margin, spans), 0)
            high = -outside(-(len(overlap.base) - overlap.suffix + margin), ((-b, -a) for a, b in spans)) + shift
            low, high = self._widened(data, low, min(high, len(data)))
            edits = [edit for edit in earlier if edit[0] < low]
            edits += self._search(data, low, high)
            edits += [(at + shift, text) for at, text in earlier if at + shift + len(text) > high]
            if self._secrets.any_since(searched_at, data):
                edits = None
        if edits is None:
            edits = self._search(data, 0, len(data))
        self._recent.add(data, (serial, edits), overlap)
        return apply(data, edits)

    def _widened(self, data: bytes, low: int, high: int) -> tuple[int, int]:
        """The window, grown so that it cuts no run of key characters."""
        before, after = data[max(low - MAX_SECRET, 0) : low], data[high : high + MAX_SECRET]
        return low - len(before) + len(before.rstrip(KEY_BYTES)), high + len(after) - len(after.lstrip(KEY_BYTES))

    def _search(self, data: bytes, low: int, high: int) -> list[Edit]:
        scan = self._scan(data, low, high)
        edits = self._edits(data, scan.found, low, high, scan.runs)
        return edits + self._in_base64(data, edits, low, high, scan.runs)

    def _in_base64(self, data: bytes, edits: list[Edit], low: int, high: int, runs: bytes) -> list[Edit]:
        """Further edits, for known secrets across the line breaks of base64, and for archives in base64."""
        return base64_text.edits(self, data, edits, low, high, runs) if len(runs) >= _SHORTEST_BASE64 else []

    def _scan(self, data: bytes, low: int, high: int) -> Scan:
        is_short = low == 0 and high == len(data) <= _SHORT and type(data) is bytes
        if is_short and (scan := self._plain.get(data)) is not None:
            return scan
        scan = Scan(data, low, high, self._anchors, self._strength)
        if self._patterns:
            scan.found += self._matches(data, low, high)
        if is_short and not scan.found:
            _remember(self._plain, data, scan)
        return scan

    def _matches(self, data: bytes, low: int, high: int) -> Iterator[Found]:
        text = data[low:high].decode("utf-8", "surrogateescape")
        for pattern in self._patterns:
            done, offset = 0, low
            for match in pattern.finditer(text):
                start, end = match.span(1 if pattern.groups and match[1] is not None else 0)
                if done <= start < end:
                    offset += len(text[done:start].encode("utf-8", "surrogateescape"))
                    size = len(text[start:end].encode("utf-8", "surrogateescape"))
                    if not _within_placeholder(data, offset, offset + size):
                        yield Found(offset, offset + size, chosen=True)
                    done, offset = end, offset + size

    def _learn(self, data: bytes, secrets: list[Found], lasting: bool) -> None:
        for found in secrets:
            value = data[found.start : found.end]
            if not found.spreads or is_placeholder(value):
                continue
            for secret in (value, *decodings(value, data[max(found.start - 6, 0) : found.start])):
                distinctive = (
                    len(secret) >= 6 and not secret_names.is_ordinary(secret) and not secret_names.is_dummy(secret)
                )
                wanted = distinctive or (found.chosen and len(secret) >= 4)
                if wanted and WORD not in secret and not is_placeholder(secret):
                    self._secrets.learn(secret, lasting)

    def _edits(self, data: bytes, secrets: list[Found], low: int, high: int, runs: bytes) -> list[Edit]:
        edits = []
        if secrets:
            secrets.sort()
            self._learn(data, secrets, lasting=False)
            values = ((found.start, data[found.start : found.end]) for found in secrets)
            edits = [(at, self._placeholder(value)) for at, value in values if not is_placeholder(value)]
        return [*self._secrets.edits(data, low, high, runs, self._placeholder), *edits]

    def _placeholder(self, secret: bytes) -> bytes:
        placeholder = self._secrets.placeholder(secret)
        return tokens.readable(secret, placeholder, lambda part: apply(part, self._search(part, 0, len(part))))


def _lead(program: Data, previous: str, item: str) -> str:
    """What would come before an argument in a command line, if it may be a password."""
    if previous in _USER_OPTIONS:
        return "curl -u " if str(program).endswith("curl") else "-u "
    if not (item.startswith("-p") or previous in ("-p", "-a")) or not isinstance(program, str):
        return ""
    return f"{program[-40:]} " + (f"{previous} " if previous in ("-p", "-a") else "")


def _is_option(previous: str, item: str) -> bool:
    return previous.startswith("--") and "=" not in previous and not item.startswith("-")


def _within_placeholder(data: bytes, start: int, end: int) -> bool:
    at = data.rfind(WORD, max(start - MAX_SECRET, 0), start + len(WORD))
    return at >= 0 and is_placeholder(data[at:end])


def _decoded(data: bytes) -> str:
    try:
        return data.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:  # a secret given as bytes ended inside a character
        return data.decode("utf-8", "replace")
