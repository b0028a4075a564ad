"""Protocols made of lines of text. Each write is a request, and replies are stored as they come."""

import re

from dejarun._providers.protocols.base import Protocol, Request, http_head, readable, text
from dejarun._values import Data

_LONGEST_NAME = 60


class _Lines(Protocol):
    """Subclasses list their commands, in capitals."""

    logins = greetings = chores = writing = reading = preparing = ""
    asks_for_more = (b"334", b"+ ", b"+\r")  # a server's challenge, during a login
    names_a_key = False  # the word after the command belongs in the step's name

    def __init__(self) -> None:
        super().__init__()
        self._in_login = False
        self._line_is_open = False

    def words(self, data: bytes) -> list[str]:
        return text(data[:200].partition(b"\n")[0]).split()

    def requests(self, data: bytes) -> list[tuple[bytes, Request]]:
        return [(data, self.read(data))]

    def read(self, data: bytes) -> Request:
        first, key, *_ = [*self.words(data), "", ""]
        command = first.upper()
        if self._in_login or (command in self.logins.split() and key.upper() not in ("TLS", "SSL")):
            self._in_login = True
            return self.login()
        for role, commands in (("greeting", self.greetings), ("chore", self.chores)):
            if command in commands.split() and data.count(b"\n") <= 1:
                return Request(command, readable(data), role, False)  # type: ignore[arg-type]
        if command not in f"{self.writing} {self.reading} {self.greetings} {self.chores}".split():
            return Request("send", readable(data))
        name = f"{command} {key}".strip() if self.names_a_key and len(key) <= _LONGEST_NAME else command
        is_one = data.count(b"\n") <= 1  # a later line may be another command
        writes = command in self.writing.split() or (False if is_one else None)
        return Request(
            name, readable(data), "step", writes, prepares=writes is False and command in self.preparing.split()
        )

    def wire(self, stored: Data) -> bytes:
        data = super().wire(stored)
        if not self._line_is_open:
            self._in_login &= data.startswith(self.asks_for_more)
        self._line_is_open = not data.endswith(b"\n")
        return data


class SMTP(_Lines):
    name, takes_turns, names_a_key = "smtp", True, True
    logins, greetings, chores = "AUTH", "EHLO HELO LHLO STARTTLS", "NOOP QUIT RSET"
    writing, reading, preparing = "BDAT", "MAIL RCPT DATA VRFY EXPN HELP", "MAIL RCPT DATA"
    _in_message = False

    def undoes_preparing(self, request: Request) -> bool:
        return bool(request.writes) or request.name == "RSET"

    def read(self, data: bytes) -> Request:
        if not (self._in_message or self._in_login) and data[:5].upper() in (b"EHLO ", b"HELO ", b"LHLO "):
            return Request(verb := text(data[:4]).upper(), verb, "greeting", False)  # it names this machine
        if self._in_message:
            self._in_message = not (b"\r\n" + data).endswith(b"\r\n.\r\n")
            return Request("message", readable(data), "step", True, concludes=not self._in_message)
        if data[:5].upper() == b"MAIL " and not self._in_login:  # a changed message is to differ in its own step
            data = re.sub(rb"(?i) size=\d+", b"", data, count=1)
        return super().read(data)

    def wire(self, stored: Data) -> bytes:
        data = super().wire(stored)
        self._in_message |= data.startswith(b"354")
        return data


class FTP(_Lines):
    name, takes_turns, names_a_key = "ftp", True, True
    logins, greetings, chores = "PASS ACCT", "USER AUTH FEAT PBSZ PROT SYST OPTS", "NOOP QUIT TYPE"
    writing = "STOR STOU APPE DELE MKD RMD RNFR RNTO SITE"
    preparing = "CWD CDUP"
    reading = "RETR LIST NLST MLSD MLST CWD CDUP PWD SIZE MDTM PASV EPSV PORT EPRT REST"


class POP3(_Lines):
    name, takes_turns = "pop3", True
    logins, greetings, chores = "PASS APOP AUTH", "USER CAPA STLS", "NOOP"
    writing, reading = "DELE QUIT", "STAT LIST RETR TOP UIDL RSET"


class IMAP(_Lines):
    name, takes_turns = "imap", True
    logins, greetings, chores = "LOGIN AUTHENTICATE", "CAPABILITY STARTTLS ID ENABLE", "LOGOUT"
    writing = "APPEND STORE COPY MOVE EXPUNGE CREATE DELETE RENAME SUBSCRIBE UNSUBSCRIBE CLOSE"
    reading = "SELECT EXAMINE SEARCH FETCH LIST LSUB STATUS SORT THREAD IDLE NOOP NAMESPACE UNSELECT"

    preparing = "SELECT EXAMINE"
    _ANY_TAG = b"\0TAG "  # stored for the latest command's tag, which depends on how many came before
    _tag = _ANY_TAG
    _LITERAL = re.compile(rb"\{(\d{1,12})\+?\}\r\n\Z")
    _owed = 0  # the bytes of a literal that the client has announced, and of the line's end

    def read(self, data: bytes) -> Request:
        if self._owed > 0 and not self._in_login:
            self._owed -= len(data)
            return Request("message", readable(data), "step", True)
        literal = self._LITERAL.search(data[-20:])
        was_in_login, request = self._in_login, super().read(data)
        self._owed = int(literal[1]) + 2 if literal and not self._in_login else 0
        if was_in_login or request.name == "send":
            return request
        tag, _, rest = data.partition(b" ")
        self._tag = tag + b" "
        return request if self._in_login else request._replace(content=readable(rest))

    def replies(self, data: bytes) -> list[Data]:
        return [(b"\n" + data).replace(b"\n" + self._tag, b"\n" + self._ANY_TAG)[1:]]

    def wire(self, stored: Data) -> bytes:
        if self._ANY_TAG in stored:  # the command is over, and may have been refused before its literal
            self._owed = 0
        return super().wire(stored.replace(self._ANY_TAG, self._tag))

    @classmethod
    def describe(cls, stored: list[Data]) -> Data:
        return readable(b"".join(stored).replace(cls._ANY_TAG, b""))

    def words(self, data: bytes) -> list[str]:
        words = super().words(data)[1:]  # the first is a tag
        return words[1:] if words and words[0].upper() == "UID" else words


