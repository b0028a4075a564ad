"""Makes a fork's call live: checks what it would send, and records it while the rest of the replay goes on."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from dejarun._engine import context, source_digests
from dejarun._engine.record.crossing import LiveCrossing
from dejarun._engine.replay import messages
from dejarun._engine.seam import PLAIN, Awaited, Call, Codec, Crossing, Lane, Listener
from dejarun._engine.variable_reads import Reads
from dejarun._fork import credentials, variables
from dejarun._kinds import KINDS
from dejarun._kinds.http.kind import is_model
from dejarun._kinds.kind import Request
from dejarun._redaction.known_secrets import has_placeholder
from dejarun._tape.records import ORIGIN, Position
from dejarun._values import Data

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from dejarun._engine.replay.matching import Entry
    from dejarun._fork.handlers import Handler
    from dejarun._fork.policy import Fork

T = TypeVar("T")
Relay = Callable[["Fork", Lane, Call], "ForkedCrossing"]  # starts a call that dejarun makes in the program's stead


class LiveCalls:
    """Attributes: `env`, the caller's own environment, from which keys and addresses come."""

    def __init__(self, fork: Fork) -> None:
        self._fork, self._player, self._changes = fork, fork.player, fork.changes
        self._reads = fork.player.state(Reads)
        self._reads_checked = -1  # how many there had been when none was last found to differ
        self._hosts: dict[str, bool] = {}  # whether a key may be sent to each
        with context.passthrough():
            self.env = dict(os.environ)
        taped = fork.player.facts("env")
        for name, value in credentials.from_caller(taped, self.env).items() if fork.changes.goes_live else ():
            if value and taped[name]:
                fork.player.paths.treat_alike(urlsplit(value).netloc, urlsplit(taped[name]).netloc)
            taped[name] = value
        fork.player.redactor.learn_environment({name: value for name, value in fork.changes.env.items() if value})
        taped.update(fork.changes.env)

    def begin(self, handler: Handler, lane: Lane, call: Call, replaced: Entry | None) -> Crossing:
        """Start a live call, in place of the recorded one `replaced`. Raises a divergence if it must not be made."""
        fork, player = self._fork, self._player
        for notice in player.before_live_calls:
            notice()
        if not (is_a_models := is_model(call.kind, call.request)):
            fork.books.check_live(lane, call)
        with context.passthrough():
            if call.numbered and (found := self.ignored_variables(call.request)):
                raise fork.findings.give_up(
                    f"a live call would carry, or be steered by, the recording's {' and '.join(found)}, which you "
                    f"have set to something else. {variables.ways_out(found)}"
                )
            call, outgoing = handler.before_going_live(call, replaced)
        if replaced is not None:
            fork.replaced.add(replaced.begin.id)
            player.matcher.skip(replaced)
        if call.numbered:
            fork.depart(replaced)
            player.order.hurried = True
            fork.findings.live.append({"kind": "model" if is_a_models else call.kind, "name": call.name})
        crossing = outgoing(fork, lane, call) if callable(outgoing) else ForkedCrossing(fork, lane, call, outgoing)
        player.declare(ORIGIN, str(crossing.id), "live")
        return crossing

    def ignored_variables(self, request: Data = None) -> list[str]:
        """The variables that matter to a live request, or to the project, and that the caller has set in vain."""
        if (count := len(self._reads.by_anyone) + len(self._reads.by_the_project)) == self._reads_checked:
            return []
        caller = {name: value for name, value in self.env.items() if name not in self._changes.env}
        if not (differing := variables.read_otherwise(self._player.facts("env"), caller, self._reads)):
            self._reads_checked = count
            return []
        code = self._text_of({*self._player.sources_read, *source_digests.files()})
        return variables.steering(differing, request, self._reads, code)

    def _text_of(self, paths: Iterable[str]) -> str:
        files = (source_digests.read(os.path.join(self._player.paths.project, path)) for path in paths)
        return "\n".join(file.decode(errors="replace") for file in files if file)

    @cached_property
    def _trusted_text(self) -> str:
        """What may vouch for a host: the caller's environment, and the project's files that the run reads live."""
        return "\n".join([*self.env.values(), self._text_of(self._player.sources_read)])

    def require_keys(self, request: Request) -> None:
        """Stop if a live request's URL or headers hold a placeholder where a key belongs."""
        headers = (value for name, value in request["headers"] if name.lower() != "cookie")
        if has_placeholder(" ".join([request["url"], *headers])):
            missing = credentials.missing_for(request, self._player.recording.facts.get("env", {}), self.env)
            from dejarun._fork import tokens

            of_a_token = None if missing else tokens.missing_message(self._player.index.tape, request)
            raise self._fork.findings.give_up(of_a_token or credentials.missing_message(missing))

    def check_keys(self, request: Request) -> None:
        """Stop before a request goes without its key, or takes a key to a host that only the tape names."""
        self.require_keys(request)
        url, host = request["url"], urlsplit(request["url"]).netloc
        if host not in self._hosts:
            whats = (what.partition(":") for what in self._changes.named)
            by_name = [f"http:{place}" for kind, _, place in whats if kind in ("http", "socket")]
            is_named = KINDS["http"].is_named(by_name, Call("http", "", {"url": f"http://{host}/", "body": b""}))
            self._hosts[host] = is_named or not self._tape_chose(host.rpartition("@")[2])
        # A gRPC channel may add a key of its own.
        if not self._hosts[host] and (url.startswith("grpc:") or self._player.redactor.data(request) != request):
            raise self._fork.findings.give_up(
                f"a live call would send a key to {host}, and only the tape names that host. If you trust it, set the "
                f"variable that holds its address, or add --allow {messages.pasteable(f'http:{host}')}"
            )

    def check_login(self, address: str, lacks_password: bool) -> None:
        """Stop before a socket logs in with a placeholder, or gives a password to a host that only the tape names."""
        if lacks_password:
            raise self._fork.findings.give_up(
                f"a live login to {address} needs its password, and the tape holds only a placeholder. "
                "Export the variable that holds it, and try again."
            )
        flags = [what for what in self._changes.named if what.startswith("socket:")]
        is_named = KINDS["socket"].is_named(flags, Call("socket", address, {"address": address}))
        if not is_named and self._tape_chose(address.rpartition(":")[0] or address):
            raise self._fork.findings.give_up(
                f"a live login would send a password to {address}, and only the tape names that host. If you trust "
                f"it, set the variable that holds its address, or add --allow socket:{address}"
            )

    def _tape_chose(self, host: str) -> bool:
        with context.passthrough():
            return credentials.tape_chose(host, self._player.recording, self._trusted_text)


