"""A replay with CHANGES that make it a new run. For each call it chooses: set, live, tape, default, allow, or stop."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from dejarun._boundaries.network.replaying import LINKED
from dejarun._engine import callers, context, source_digests
from dejarun._engine.changes import Changes, hosted_in, is_model, names
from dejarun._engine.replay import messages
from dejarun._engine.replay.ambient_values import MISSING
from dejarun._engine.replay.crossing import TapedCrossing
from dejarun._engine.replay.player import Player
from dejarun._engine.replay.tape_index import Entry
from dejarun._engine.run import Lane
from dejarun._engine.seam import Call, Codec, Crossing, GoLive, NotOnTape
from dejarun._errors import DejarunError, Divergence
from dejarun._fork import credentials, edits, idle_changes, mcp_child, mcp_traffic, variables
from dejarun._fork.crossing import ForkedCrossing
from dejarun._providers import rewrite, stored_conversations
from dejarun._providers.endpoints import format_of, host_of
from dejarun._redaction import http
from dejarun._tape.records import NATIVE_FILES, ORIGIN, TOOLS
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._engine.paths import Paths
    from dejarun._engine.record.crossing import LiveCrossing
    from dejarun._redaction.redactor import Redactor
    from dejarun._settings import Settings
    from dejarun._tape.reader import Recording

T = TypeVar("T")
_FOR_DEADLINES = ("loop", "monotonic")


class Fork(Player):
    """Attributes: `departed`, once an answer was not the tape's; `in_flight`, the live answers being waited for."""

    def __init__(
        self, recording: Recording, paths: Paths, settings: Settings, redactor: Redactor, shadow: str, changes: Changes
    ) -> None:
        super().__init__(recording, paths, settings, redactor, shadow, changes)
        self.is_fork, self.goes_live = True, changes.goes_live
        self.has_generated = False  # a live model was asked for more than embeddings
        self.replaced: set[int] = set()  # the ids of the recorded steps that were live or set
        self._conversations = stored_conversations.Conversations()
        self.departed = False
        self.in_flight: set[object] = set()
        self.asked_for: set[str] = set()  # the tools that the model's latest new reply called
        self._live: list[dict[str, str]] = []
        self._model_calls = 0
        self._has_taped_pool = False
        self._hosts: dict[str, bool] = {}
        self._mcp = mcp_traffic.Traffic(recording, self.index, self.matcher)
        self._mcp_children: list[mcp_child.ChildCrossing] = []
        self._live_mcp_calls: list[str] = []  # by name, until their requests are sent
        with context.passthrough():
            self._caller = dict(os.environ)
        if self.goes_live:
            taped = self.facts("env")
            for name, value in credentials.from_caller(taped, self._caller).items():
                if value and taped[name]:
                    paths.treat_alike(urlsplit(value).netloc, urlsplit(taped[name]).netloc)
                taped[name] = value
        redactor.learn_environment({name: value for name, value in changes.env.items() if value})
        self.facts("env").update(changes.env)

    # Choosing

    def begin(self, lane: Lane, call: Call) -> Crossing:
        if call.kind != "http":
            return self._choose(lane, call)
        with context.passthrough():
            call = self.informed(call)
            is_kept = self.goes_live and stored_conversations.is_concerned(call.request)
        crossing = self._choose(lane, call)
        if is_kept and isinstance(crossing, ForkedCrossing | TapedCrossing):
            self._conversations.note(call.request, crossing.keep_reply())
        return crossing

    def _choose(self, lane: Lane, call: Call) -> Crossing:
        changes = self.changes
        is_the_request = self.is_request and not self.index.steps[0].used
        if call.kind == "socket" and not call.numbered and "zeromq" not in call.request:
            return self._begin_chore(lane, call)
        if call.kind in ("connect", "note", "wait") or is_the_request:
            # A live call makes its own connection, whatever became of the recorded one.
            origin = call.request.get("origin") if call.kind == "connect" else None
            if origin and {"model", "all"} & {*changes.live}:
                self._pass_over_failures(origin)
            if origin and self.goes_live and self.departed and not self._is_yet_to_fail(origin):
                raise NotOnTape(call.name)
            return super().begin(lane, call)
        with context.passthrough(), self._state_lock:
            message = mcp_traffic.message_of(call.kind, call.request)
            if of_live_tool := (tool := mcp_traffic.tool_called(message)) in self._live_mcp_calls:
                self._live_mcp_calls.remove(tool or "")
            if message and self.departed:
                entry = self._mcp.take(call, message)
            else:
                entry = self.matcher.take(lane.n, call.kind, call.request)
            early = self._must_replay(lane, call, entry)
            value = self._set_for(lane, call, entry)
            live = (
                of_live_tool
                or call.must_be_live
                or (not early and (self._in_live_tool(lane) or names(changes.live, call)))
            )
        if value is not MISSING:
            return self._edited(lane, call, entry or self._nearest(lane, call, changes.steps), value)
        if of_live_tool and mcp_traffic.has_session(call.request) and not names(changes.live, call):
            raise self.trouble(
                f"the MCP server of {tool} keeps sessions, and this one was opened on the tape. Add --live "
                f"{messages.pasteable('http:' + host_of(call.request['url']))} to open a new one. "
                "The tools that you did not name still replay."
            )
        if call.kind == "file":  # that boundary has asked `is_live` already, and acts on the answer
            live = context.thread.files_are_live
        elif call.kind == "process":
            live = self._is_process_live(call, live)
        if live:
            return self._go_live(lane, call, entry)
        if entry is None and not early:
            if call.kind == "tool" and call.name in changes.defaults:
                return self._edited(lane, call, None, changes.defaults[call.name])
            if names(changes.allow, call) and not (call.optional and call.kind != "http"):
                if call.kind == "file":
                    raise GoLive
                return self._go_live(lane, call, None)
        if call.kind == "input" and entry is not None and self.departed:
            self.drift(
                "miss", "", f"the recorded input of step {self.number(entry)} was used again, not asked for anew"
            )
        return self._from_tape(lane, call, entry)

    def _begin_chore(self, lane: Lane, call: Call) -> Crossing:
        """A socket's chores are live where it has a real connection. A live tool's listeners are real too."""
        is_of_a_listener = "bind" in call.request or "serve" in call.request
        if not (self.is_live(lane, "socket") if is_of_a_listener else call.request.get("extra", {}).get(LINKED)):
            return super().begin(lane, call)
        with context.passthrough(), self._state_lock:
            entry = self.matcher.take(lane.n, call.kind, call.request)
        return self._go_live(lane, call, entry)

    def _pass_over_failures(self, origin: str) -> None:
        """A live model is asked, although its host could not be reached in the recording."""
        with context.passthrough(), self._state_lock:
            origin, host = self.paths.neutral(origin), urlsplit(origin).netloc
            steps = (entry for entry in self.index.steps if entry.begin.kind == "http")
            there = [e for e in steps if f"{self.paths.neutral(e.begin.request['url'])}/".startswith(f"{origin}/")]
            failed = [entry for entry in there if not entry.used and entry.begin.request["method"] == "CONNECT"]
            if not failed or self._is_early(failed[0]):
                return
            served = any(is_model("http", self.recording.request(entry.begin)) for entry in there)
            if served or credentials.is_model_host(host, self._caller):
                for entry in failed:
                    self.index.skip(entry)
                self._depart(None)

    def _is_yet_to_fail(self, origin: str) -> bool:
        """Whether the tape has a failed connection left for an origin, and no model is served there."""
        there = [e for e in self.index.steps if e.begin.kind == "http" and e.begin.request["url"].startswith(origin)]
        failed = any(not entry.used and entry.begin.request["method"] == "CONNECT" for entry in there)
        return failed and not any(is_model("http", self.recording.request(entry.begin)) for entry in there)

    def _is_process_live(self, call: Call, named: bool) -> bool:
        if "output" in call.request:  # of all the children that inherit a stream
            return names(self.changes.live, call)
        if "start" in call.request:  # a pool, whose workers must be real if any of its jobs may be
            self._has_taped_pool |= not (named := named or names([*self.changes.live, *self.changes.allow], call))
        elif named and "function" in call.request and self._has_taped_pool:
            raise self.diverged(["This job is live, and its pool was started on the tape. Add --allow process."])
        return named and call.numbered

    def is_live(self, lane: Lane, kind: str) -> bool:
        if self._in_live_tool(lane):
            return True
        # What a tool that we cannot intercept is going to write is not known when it opens the file.
        whats = [*self.changes.live, *(self.changes.allow if self._in_unseen_tool else ())]
        named = kind in whats or "all" in whats
        return named and not any(self._is_early(entry) for entry in self.index.unused_steps())

    @property
    def _in_unseen_tool(self) -> bool:
        return any(not self.facts(TOOLS).get(name) for name in self.asked_for)

    @staticmethod
    def _in_live_tool(lane: Lane) -> bool:
        return lane.scope is not None and lane.scope.live and not lane.scope.over

    def _is_early(self, entry: Entry) -> bool:
        return self.changes.start > 1 and (self.number(entry) or self.changes.start) < self.changes.start

    def _must_replay(self, lane: Lane, call: Call, entry: Entry | None) -> bool:
        """Whether a call comes before `--from`."""
        if self.changes.start <= 1:
            return False
        if entry is not None and entry.begin.numbered:
            return self._is_early(entry)
        mine = (each for each in self.index.unused_steps() if each.begin.lane == lane.n or not call.numbered)
        return (first := next(mine, None)) is not None and self._is_early(first)

    def _nearest(self, lane: Lane, call: Call, ids: dict[str, Data]) -> Entry | None:
        """The step that a changed request stands in the place of, if it is one of `ids`."""
        entry = self.matcher.next_step(lane.n, call.kind)
        is_it = entry is not None and str(entry.begin.id) in ids and entry.begin.name == call.name
        return entry if is_it else None

    def _set_for(self, lane: Lane, call: Call, entry: Entry | None) -> Data:
        steps = self.changes.steps
        if (entry := entry or self._nearest(lane, call, steps)) is not None and str(entry.begin.id) in steps:
            return steps[str(entry.begin.id)]
        return self.changes.tools.get(call.name, MISSING) if call.kind == "tool" else MISSING

    def _depart(self, entry: Entry | None) -> None:
        if entry is not None and entry.begin.kind == "tool":
            self.index.skip_inside(entry)
        if not self.departed:
            self.departed = True
            self.index.forget_turns()
            for child in self._mcp_children:
                child.leave_the_recording()

    def _taped(self, lane: Lane, entry: Entry, copy: LiveCrossing | None) -> Crossing:
        if not mcp_child.is_server(entry):
            return super()._taped(lane, entry, copy)
        self._mcp_children.append(child := mcp_child.ChildCrossing(self, lane, entry, copy))
        if self.departed:
            child.leave_the_recording()
        return child

    def _edited(self, lane: Lane, call: Call, original: Entry | None, value: Data) -> Crossing:
        self._depart(original)
        try:
            with context.passthrough():
                entry = edits.entry_for(call, value, original, self._sample(call))
        except Exception as error:
            raise self.trouble(f"the value for {call.kind} {call.name} does not fit: {error}") from None
        if original is not None:
            self.replaced.add(original.begin.id)
            original.used = True
            kept = {event for _, event in entry.answers}
            for _, event in original.answers:
                if event is not None and event not in kept:
                    self.order.drop(event)
            self._recent.append(original)
        if is_model(call.kind, call.request):
            self.asked_for = (
                {each.get("name") for each in value.get("tool_calls") or ()} if type(value) is dict else set()
            )
        crossing = TapedCrossing(self, lane, entry, self._copy(lane, call), stands_in="")
        crossing.origin = "edited"
        self.declare(ORIGIN, str(crossing.id), "edited")
        return crossing

    def _sample(self, call: Call) -> Data:
        """A recorded result of this tool, or else of another MCP tool."""
        kin = [entry for entry in self.index.steps if entry.begin.kind == "tool"] if call.kind == "tool" else []
        same = [entry for entry in kin if entry.begin.name == call.name]
        kin = same or [entry for entry in kin if "extra" in entry.begin.request and "extra" in call.request]
        return next((a.value for entry in kin for a, _ in entry.answers if a.op == "result" and not a.error), None)

    def _go_live(self, lane: Lane, call: Call, replaced: Entry | None) -> Crossing:
        outgoing = None
        if call.numbered:
            with context.passthrough():
                self._check_variables(call)
        if call.kind == "http":
            with context.passthrough():
                self._check_credentials(call)
                if is_model(call.kind, call.request):
                    call, outgoing = self._without_stored_conversation(*self._rewritten(call), replaced)
                    self._check_hosted_tools(outgoing or call.request, replaced)
        elif call.kind == "socket" and "url" in (opening := call.request.get("extra", {})):
            with context.passthrough():
                self._check_credentials(call._replace(request=opening))
                if "body" in opening:  # a server that hears speech answers unasked
                    self._check_hosted_tools(opening, replaced)
        elif mcp_traffic.is_mcp_tool(call.kind, call.request):
            with context.passthrough():
                if self._mcp.is_in_a_child(call.name) and not {"process", "all"} & {*self.changes.live}:
                    raise self.trouble(
                        f"{call.name} runs in an MCP server that is a child process, and that was started on the tape. "
                        "Add --live process. The tools that you did not name still replay."
                    )
            self._live_mcp_calls.append(call.name)
        if replaced is not None:
            self.replaced.add(replaced.begin.id)
            self.index.skip(replaced)
        if call.numbered:
            self._depart(replaced)
            self.order.hurried = True
            self._live.append({"kind": "model" if is_model(call.kind, call.request) else call.kind, "name": call.name})
        assert self.journal is not None
        crossing = ForkedCrossing(self, self.journal.begin(lane, call), call, outgoing)
        self.declare(ORIGIN, str(crossing.id), "live")
        return crossing

    def _rewritten(self, call: Call) -> tuple[Call, dict[str, Data] | None]:
        """The call as the new tape keeps it, and the request to send if that is another."""
        changes = self.changes
        self._model_calls += 1
        self.has_generated |= format_of(urlsplit(call.request["url"]).path) != "embeddings"
        if changes.max_calls is not None and self._model_calls > changes.max_calls:
            raise self.diverged([f"Stopped: this would be more than {changes.max_calls} live model calls."])
        model = changes.model or changes.snapshots.get(rewrite.requested_model(call.request) or "")
        outgoing = rewrite.rewrite(call.request, model, changes.params)
        if outgoing is None:
            return call, None
        extra = call.request["extra"] | {"rewritten": {"model": model, "params": changes.params}}
        return call._replace(request=call.request | {"extra": extra}), outgoing

    def _without_stored_conversation(
        self, call: Call, outgoing: dict[str, Data] | None, replaced: Entry | None
    ) -> tuple[Call, dict[str, Data] | None]:
        """The same pair, for a request that adds nothing to a conversation which the provider keeps."""
        if not (name := stored_conversations.conversation_of(call.request)) or "all" in self.changes.live:
            return call, outgoing
        try:
            outgoing = self._conversations.detached(outgoing or call.request)
        except stored_conversations.NotOnTheTape:
            why = f"This request was not sent: it would add to the real conversation {name}, which the provider keeps."
            cure = "The tape does not hold all its items. Answer the step with --set, or fork a run that began it."
            raise self.diverged([why, cure], replaced) from None
        extra = call.request["extra"]
        extra = extra | {"rewritten": extra.get("rewritten", {}) | {"conversation": name}}
        return call._replace(request=call.request | {"extra": extra}), outgoing

    def _check_variables(self, call: Call) -> None:
        if found := self.ignored_variables(call.request):
            raise self.trouble(
                f"a live call would carry, or be steered by, the recording's {' and '.join(found)}, which you have "
                f"set to something else. {variables.ways_out(found)}"
            )

    def ignored_variables(self, request: Data = None) -> list[str]:
        """The variables that matter to a live request, or to the project, and that the caller has set in vain."""
        caller = {name: value for name, value in self._caller.items() if name not in self.changes.env}
        return variables.steering(request, self.facts("env"), caller, self.state(variables.Reads), self._code)

    def _code(self) -> str:
        """The project's files that the run reads live."""
        paths = {*self.sources_read, *source_digests.files()}
        files = (source_digests.read(os.path.join(self.paths.project, path)) for path in paths)
        return "\n".join(file.decode(errors="replace") for file in files if file)

    def _check_hosted_tools(self, request: dict[str, Data], replaced: Entry | None) -> None:
        named = {*self.changes.live, *self.changes.allow}
        offered = () if "all" in named else hosted_in(http.decode_body(request["headers"], request["body"]))
        if barred := sorted({whats[0] for whats in offered if named.isdisjoint(whats)}):
            flags = " ".join(f"--allow {messages.pasteable(what)}" for what in barred)
            why = "This request was not sent: it lets the provider run a tool that can act, and no tape can stop that."
            raise self.diverged([why, f"To let it, add {flags}"], replaced)

    def require_keys(self, request: dict[str, Data]) -> None:
        """Stop if a live request's URL or headers hold a placeholder where a key belongs."""
        if credentials.holds_placeholder(request):
            taped = self.recording.facts.get("env", {})
            raise self.trouble(credentials.missing_message(credentials.missing_for(request, taped, self._caller)))

    def _check_credentials(self, call: Call) -> None:
        self.require_keys(request := call.request)
        host = urlsplit(request["url"]).netloc
        if host not in self._hosts:
            whats = (what.partition(":") for what in (*self.changes.live, *self.changes.allow))
            by_name = [f"http:{place}" for kind, _, place in whats if kind in ("http", "socket")]
            as_plain = Call("http", call.name, {"url": f"http://{host}/", "body": b""})
            vouched = names(by_name, as_plain) or not credentials.tape_chose(request["url"], self.recording, self._own)
            self._hosts[host] = vouched
        # A gRPC channel may add a key of its own.
        if not self._hosts[host] and (request["url"].startswith("grpc:") or self.redactor.data(request) != request):
            raise self.trouble(
                f"a live call would send a key to {host}, and only the tape names that host. If you trust it, set the "
                f"variable that holds its address, or add --allow {messages.pasteable(f'http:{host}')}"
            )

    @cached_property
    def _own(self) -> str:
        """The caller's environment, and the project's files that the run reads live."""
        files = (source_digests.read(os.path.join(self.paths.project, path)) for path in self.sources_read)
        return "\n".join([*self._caller.values(), *(file.decode(errors="replace") for file in files if file)])

    def trouble(self, message: str) -> Divergence:
        """Stop, because dejarun cannot do what was asked."""
        self.problem = self.problem or DejarunError(messages.printable(message))
        return self.diverged([message])

    # Where a fork is freer than a replay

    def value(self, lane: Lane, source: str, live: Callable[[], T], codec: Codec[T], clock: bool) -> T:
        real_waits = self.goes_live and self.departed and source in _FOR_DEADLINES and callers.caller().file is None
        if not (real_waits or self._in_live_tool(lane)):
            return super().value(lane, source, live, codec, clock)
        assert self.journal is not None
        fresh = (lambda: self.ambient.clock(source, MISSING, live)) if real_waits else live
        return self.journal.value(lane, source, fresh, codec, clock)

    def fact(self, table: str, key: str, live: Callable[[], Data]) -> Data:
        value = super().fact(table, key, live)
        self.declare(table, key, value)
        return value

    def has_live_calls_pending(self) -> bool:
        return bool(self.in_flight)

    @property
    def _waits_for_real(self) -> bool:
        return self.goes_live and self.departed

    def on_stall(self, nothing_left: bool) -> bool:
        if self._waits_for_real and (self.in_flight or any(loop.has_timers for loop in list(self._loops))):
            return False
        return super().on_stall(nothing_left)

    def on_deadlock(self) -> None:
        if not self._waits_for_real:
            super().on_deadlock()

    def tolerates(self, difference: str, entry: Entry) -> bool:
        if self._is_early(entry):
            return difference == "order"
        if difference == "sent":
            # A write goes to the shadow, and so does no harm, unless it is the work of a tool that we cannot stop.
            return entry.begin.kind == "file" and not self._in_unseen_tool and not self._is_read_natively(entry)
        return difference != "request" or self.changes.loose

    def _is_read_natively(self, entry: Entry) -> bool:
        """Whether native code would get this file's recorded content, in place of what the fork wrote."""
        copies = self.recording.facts.get(NATIVE_FILES, {}).values()
        return any(copy["path"] == entry.begin.request.get("path") and copy["kind"] == "file" for copy in copies)

    def stands_in(self, entry: Entry) -> str | None:
        is_mcp = mcp_traffic.is_mcp_tool(entry.begin.kind, entry.begin.request)
        if self.departed and is_mcp and not self._is_server_live(entry.begin.name):
            return ""  # MCP numbers its requests, so once one is left out the server's recorded answers no longer fit
        return super().stands_in(entry)

    def _is_server_live(self, tool: str) -> bool:
        """Whether an MCP tool's server is live for all its tools. Beside a named tool, it is live for that alone."""
        live = self.changes.live
        if any(what.startswith("tool:") for what in (*live, *self.changes.allow)):
            return False
        with context.passthrough():
            if posts := self._mcp.posts(tool):
                return names(live, Call("http", "", posts[0]))
        return bool({"process", "all"} & {*live})

    def uncaptured(self, what: str, cure: str) -> None:
        lane = context.enclosing_lane()
        if "all" in self.changes.live or (lane is not None and self._in_live_tool(lane)):
            assert self.journal is not None
            return self.journal.uncaptured(what, cure)
        super().uncaptured(what, cure)

    def is_edited(self) -> bool:
        return self.departed or bool(self.changes.env) or super().is_edited()

    def ended(self, exit_code: int | None, exception: dict[str, Data] | None) -> None:
        """A new run may end as it likes, provided that its changes had their chance. A new crash speaks for itself."""
        if self.divergence is not None or (exception and not self.facts("outcome").get("exception")):
            return
        if lines := idle_changes.complaint(self):
            self.diverged(lines)
        elif "model" in self.changes.live:
            for step in idle_changes.unread_model_calls(self)[:1]:
                self.drift(
                    "miss", "", f"step {step.n} looks like a model call that dejarun cannot read, so it was replayed"
                )

    def live_calls(self) -> list[dict[str, str]]:
        return list(self._live)

    def report(self) -> dict[str, Any]:
        report = super().report()
        return report if self.divergence else report | {"verdict": "forked"}