class Memcached(_Lines):
    name, what, takes_turns, names_a_key = "memcached", "db", True, True
    chores = "VERSION QUIT"
    writing = "SET ADD REPLACE APPEND PREPEND CAS DELETE INCR DECR TOUCH GAT GATS FLUSH_ALL MS MD MA"
    reading = "GET GETS STATS MG"


class NATS(_Lines):
    name, names_a_key = "nats", True
    chores, writing, reading, preparing = "PING PONG", "PUB HPUB", "SUB UNSUB", "SUB UNSUB"

    def read(self, data: bytes) -> Request:
        if data == b"PONG\r\n":
            return Request("PONG", "PONG", "aside", False)
        if not data.startswith(b"CONNECT "):
            return super().read(data)
        rest = data.partition(b"\n")[2]
        return super().read(rest) if rest.strip() not in (b"", b"PING") else self.login()


class STOMP(_Lines):
    name, logins = "stomp", "CONNECT STOMP"
    writing, reading = "SEND ACK NACK COMMIT", "SUBSCRIBE UNSUBSCRIBE BEGIN ABORT DISCONNECT"


class HTTP(_Lines):
    """From a client that has no adapter, or to a proxy."""

    name = "http"

    def read(self, data: bytes) -> Request:
        if not (line := re.match(rb"([A-Z]+) ([^\s?]+)\S* HTTP/1\.\d\r\n", data)):
            return Request("send", readable(data))
        head, _, body = data.partition(b"\r\n\r\n")
        first, headers = http_head(head)
        self.is_a_tunnel = line[1] == b"CONNECT"
        content = {"line": first, "headers": headers, "body": readable(body)}
        role = "greeting" if line[1] == b"CONNECT" else "step"
        writes = line[1] not in (b"GET", b"HEAD", b"OPTIONS", b"CONNECT")
        return Request(text(b" ".join(line.groups())), content, role, writes)  # type: ignore[arg-type]


class RESP(Protocol):
    """Redis and its kin, for clients other than redis-py."""

    name, what, takes_turns = "resp", "db", True
    _READS = re.compile(
        r"[HMZ]?(GET|SCAN|RANGE|LEN|EXISTS|KEYS|VALS|SCORE|RANK|CARD|COUNT)(ALL|BYSCORE|RANGE)?|P?TTL|TYPE|INFO|DBSIZE"
        r"|L(RANGE|LEN|INDEX)|S(MEMBERS|ISMEMBER|CARD|SCAN|TRLEN)|X(RANGE|REVRANGE|LEN|READ)|P?SUBSCRIBE|MULTI|WATCH"
    )

    def requests(self, data: bytes) -> list[tuple[bytes, Request]]:
        self.unsent += data
        raw, commands, at = bytes(self.unsent), [], 0
        try:
            while at < len(raw):
                words, at = self._command(raw, at)
                commands.append(words)
        except EOFError:
            return []
        except ValueError:
            self.unsent.clear()
            return super().requests(raw)
        self.unsent.clear()
        names = [text(words[0]).upper() for words in commands]
        lines = [
            [name] if name in ("AUTH", "HELLO") else [name, *map(readable, words[1:])]
            for name, words in zip(names, commands, strict=True)
        ]
        if {*names} <= {"AUTH", "HELLO", "SELECT", "CLIENT", "PING"}:
            return [(raw, Request(" ".join(names), lines, "greeting", False))]
        keys = [text(key) for key in commands[0][1:2] if len(key) <= _LONGEST_NAME and len(commands) == 1]
        writes = not all(map(self._READS.fullmatch, names))
        return [(raw, Request(" ".join([*dict.fromkeys(names), *keys]), lines, "step", writes))]

    @staticmethod
    def _command(raw: bytes, at: int) -> tuple[list[bytes], int]:
        def number(mark: bytes) -> int:
            nonlocal at
            if at < len(raw) and not raw.startswith(mark, at):
                raise ValueError("no RESP array")
            if (end := raw.find(b"\r\n", at)) < 0:
                raise EOFError
            digits, at = raw[at + 1 : end], end + 2
            if not digits.isdigit():
                raise ValueError("no length")
            return int(digits)

        words = []
        for _ in range(number(b"*")):
            size = number(b"$")
            words.append(raw[at : at + size])
            if (at := at + size + 2) > len(raw):
                raise EOFError
        if not words:
            raise ValueError("an empty command")
        return words, at
