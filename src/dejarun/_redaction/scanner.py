"""Finds secrets in text by the name before them, or by their form.

It runs on every byte recorded, so it looks for fixed words first, and uses an expression only where one is.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from dejarun._patterns import lazy
from dejarun._redaction import secret_names
from dejarun._redaction.secret_names import CHOSEN, NO, STRONG, WEAK
from dejarun._redaction.words import all_places

KEY_BYTES = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-+/=.%"
LONG = 16  # well-known keys are runs of at least so many KEY_BYTES
MAX_SECRET = 16 << 10  # of one that nothing has announced
LONGEST_EVENT = 64 << 10  # bytes of a stream of events that wait for the end of a line, or of a secret in fragments
MOST_HELD = 4 << 20  # bytes of a stream that wait although nothing has marked them as a secret
_RUNS = bytes(ord("k") if byte in KEY_BYTES else ord(" ") for byte in range(256))
_ONLY_RUNS = bytes(byte if byte in KEY_BYTES else ord(" ") for byte in range(256))
_LONG_RUN = b"k" * LONG
_LARGE = 4096  # bytes
_NAME_BYTES = KEY_BYTES.translate(None, b"+/=%")

_KEYS = (
    rb"sk-[\w-]{20,}|[sr]k_(?:live|test)_\w{16,}|whsec_\w{24,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}"
    rb"|glpat-[\w-]{20,}|xox[abeprs]-[\w-]{16,}|xapp-[\w-]{20,}|A[KS]IA[0-9A-Z]{16}(?![A-Za-z0-9+/])|AIza[\w-]{35}(?![\w+/-])"
    rb"|ya29\.[\w.-]{20,}|hf_[A-Za-z0-9]{30,}|gsk_[A-Za-z0-9]{30,}|xai-[A-Za-z0-9]{30,}|pplx-[A-Za-z0-9]{30,}"
    rb"|r8_[A-Za-z0-9]{30,}|tvly-[\w-]{24,}|lsv2_\w{30,}|pcsk_\w{30,}|nvapi-[\w-]{30,}|npm_[A-Za-z0-9]{30,}"
    rb"|pypi-AgE[\w-]{30,}|SG\.[\w-]{20,}\.[\w-]{30,}|eyJ[\w-]{8,}\.eyJ[\w-]{4,}\.[\w-]{8,}"
)
_FORMATS = lazy(_KEYS)
# Among runs, this tries only the places where `_FORMAT_START` may hold.
_MAY_HOLD_KEY = lazy(rb"[ /=.%%](?:[nrt]|[0-9A-F]{1,2})?(?:%b)" % _KEYS)
_FORMAT_START = lazy(rb"(?<![A-Za-z0-9_+-])|(?<=\\[nrt])|(?<=%[0-9A-F]{2})")
_BEARER = lazy(rb"[\w.~+/-]+=*")
_USERINFO = lazy(rb"://([^\s/:@\"'\\<>]{0,256})(?::([^\s/\"\\<>]{0,256}))?(@|\Z)")
_AUTHORITY = lazy(rb"[^\s/\"\\<>]*")
_PEM = lazy(rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----")
_PEM_LINE = lazy(rb"(?:\s|\\++[nr])*+(?:(?:Proc-Type|DEK-Info|Version): [^\n\\]*|((?:[A-Za-z0-9+/=]|\\+/)+))")
_PEM_GAP = lazy(rb"(?:\s|\\[nr]?)*+(?:[\w-]+:?)?\Z")

# Slack's and Discord's webhooks, and Telegram's bots.
_IN_PATH = lazy(
    rb"(?:/services/T[A-Z0-9]+/B[A-Z0-9]+/|/webhooks/[0-9]{15,}/(?=[\w-]{40})|/bot[0-9]{5,}(?::|%3[Aa]))([\w-]{20,})"
)
_LAST_SEGMENT = lazy(rb"https?://[^?#\s]+/([\w-]+)/?(?:[?#]|\Z)")
_USER_OPTION = lazy(rb"(?<![^\s\"'])(?:-[uU] +|--(?:proxy-)?user[ =]+)\\*[\"']?([\w.@+-]*):(?!//)([^\s\"'\\`]*)")
_PASSWORD_OPTION = lazy(
    rb"(?:(?:mysql|mariadb)[\w-]*(?: [^\n;|&]{0,200}?)? -p|sshpass -p ?|redis-cli(?: [^\n;|&]{0,200}?)? -a )"
    rb"\\*[\"']?([^\s\"'\\`]+)"
)
# The rest of a name, and the value of the XML element or the multipart field that it names.
_FIELD = lazy(
    rb"([\w.-]{0,60}+)(?:(?: [^<>\n]{0,300})?>(?:<!\[CDATA\[)?(?P<xml>[^<\n]{0,4096}?)(?:\]\]>)?(?P<shut></|<?\Z)"
    rb"|\"\r\n(?:[\w-]+:[^\r\n]*\r\n){0,4}\r\n(?P<part>[^\r\n]*)\r\n--)"
)
_TAG_START = lazy(rb"<(?:[\w.-]+:)?\Z")

# The rest of a name, its closing quote, and what joins it to a value, which may be boxed: {"value": "..."}.
_JOINT = lazy(
    rb"([\w.-]{0,60})(\\*[\"'])?(?:\]?([ \t]*[:=][ \t]*)(?:\{\s{0,40}\\*\"value\\*\": ?)?|( +))(?:b?(\\*[\"']))?"
)
_BARE = lazy(rb"[^\s\"'\\`]*")
_PARAMETER = lazy(rb"[^\s\"'\\`&#<>]*")
_LINE = lazy(rb"(?:[^\r\n\"'\\]|(?<==)\\*\"[^\s\"\\;]*\\*\")*")
_LINE_START = lazy(rb"(?:\A|\n|\\n|\")[ \t]*(?:- |export |[<>] )?\Z")
_LINE_END = lazy(rb"[ \t]*(?:\Z|[\r\n#\"]|\\+[nr\"])")
_CODE = lazy(rb"[()\[\]{}]|[,;:]\Z|\A[=*&!|>-]|\A[A-Za-z_]+(?:\.[A-Za-z_]\w*)+\Z")
_IDENTIFIER = lazy(rb"[A-Za-z_]+[0-9]?")
_SCHEME = lazy(rb"(?i)(?:Bearer|Basic|Token|Digest|Bot|Key|Api-?Key|Negotiate|NTLM|OAuth|DPoP|AWS4-[\w-]+) +")
_COOKIE = lazy(rb"(?:\A|;)\s*([^=;\s]+)=\\*\"?([^;\"\\]*)")
_PART = lazy(rb"[\w+/=.~@%-]+")
_LIST = lazy(rb"(?!.*://)[\w+/=.~@%-]*+[\s,;:|\[\"'][\w+/=.~@%\s,;:|\[\]\"'-]*")
_SESSION = lazy(rb"(?i)sess|sid|auth|token|key|secret|pass|jwt|login")
_QUERY_NAMES = frozenset({"key", "sig", "signature", "session", "sessionid", "appid"})


class Found(NamedTuple):
    """A secret's place. With `spreads`, it is to be replaced wherever else it turns up."""

    start: int
    end: int
    spreads: bool = True
    chosen: bool = False  # the user asked for it, so even an ordinary word spreads


