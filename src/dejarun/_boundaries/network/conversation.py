"""Turns what a connection sends into steps and chores. `connection.py` adds what it receives."""

import errno
import math
import os
from collections import deque
from collections.abc import Callable
from typing import Any

from dejarun._boundaries.network import exchanges, logins, names, replaying
from dejarun._boundaries.network.exchanges import Exchange, Untaped
from dejarun._boundaries.network.links import (
    ForkLink,
    Link,
    SocketLink,
    Tls,
    bytes_acknowledged,
    socket_facts,
    tls_facts,
)
from dejarun._engine import context
from dejarun._kinds.http.ignored_hosts import is_ignored
from dejarun._kinds.kind import LINKED
from dejarun._providers import protocols
from dejarun._providers.protocols.base import Protocol, Request, readable
from dejarun._seal import audit
from dejarun._tape.records import SET_UP
from dejarun.ext import Call, Crossing, Data, Lane

_WRITES_OF_A_LOGIN = 8  # in a protocol that is not known, a password is looked for in so many


class Conversation:
    """Attributes: `link`, None while nothing is live; `facts`, what the program may ask about its socket."""

    def __init__(self, address: Any) -> None:
        lane = names.taping()
        self.target, self._greetings = names.named(address)
        self.address = audit.address_text(self.target)
        self.protocol = Protocol()
        self.link: Link | None = None
        self.loop: Any = None  # the event loop on which replies are pushed, if they are
        self.facts: dict[str, Data] = {}
        self.exchanges: deque[Exchange] = deque()  # from the earliest that may still get a reply
        self.in_a_fork = lane is not None and lane.run.goes_live
        self._opener = None if lane is None else lane.run
        self._is_set_up = lane is not None and lane.n == SET_UP
        self._is_ignored = lane is not None and is_ignored(f"//{self.address}", lane.run.settings.ignore_hosts)
        self._scram = logins.Scram()
        self._writes = 0
        self._bytes_sent: float = 0  # infinite once TLS adds its own
        self._user = self._opener  # the run that sent the latest request
        self._has_live_work = False  # in a fork: steps that are yet to be concluded
        self._is_encrypted = False  # by the program itself
        self._missed: list[tuple[Exchange | None, bytes | Tls]] = []  # what a fork's link has to be told first

    def _began(self, exchange: Exchange) -> None:
        raise NotImplementedError

    def _linked(self) -> None:
        raise NotImplementedError

    def is_taped_for(self, lane: Lane) -> bool:
        """Another run may borrow a connection only if replies cannot be those of a third."""
        if self._is_encrypted or lane.run.rules < 2:
            return False
        is_waited_for = self._is_set_up and type(self.protocol) is Protocol and self.loop is None
        return lane.run is self._opener or self.protocol.takes_turns or is_waited_for or not self.exchanges

    def detect(self, first: bytes, from_client: bool) -> None:
        if self.protocol.is_a_tunnel and from_client:
            self.protocol, self._writes = Protocol(), 0
        if type(self.protocol) is Protocol and not self._writes:
            self.protocol = protocols.detect(first, from_client) or self.protocol
            self._is_encrypted |= first.startswith((b"\x16\x03", b"SSH-") if from_client else b"SSH-")

    def requests(self, data: bytes) -> list[tuple[bytes, Request]]:
        """The requests that a write completes."""
        self.detect(data, from_client=True)
        self._writes += 1
        self._bytes_sent += len(data)
        lane = context.here()
        if lane is not None and lane.run is not self._user:
            self._user = lane.run
            self.protocol.change_hands()
        if type(self.protocol) is Protocol and self._writes <= _WRITES_OF_A_LOGIN and lane is not None:
            with context.passthrough():
                return [(data, Request("send", readable(logins.without_passwords(lane.run, data))))]
        unsent = bytes(self.protocol.unsent) if len(self.protocol.unsent) < len(data) else None
        try:
            return self.protocol.requests(data)
        except Exception as error:
            return [(self.give_up(error, unsent, self.protocol.unsent, data), Request("send", ""))]

    def give_up(self, error: Exception, before: bytes | None, pending: bytearray, data: bytes) -> bytes:
        """The protocol is not what it seemed. That costs the tape, and the bytes go on as they are."""
        self.protocol = Protocol()
        if (lane := context.enclosing_lane()) is not None:
            lane.run.abandon_tape(ValueError(f"what passes to and from {self.address} cannot be read: {error!r}"))
        return (bytes(pending) or data) if before is None else before + data

    def begin_opening(self, name: str, tls: Tls | None = None) -> Exchange:
        """A chore in which the connection is made or changed, and no request is sent."""
        lane = names.taping()
        self._bytes_sent += math.inf if tls else 0
        links = lane is not None and name == "connect" and replaying.may_go_live(lane, self.address)
        return self.begin(tls or b"", Request(name, name, "greeting", False), links)

    def begin(self, raw: bytes | Tls, request: Request, links: bool = False) -> Exchange:
        lane = context.here()
        if lane is not None and not self.is_taped_for(lane):
            audit.connecting(f"{self.address} that the program encrypts itself" if self._is_encrypted else self.address)
            lane = None
        if lane is not None and not lane.run.replaying and lane.run is not self._opener:
            exchanges.adopt(lane.run, self.address, self._greetings)
        call = self._call(request, links or (self.in_a_fork and self.link is not None))
        exchange = Exchange(self._crossing(lane, call, request), request, None if lane is None else lane.run)
        if lane is not None and self.protocol.what != "socket":
            lane.run.declare(replaying.WHATS, self.address, self.protocol.what)
        if self.in_a_fork and request.role == "step":
            self._has_live_work = (self._has_live_work or exchange.is_live) and not request.concludes
        if self.in_a_fork and request.name == "login" and exchange.is_live:
            self._check_login()
        if request.role == "greeting":
            if exchange.is_live and not self.in_a_fork:
                exchange.kept = exchanges.note_greeting(self._greetings, call, exchange.run)
            if self.protocol.scrambles and isinstance(raw, bytes):
                self._scram.sent(raw, exchange.is_live)
        elif exchange.is_live and lane is not None and not lane.run.replaying and lane.run.is_request:
            exchanges.adopt(lane.run, self.address, {})
        if self.in_a_fork and not exchange.is_live:
            self._miss(exchange, raw)
        self._began(exchange)
        return exchange

    def report_unseen_writes(self, sock: Any) -> None:
        """Native code may write to the descriptor of a socket. The kernel's count shows that."""
        if self.link is not None and not self.in_a_fork and bytes_acknowledged(sock) > self._bytes_sent:
            audit.connecting(f"{self.address} that is written to by its descriptor")

    def _check_login(self) -> None:
        if self._opener is not None and not self._opener.set_up().finished:
            replaying.check_login(self._opener, self.address, context.call_through(logins.has_only_a_placeholder))

    def question(self, what: str) -> Call:
        return self._call(Request(what, what, "chore"), linked=False)

    def _url(self) -> str:
        host = self.address if isinstance(self.target, tuple) else "localhost"
        secure = "version" in self.facts
        return f"{'wss' if secure else 'ws'}://{host.removesuffix(':443' if secure else ':80')}{self.protocol.path}"

    def _call(self, request: Request, linked: bool) -> Call:
        protocol, is_step = self.protocol, request.role in ("step", "opening")
        asked: dict[str, Data] = {"protocol": protocol.name, "address": self.address, "send": request.content}
        extra: dict[str, Data] = {"what": protocol.what}
        if not is_step:
            asked["tls"] = "version" in self.facts
            extra |= {LINKED: True} if linked else {}
        elif protocol.database:
            asked["database"] = protocol.database
        if is_step:
            extra["writes"] = request.writes
        if protocol.path and (request.role == "opening" or (self.in_a_fork and protocol.what == "model")):
            extra |= {"url": self._url(), "headers": protocol.headers}
            extra |= {"body": protocol.offers()} if self.in_a_fork else {}
        name = f"{request.name} {self.address}" if request.name in ("connect", "send") else request.name
        name = name if type(protocol) is Protocol else f"{protocol.name} {name}"
        return Call("socket", name, asked | {"extra": extra}, numbered=is_step and not self._is_ignored)

    def _crossing(self, lane: Lane | None, call: Call, request: Request) -> Crossing:
        if lane is None:
            return Untaped()
        if request.asks_model is not None:
            with context.passthrough():
                from dejarun._boundaries.http import common

            client = "websocket" if self.loop is None else "websocket on a loop"
            return common.begin(lane, client, "POST", self._url(), self.protocol.headers, request.asks_model)
        if call.numbered:
            is_due_live = request.concludes and self._has_live_work
            return replaying.conclude_live(lane, call) if is_due_live else lane.begin(call)
        is_needed = request.name in ("connect", "tls") and not self._is_ignored
        return exchanges.begin_chore(lane, call, is_needed or (request.role == "greeting" and bool(self._writes)))

    def _miss(self, exchange: Exchange, raw: bytes | Tls) -> None:
        request = exchange.request
        if self.protocol.undoes_preparing(request):
            self._missed = [each for each in self._missed if each[0] is None or not each[0].request.prepares]
        is_needed = request.role in ("greeting", "opening") or (request.prepares and request.asks_model is None)
        if is_needed or (type(self.protocol) is Protocol and exchange.is_step):
            self._missed.append((exchange, raw))

    def bytes_for(self, exchange: Exchange, raw: bytes) -> bytes:
        """What to really send for a request, on a link that is ready for it. Call it in `passthrough`."""
        self.go_online(exchange)
        outgoing = exchange.crossing.outgoing
        if self.in_a_fork:
            return self.protocol.resent(raw, exchange.request, outgoing["body"] if outgoing else None)
        return raw

    def go_online(self, exchange: Exchange) -> Link:
        """In a fork, make a link if there is none, and send on it what came from the tape and is still needed."""
        if not self.in_a_fork or self._opener is None or self._opener.set_up().finished:
            if self.link is None:  # a connection from a replay that is over
                raise ConnectionResetError(errno.ECONNRESET, os.strerror(errno.ECONNRESET))
            return self.link
        self._check_missed(self._opener.refuse)
        self.protocol.other_model = replaying.other_model(self._opener)
        link = self.link if isinstance(self.link, ForkLink) else ForkLink(self.target)
        while self._missed:
            earlier, raw = self._missed.pop(0)
            if isinstance(raw, Tls):
                link.start_tls(raw)
            else:
                link.send(raw if earlier is None else self.protocol.resent(raw, earlier.request))
            if earlier and earlier.was_answered and (self.protocol.takes_turns or not earlier.request.prepares):
                reply = link.discard_reply()
                if earlier.request.role == "opening" and self.protocol.path and reply.split()[1:2] != [b"101"]:
                    raise ConnectionRefusedError(f"{self._url()} answered {readable(reply[:200]).splitlines()[:1]}")
        if link is not self.link:
            self.link = link
            self._linked()
        return link

    def link_up(self, exchange: Any, sock: Any) -> dict[str, Any]:
        """Make a connected socket the link, or in a fork connect one of our own. Call it in `passthrough`."""
        if self.in_a_fork:
            return socket_facts(self.go_online(exchange).socket)  # type: ignore[attr-defined]
        self.link = SocketLink(sock)
        return socket_facts(sock)

    def secure(self, tls: Tls, own: Callable[[], Any]) -> dict[str, Any]:
        """Start TLS on a fork's link, or else take it from `own`. Call it in `passthrough`."""
        if not isinstance(link := self.link, ForkLink):
            return tls_facts(own())
        link.start_tls(tls)
        return tls_facts(link.socket)

    def _check_missed(self, refuse: Callable[[str], object]) -> None:
        earlier = [exchange for exchange, _ in self._missed if exchange is not None]
        flag = "db" if self.protocol.what == "db" else f"socket:{self.address}"
        if any(each.request.name == "login" for each in earlier):
            if self.protocol.scrambles:
                refuse(f"This is live, and the login to {self.address} came from the tape. Add --allow {flag}.")
            self._check_login()
        if type(self.protocol) is Protocol and any(each.is_step for each in earlier):
            refuse(
                f"This is live, and earlier steps on its connection came from the tape, so {self.address} never got "
                f"them.\nTo make them all live, add --live {flag}, without --from."
            )