class ForkedCrossing(LiveCrossing):
    """A live crossing of a fork. `watchers` see each answer's op and value, and whether it is the last."""

    def __init__(self, fork: Fork, lane: Lane, call: Call, outgoing: Request | None) -> None:
        journal = fork.player.journal
        assert journal is not None
        super().__init__(journal, lane, journal.write_intent(lane, call))
        self._fork, self.outgoing = fork, outgoing
        self.watchers: list[Callable[[str, Data, bool], object]] = []

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """Wait for the world, which is no stall. Afterwards raise any trouble that a watcher has met."""
        self._fork.in_flight.add(token := object())
        try:
            yield
        finally:
            self._fork.in_flight.discard(token)
        if (findings := self._fork.findings).problem is not None and findings.divergence is not None:
            raise findings.divergence

    def answer(self, op: str, live: Callable[[], T], codec: Codec[T] = PLAIN, **options: Any) -> T:
        self._fork.player.release_turn()
        with self._waiting():
            return super().answer(op, live, codec, **options)

    async def answer_async(self, op: str, live: Awaited[T], codec: Codec[T] = PLAIN, **options: Any) -> T:
        with self._waiting():
            return await super().answer_async(op, live, codec, **options)

    def gather(self, op: str, live: object, join: object) -> None:
        """The watchers must see each answer."""

    def listen(self, op: str, loop: AbstractEventLoop, deliver: Callable[[str, Data], None]) -> Listener:
        self._fork.in_flight.add(self)
        return super().listen(op, loop, deliver)

    def write(self, op: str, value: Data, error: dict[str, Data] | None, last: bool, at: Position) -> None:
        super().write(op, value, error, last, at)
        if last:
            self._fork.in_flight.discard(self)
        for watcher in self.watchers:
            watcher(op, value, last)