def in_value(name: str, level: int, value: bytes, certain: bool) -> Iterator[Found]:
    """The secret parts of a value that has a name."""
    name = name.lower()
    if name.endswith("cookie") and b"=" in value and level != CHOSEN:
        for cookie in _COOKIE.finditer(value):
            text = cookie[2].rstrip()
            session = _SESSION.search(cookie[1]) is not None
            if (
                text
                and not secret_names.is_dummy(text)
                and (session or len(text) >= 8 or not secret_names.is_ordinary(text))
            ):
                spreads = secret_names.looks_generated(text) or (session and len(text) >= 8)
                yield Found(cookie.start(2), cookie.start(2) + len(text), spreads)
            if name.endswith(("set-cookie", "set_cookie")):
                return  # the rest are its attributes
        return
    if level == WEAK and secret_names.is_webhook(name):
        if (url := _LAST_SEGMENT.match(value)) and secret_names.looks_generated(url[1]):
            yield Found(*url.span(1))
        return
    if level == WEAK and name.endswith("_pat") and value.translate(None, KEY_BYTES):
        return  # a pattern, not a personal access token
    start = scheme.end() if (scheme := _SCHEME.match(value)) else 0
    if name.endswith(("authorization", "cookie")) and not (scheme or certain) and level != CHOSEN:
        level = WEAK  # "authorization: pending"
    is_whole = secret_names.is_secret(level, value[start:], certain)
    if not scheme and level != CHOSEN and _LIST.fullmatch(value):
        parts = list(_PART.finditer(value))
        keys = [
            part
            for part in parts
            if secret_names.looks_generated(part[0]) and secret_names.is_secret(level, part[0], certain)
        ]
        # The program will split a list of keys, or USER:KEY, so what is between them stays.
        is_list = bool(keys) and (keys == parts or (keys == parts[1:] and value.count(b":") == len(keys) == 1))
        if is_list or is_whole:
            yield from (Found(*key.span()) for key in keys)
        is_whole = is_whole and not is_list
    if is_whole:
        yield Found(start, len(value.rstrip()), chosen=level == CHOSEN)


