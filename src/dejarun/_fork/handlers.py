"""What a fork does differently for some kinds of call. HTTP and tools have files of their own."""

from __future__ import annotations

from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from dejarun._engine import context
from dejarun._engine.replay.findings import Observed
from dejarun._engine.seam import Call, Crossing, GoLive, Lane, NotOnTape
from dejarun._fork import credentials
from dejarun._kinds import KINDS
from dejarun._kinds.http.kind import is_model
from dejarun._kinds.kind import LINKED, Request

if TYPE_CHECKING:
    from dejarun._engine.replay.matching import Entry
    from dejarun._fork.live_calls import Relay
    from dejarun._fork.policy import Fork


class Handler:
    """Fits a fork's precedence to one kind of call. This base class is for the kinds that need nothing."""

    def __init__(self, fork: Fork) -> None:
        self.fork, self.player, self.changes = fork, fork.player, fork.changes

    def begin(self, lane: Lane, call: Call) -> Crossing:
        return self.fork.choose(self, lane, call, self.player.take(lane, call))

    def is_live(self, call: Call, is_named: bool) -> bool:
        """Whether a call is live, given whether the flags say so."""
        return is_named

    def from_tape(self, lane: Lane, call: Call, entry: Entry | None) -> Crossing:
        return self.fork.from_tape(lane, call, entry)

    def may_be_allowed(self, call: Call) -> bool:
        """Whether `--allow` applies. A call that the program can do without is not made for real."""
        return not call.optional

    def before_going_live(self, call: Call, replaced: Entry | None) -> tuple[Call, Request | Relay | None]:
        """Check a call, in `passthrough`. Returns it as the new tape keeps it, and any other request to send."""
        return call, None

    def tolerates_other_input(self, entry: Entry) -> bool:
        """Whether a recorded step may be sent something else than it was."""
        return False


class _AlwaysTaped(Handler):
    """Notes and waits, which reach nothing."""

    def begin(self, lane: Lane, call: Call) -> Crossing:
        return self.fork.from_tape(lane, call, self.player.take(lane, call))


class _Connecting(_AlwaysTaped):
    """An HTTP client's connections. A live call makes its own, whatever became of the recorded one."""

    def begin(self, lane: Lane, call: Call) -> Crossing:
        if self.changes.goes_live and (origin := call.request.get("origin")):
            with context.passthrough(), self.player.lock:
                failed, serves_a_model = self._recorded_at(origin)
                host, asks_a_model = urlsplit(origin).netloc, {"model", "all"} & {*self.changes.live}
                is_a_models = serves_a_model or credentials.is_model_host(host, self.fork.live_calls.env)
                if failed and is_a_models and asks_a_model and not self.fork.is_early(failed[0]):
                    # A live model is asked, although its host could not be reached in the recording.
                    while failed:
                        self.player.matcher.skip(failed.pop())
                    self.fork.depart(None)
            if self.fork.departed and (serves_a_model or not failed):
                raise NotOnTape(call.name)
        return super().begin(lane, call)

    def _recorded_at(self, origin: str) -> tuple[list[Entry], bool]:
        """The unused steps that failed to connect to an origin and, if there are any, whether a model is there."""
        neutral, player = self.player.paths.neutral, self.player
        steps = (entry for entry in player.index.steps if entry.begin.kind == "http")
        there = [e for e in steps if f"{neutral(e.begin.request['url'])}/".startswith(f"{neutral(origin)}/")]
        failed = [entry for entry in there if not entry.used and entry.begin.request["method"] == "CONNECT"]
        return failed, bool(failed) and any(is_model("http", player.recording.request(e.begin)) for e in there)


class _Sockets(Handler):
    def begin(self, lane: Lane, call: Call) -> Crossing:
        """A socket's housekeeping is live where it has a real connection. A live tool's listeners are real too."""
        if call.numbered or "zeromq" in call.request:
            return super().begin(lane, call)
        is_of_a_listener = "bind" in call.request or "serve" in call.request
        is_live = self.fork.is_live(lane, "socket") if is_of_a_listener else call.request.get("extra", {}).get(LINKED)
        entry = self.player.take(lane, call)
        return self.fork.live_calls.begin(self, lane, call, entry) if is_live else self.from_tape(lane, call, entry)

    def before_going_live(self, call: Call, replaced: Entry | None) -> tuple[Call, Request | None]:
        if "url" in (opening := call.request.get("extra", {})):  # a WebSocket's
            self.fork.live_calls.check_keys(opening)
            if "body" in opening:  # a server that hears speech answers unasked
                self.fork.http.models.check_hosted_tools(opening, replaced)
        return call, None


class _Files(Handler):
    def begin(self, lane: Lane, call: Call) -> Crossing:
        if (allowed := self.fork.allowed_files) and not call.must_be_live and allowed.looks_at_a_real_file(call):
            raise GoLive
        return super().begin(lane, call)

    def is_live(self, call: Call, is_named: bool) -> bool:
        """The boundary has chosen the real files or the shadow already, by asking `Run.is_live`."""
        return call.must_be_live

    def may_be_allowed(self, call: Call) -> bool:
        if not call.optional:
            if self.fork.allowed_files:
                self.fork.allowed_files.before_going_live(call)
            raise GoLive
        return False

    def tolerates_other_input(self, entry: Entry) -> bool:
        """A write goes to the shadow and does no harm, unless native code reads it or a new tool call makes it."""
        books = self.fork.books
        with context.passthrough(), self.player.lock:
            return not books.is_read_by_native_code(entry) and not books.branches.new_calls()


class _Processes(Handler):
    _has_taped_pool = False

    def is_live(self, call: Call, is_named: bool) -> bool:
        kind = KINDS[call.kind]
        if "output" in call.request:  # of all the children that inherit a stream
            return kind.is_named(self.changes.live, call)
        if "start" in call.request:  # a pool, whose workers must be real if any of its jobs may be
            is_named = is_named or kind.is_named(self.changes.named, call)
            self._has_taped_pool |= not is_named
        elif is_named and "function" in call.request and self._has_taped_pool:
            summary = "This job is live, and its pool was started on the tape. Add --allow process."
            raise self.fork.findings.diverge(Observed("refused", summary, call.name))
        return is_named and call.numbered


class _Input(Handler):
    def from_tape(self, lane: Lane, call: Call, entry: Entry | None) -> Crossing:
        if entry is not None and self.fork.departed:
            step = self.player.index.number(entry)
            sentence = f"the recorded input of step {step} was used again, not asked for anew"
            self.fork.findings.drift(Observed("result", "recorded input was used again", "input", sentence=sentence))
        return super().from_tape(lane, call, entry)


BY_KIND: dict[str, type[Handler]] = {
    "note": _AlwaysTaped, "wait": _AlwaysTaped, "connect": _Connecting, "socket": _Sockets,
    "file": _Files, "process": _Processes, "input": _Input,
}  # fmt: skip
