"""What every protocol provides, and the fall-back for one that is not known."""

from typing import Any, Literal, NamedTuple

from dejarun._values import Data

MALFORMED = (ValueError, LookupError, RecursionError, OverflowError, TypeError, AttributeError)
END = "end"  # stored in place of a reply, when the server has hung up
Role = Literal["step", "opening", "greeting", "chore", "aside"]


class Request(NamedTuple):
    """What a client sent, as far as it is stored and compared.

    Attributes:
        name: A short title, such as `find shop.orders`.
        content: It leaves out passwords, and numbers that depend on what the connection did before.
        role: A `step` is numbered, and so is an `opening`, which any new connection needs. A `chore`, such as a ping,
            may be made more or less often by a replay. A `greeting` is a chore that any new connection needs, and
            that holds nobody's data. An `aside` is not recorded, and its reply joins those of the step before it.
        writes: Whether it changes something on the server. None where the protocol does not tell.
        prepares: It acts on this connection alone. A fork that goes live later sends it first.
        asks_model: For a call to a model: the body of the HTTP request that it amounts to.
        message: The protocol's own note, for `resent`.
        concludes: It puts the steps before it into effect, as a commit does. If one of those was live, so is this.
    """

    name: str
    content: Data
    role: Role = "step"
    writes: bool | None = None
    prepares: bool = False
    asks_model: bytes | None = None
    message: Any = None
    concludes: bool = False


class Protocol:
    """Follows one connection. This base class knows nothing: each write is a request, and replies are bytes."""

    name = "socket"
    what = "socket"  # the word for it in a fork's flags: `db`, `model`, or else its host
    takes_turns = False  # a reply always belongs to the latest request
    scrambles = False  # its login answers a challenge, and so cannot be sent a second time
    is_a_tunnel = False  # what follows is another protocol
    database = ""
    path = ""  # with `headers`: what a WebSocket was opened with
    unasked: Request | None = None  # a step that the server has just begun
    other_model: str | None = None  # the one that a fork asks for, where the connection itself names a model

    def __init__(self) -> None:
        self.unsent = bytearray()  # the start of a request
        self.unread = bytearray()  # the start of a reply
        self.headers: list[list[str]] = []
        self._logins = 0

    def requests(self, data: bytes) -> list[tuple[bytes, Request]]:
        """The requests that these bytes from the client complete, each with the bytes to send for it."""
        return [(data, Request("send", readable(data)))]

    def replies(self, data: bytes) -> list[Data]:
        """The answers to store for these bytes from the server."""
        return [data]

    def wire(self, stored: Data) -> bytes:
        """The bytes that the client gets for one of `replies`, in a recording and in a replay."""
        return stored if isinstance(stored, bytes) else b"".join(map(b"".join, stored))

    def contents(self, stored: Data) -> Data:
        """The named values in one of `replies`, where its bytes do not show them to the redactor."""
        return None

    @classmethod
    def describe(cls, stored: list[Data]) -> Data:
        """All the replies to a request, for people."""
        return readable(b"".join(Protocol().wire(each) for each in stored))

    def login(self) -> Request:
        """The next message of a login. Nothing of it is stored."""
        self._logins += 1
        return Request("login", {"login": self._logins}, "greeting", False)

    def change_hands(self) -> None:
        """Another run has borrowed the connection. Its replay will have a new one."""

    def offers(self) -> bytes:
        """The tools that a model's server may run on this connection, as the body of a request would list them."""
        return b"{}"

    def ends_model_reply(self, stored: Data) -> bool:
        return False

    def resent(self, raw: bytes, request: Request, rewritten: bytes | None = None) -> bytes:
        """The bytes that a fork sends for a request. Its server has missed what came from the tape."""
        return raw

    def retold(self, stored: Data) -> list[bytes]:
        """What tells a server of the reply that has just ended with `stored`, and that it did not give."""
        return []

    def undoes_preparing(self, request: Request) -> bool:
        """Whether the steps that prepared for this request no longer count after it."""
        return False


class Framed(Protocol):
    """A protocol whose messages state their length.

    A reply is stored as a list of fields, so that redacting one cannot run over into the length of the next.
    """

    def size(self, data: bytearray, from_client: bool) -> int | None:
        """The length of the message that `data` starts with, or None if that is not known yet."""
        raise NotImplementedError

    def read(self, messages: list[bytes]) -> Request:
        """What the messages of one write ask for."""
        raise NotImplementedError

    def fields(self, message: bytes) -> Data:
        return [message]

    def whole(self, buffer: bytearray, data: bytes, from_client: bool) -> list[bytes]:
        """Add `data` to `buffer`, and take the whole messages out."""
        buffer += data
        messages = []
        while buffer and (size := self.size(buffer, from_client)) is not None and size <= len(buffer):
            if not size:
                raise ValueError("a message states that it has no length")
            messages.append(bytes(buffer[:size]))
            del buffer[:size]
        return messages

    def requests(self, data: bytes) -> list[tuple[bytes, Request]]:
        if not (messages := self.whole(self.unsent, data, True)):
            return []
        raw = b"".join(messages)
        try:
            return [(raw, self.read(messages))]
        except MALFORMED:
            return [(raw, Request("send", readable(raw)))]

    def replies(self, data: bytes) -> list[Data]:
        stored = []
        for message in self.whole(self.unread, data, False):
            try:
                stored.append(self.fields(message))
            except MALFORMED:
                stored.append([message])
        return [stored] if stored else []


def readable(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def little(data: bytes | bytearray) -> int:
    return int.from_bytes(data, "little")


def big(data: bytes | bytearray) -> int:
    return int.from_bytes(data, "big")


def http_head(head: bytes) -> tuple[str, list[list[str]]]:
    """The first line of a request or a response, and its headers."""
    first, *lines = head.decode("latin-1").split("\r\n")
    return first, [[name, value.strip()] for name, _, value in (line.partition(":") for line in lines if line)]