@cache
def _quoted(quote: bytes) -> re.Pattern[bytes]:
    """The inside of a string that opened with `quote`, which has backslashes if the string is inside another."""
    mark, depth = quote[-1:], len(quote)
    # At this depth an escape is `depth` backslashes, and what it escapes may be escaped for the outer strings.
    escape = rb"\\{%d}(?:\\{%d}|\\{0,%d}[^\\\n])" % (depth, depth, depth - 1)
    outer = rb"|\\{1,%d}[u/]" % (depth - 1) if depth > 1 else b""
    return re.compile(rb"(?:[^%b\\\n]|%b%b)*+" % (mark, escape, outer))


class Scan:
    """One search of `data`, for secrets that start between `low` and `high`.

    Attributes:
        found: The secrets, in no order. They may overlap.
        runs: The long runs of key characters, joined in no order.
        unfinished: Where something starts that more data could turn into a secret, or into a longer one.
    """

    def __init__(
        self, data: bytes, low: int, high: int, anchors: tuple[bytes, ...], strength: Callable[[str], int]
    ) -> None:
        self.found: list[Found] = []
        self.unfinished = len(data)
        self._data = data
        self._strength = strength
        self._long_end = 0
        window = data[low:high]
        gist = _without_repeats(window) if len(window) >= _LARGE else window
        self.runs = _long_runs(gist) if len(gist) >= LONG else b""
        if self.runs and _MAY_HOLD_KEY.search(b" " + self.runs):
            self._formats(window, low)
        words = _with_looks(anchors)
        found = all_places(gist.lower(), words)
        if found and len(gist) != len(window):
            found = all_places(window.lower(), words)
        for at, word in sorted(found):
            if word in anchors:
                self._named(low + at, low + at + len(word))
            if look := _LOOKS.get(word):
                look(self, low + at)

    def _end(self, pattern: re.Pattern[bytes], at: int) -> int:
        """Where a value ends. Names inside a very long one are not followed so far again, which would be quadratic."""
        match = pattern.match(self._data, at, at + MAX_SECRET if at < self._long_end else len(self._data))
        if match and match.end() - at > MAX_SECRET:
            self._long_end = match.end()
        return match.end() if match else at

    def _open(self, start: int) -> None:
        self.unfinished = min(self.unfinished, start)

    def _formats(self, window: bytes, low: int) -> None:
        for start, end in _spans_of_runs(window):
            for key in _FORMATS.finditer(self._data, low + start, low + end):
                if _FORMAT_START.match(self._data, key.start()) and _is_key(key[0]):
                    self.found.append(Found(*key.span()))

    def _bearer(self, at: int) -> None:
        if (token := _BEARER.match(self._data, at + 7)) and secret_names.looks_generated(text := token[0].rstrip(b".")):
            self.found.append(Found(at + 7, at + 7 + len(text)))

    def _path(self, at: int) -> None:
        if token := _IN_PATH.match(self._data, at):
            self.found.append(Found(*token.span(1)))

    def _user_option(self, at: int) -> None:
        """`-u USER:PASSWORD`. Only curl is sure to mean that: docker takes a group there, and rsync a path."""
        data = self._data
        start = at - next((len(lead) for lead in (b"--proxy", b"-") if data.endswith(lead, 0, at)), 0)
        if not (option := _USER_OPTION.match(data, start)):
            return
        if option.end() == len(data):
            self._open(option.start(2))
        password = option[2]
        likely = b"/" not in password and not secret_names.is_ordinary(password) and re.search(rb"[0-9]", password)
        if not password and secret_names.looks_generated(option[1]):
            self.found.append(Found(*option.span(1)))
        elif (likely or b"curl " in data[max(at - 200, 0) : at]) and secret_names.is_secret(
            STRONG, password, certain=True
        ):
            self.found.append(Found(*option.span(2)))

    def _password_option(self, at: int) -> None:
        option = _PASSWORD_OPTION.match(self._data, at)
        if option and secret_names.is_secret(STRONG, option[1], certain=True):
            self.found.append(Found(*option.span(1)))

    def _userinfo(self, at: int) -> None:
        if not (url := _USERINFO.match(self._data, at)):
            return
        if len(self._data) - url.end() < 256 and _AUTHORITY.fullmatch(self._data, url.end()):
            self._open(url.start(1))  # a password may hold an @ too
        password = url[2] or b""
        if url[3] != b"@" and b"@" in password:
            password = password.rpartition(b"@")[0]
        elif url[3] != b"@":
            return
        if password and secret_names.is_secret(STRONG, password, certain=True):
            self.found.append(Found(url.start(2), url.start(2) + len(password)))
        elif secret_names.looks_generated(url[1]):
            self.found.append(Found(*url.span(1)))

    def _pem(self, at: int) -> None:
        if not (line := _PEM.match(self._data, at)):
            return
        end, lines = line.end(), []
        while line := _PEM_LINE.match(self._data, end):
            end = line.end()
            if line[1]:
                lines.append(Found(*line.span(1), spreads=False))
                if len(line[1]) < 16:
                    break  # the last line, or prose after a key that was cut
        if _PEM_GAP.match(self._data, end):
            self._open(at)
        if lines and lines[0].end - lines[0].start >= 16:
            self.found += lines

    def _named(self, anchor: int, after: int) -> None:
        data = self._data
        joint, field = _JOINT.match(data, after), _FIELD.match(data, after)
        if not (joint or field):
            return
        before = data[max(anchor - 60, 0) : anchor]
        if not field and joint and joint[4] and before.find(b"--") < 0:
            return  # a word in prose
        start = anchor - len(before) + len(before.rstrip(_NAME_BYTES))
        if (field and self._field(start, field)) or not joint:
            return
        if data[start - 1 : start] == b"\\":
            start += 5 if data.startswith(b"u00", start) else 1  # the letter of an escape
        name = data[start : joint.end(1)].decode("latin-1")
        flag = name.startswith("--")
        if joint[4] and (joint[2] or not flag):
            return
        query = data[start - 1 : start] in (b"?", b"&") or data.endswith((b"\\u0026", b"&amp;"), 0, start)
        name = name.lstrip("-")
        level = self._strength(name) or (WEAK if query and name.lower() in _QUERY_NAMES else NO)
        if level == NO:
            return
        at, certain = joint.end(), False
        if joint[5]:
            if len(joint[5]) > 16:
                return
            end = self._end(_quoted(joint[5]), at)
            if len(data) - end <= 2 * len(joint[5]) and not data.startswith(joint[5], end):
                self._open(at)
            # In `"Password: " + x + "..."` the quote closes a string, and opens none.
            if not data.startswith(joint[5], end) or (not joint[2] and _closes(data, start, joint[5], data[at:end])):
                return
        elif joint[2]:
            return  # a quoted name with a number, an object or a variable
        else:
            end, certain = self._unquoted(name, level, start, at, joint[3] or b"", query, flag)
        if not (query and name.lower() in _QUERY_NAMES and _is_phrase(data[at:end])):
            self._value(name, level, at, end, certain)

    def _value(self, name: str, level: int, at: int, end: int, certain: bool) -> None:
        self.found += (
            found._replace(start=at + found.start, end=at + found.end)
            for found in in_value(name, level, self._data[at:end], certain)
        )

    def _field(self, start: int, field: re.Match[bytes]) -> bool:
        """Whether the name at `start` is that of an XML element or of a multipart field."""
        data, part = self._data, field["part"] is not None
        if not (data.endswith(b' name="', 0, start) if part else _TAG_START.search(data, max(start - 40, 0), start)):
            return False
        name = data[start : field.end(1)].decode("latin-1")
        if level := self._strength(name):
            if part or field["shut"] == b"</":
                self._value(name, level, *field.span("part" if part else "xml"), certain=part)
            else:
                self._open(field.start("xml"))
        return True

    def _unquoted(
        self, name: str, level: int, start: int, at: int, joint: bytes, query: bool, flag: bool
    ) -> tuple[int, bool]:
        """Where a value without quotes ends (at its start, if it is code or prose), and whether it is certain."""
        data = self._data
        header = b":" in joint and name.lower().endswith(("authorization", "cookie"))
        end = self._end(_LINE if header else _BARE, at)
        if joint == b"=" and (query or re.search(rb"&[\w.%\[\]-]+=", data[at:end])):
            end, query = self._end(_PARAMETER, at), True
        if (len(data) - end < 32 and not data[end:].strip(b" \t\\")) or (
            header and len(data) - end < 256 and b"\n" not in data[end:]
        ):
            self._open(at)
        value = data[at:end]
        if header or query or level == CHOSEN:
            return end, query
        if flag:
            return (
                (at, False)
                if value.startswith(b"-") or (secret_names.is_ordinary(value) and not joint)
                else (end, False)
            )
        if joint == b"=" and name.isupper():
            value = value.rstrip(b",;") if b"(" in value else value.rstrip(b",;)")
            code = re.match(rb"[\w.]+[(\[]|[A-Za-z_]+(?:\.[A-Za-z_]+)+\Z|=", value)
            return at if code else at + len(value), False
        alone = _LINE_START.search(data, max(start - 40, 0), start) and _LINE_END.match(data, end)
        if not alone:
            value = value.rstrip(b".,;)")
        if _CODE.search(value) or len(value) < 6:
            return at, False
        if secret_names.looks_generated(value, 24 if _IDENTIFIER.fullmatch(value) else 12):
            return at + len(value), False
        if _IDENTIFIER.fullmatch(value):
            # `password = hunter2` is a setting, and `password = new_password` is code.
            named = b"_" in value or (any(word in value.lower() for word in secret_names.ANCHORS) and len(value) < 16)
            word = value[-1:].isdigit() or (value.islower() and len(value) >= (8 if b":" in joint else 13))
            return end if alone and word and not named else at, False
        return at + len(value) if alone or joint == b"=" else at, False


_LOOKS: dict[bytes, Callable[[Scan, int], None]] = {
    b"://": Scan._userinfo,
    b"bearer ": Scan._bearer,
    b"-----begin ": Scan._pem,
    b"-u": Scan._user_option,
    **dict.fromkeys((b"mysql", b"mariadb", b"sshpass", b"redis-cli"), Scan._password_option),
    **dict.fromkeys((b"/services/t", b"/webhooks/", b"/bot"), Scan._path),
}


@cache
def _with_looks(anchors: tuple[bytes, ...]) -> tuple[bytes, ...]:
    return tuple({*anchors, *_LOOKS})


def _spans_of_runs(text: bytes) -> Iterator[tuple[int, int]]:
    """Where the long runs are. In binary data they are rare, and every other byte shows the few places to look at."""
    if len(text) <= _LARGE or len(text[:256].translate(None, KEY_BYTES)) < 160:
        return _runs_of(LONG, text, 0)
    stretches = ((max(2 * start - 1, 0), 2 * end) for start, end in _runs_of(LONG // 2, text[::2], 0))
    return (span for low, high in stretches for span in _runs_of(LONG, text[low:high], low))


def _runs_of(length: int, text: bytes, offset: int) -> Iterator[tuple[int, int]]:
    mask, run, end = text.translate(_RUNS) + b" ", _LONG_RUN[:length], 0
    while (start := mask.find(run, end)) >= 0:
        end = mask.find(b" ", start)
        yield offset + start, offset + end


def is_long(text: bytes) -> bool:
    return len(text) >= LONG and not text.translate(None, KEY_BYTES)


def _long_runs(text: bytes) -> bytes:
    if len(text) > _LARGE and text[:1024].translate(_RUNS).count(b" " + _LONG_RUN) > 16:  # as in a vector
        return b" ".join([run for run in text.translate(_ONLY_RUNS).split() if len(run) >= LONG])
    return b" ".join({text[start:end] for start, end in _spans_of_runs(text)})


def _without_repeats(text: bytes) -> bytes:
    """A shorter text with all the same stretches between double quotes, which no key and no name contains.

    The events of a stream are mostly a frame, of ids and field names, that each repeats around a few new bytes.
    """
    if text.find(b"\ndata:", len(text) // 4, len(text) // 4 + _LARGE) < 0:
        return text
    starts = [text.find(b"\ndata:", len(text) * n // 12) for n in range(3, 9)]
    at, size = starts[0], text.find(b"\ndata:", starts[0] + 1) - starts[0]
    if min(starts) < size or size <= 0 or starts[-1] + size > len(text):
        return text
    before = after = 0  # the bits in which those events differ, on each side of their starts
    for other in starts[1:]:
        before |= int.from_bytes(text[at - size : at], "little") ^ int.from_bytes(text[other - size : other], "little")
        after |= int.from_bytes(text[at : at + size]) ^ int.from_bytes(text[other : other + size])
    frame = text[at - size + (before.bit_length() + 7) // 8 : at + size - (after.bit_length() + 7) // 8]
    frame = frame[frame.find(b'"') : frame.rfind(b'"') + 1]
    if len(frame) < 2 * LONG:
        return text
    gist = b'"'.join([frame, *text.split(frame)])
    return gist if len(gist) < len(text) else text


def _is_phrase(parameter: bytes) -> bool:
    """Words with encoded spaces, as in `signature=Best+wishes%2C+Ann`."""
    words = re.split(rb"\+|%20", parameter)
    return len(words) > 1 and not any(secret_names.looks_generated(re.sub(rb"%..", b"", word), 8) for word in words)


def _closes(data: bytes, start: int, quote: bytes, value: bytes) -> bool:
    line = data[max(start - 80, 0) : start].rpartition(b"\n")[2].rpartition(b"\\n")[2]
    return quote in line and (value[:1] in b" ,)+}]" or value.startswith((b".format", b".join", b"%")))


def _is_key(text: bytes) -> bool:
    # `sk-` also starts names such as sk-learn-compatible-estimators.
    return not text.startswith(b"sk-") or not re.fullmatch(rb"(?:[a-z]{1,14}[-_]?){1,12}+", text) or len(text) > 60
