"""What a fork does with HTTP requests, and above all with live model calls."""

from __future__ import annotations

import _thread
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from dejarun._engine import context
from dejarun._engine.replay import messages
from dejarun._engine.replay.crossing import TapedCrossing
from dejarun._engine.replay.findings import Observed
from dejarun._engine.seam import Call, Crossing, Lane
from dejarun._fork import errands
from dejarun._fork.handlers import Handler
from dejarun._fork.live_calls import ForkedCrossing, Relay
from dejarun._kinds import KINDS
from dejarun._kinds.http.kind import is_model
from dejarun._kinds.kind import Request
from dejarun._providers import hosted_tools, rewrite, stored_conversations
from dejarun._providers.endpoints import compacts, counts_tokens, format_of, reply_fetched_from
from dejarun._providers.parts import MADE_UP
from dejarun._redaction import http
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._engine.replay.matching import Entry
    from dejarun._fork.bookkeeping.branches import Said
    from dejarun._fork.other_provider import OtherProvider
    from dejarun._fork.policy import Fork

_MOST_UNREAD = 8  # replies that are held, with their requests, before they are read
_GIVES_A_TOKEN = re.compile(r"(/token/?|:generateAccessToken)$")


def hosted_in(body: Data) -> list[list[str]]:
    """The WHATs that name each tool which acts, and which a model request lets the provider run."""
    try:
        body = json.loads(body) if isinstance(body, bytes) else body
    except ValueError:
        return []
    return [[f"tool:{name}" for name in each] for each in hosted_tools.acting(body if isinstance(body, dict) else {})]


class _Reply:
    """Gathers the reply to an HTTP call, live or taped. `on_end` is called, in `passthrough`, at a live one's end."""

    def __init__(self, crossing: Crossing, on_end: Callable[[_Reply], object] | None = None) -> None:
        self.head: dict[str, Data] = {}
        self._pieces: list[bytes] = []
        self._on_end = on_end
        if isinstance(crossing, ForkedCrossing):
            crossing.watchers.append(self._add)
        elif isinstance(crossing, TapedCrossing):
            for answer, _ in crossing.entry.answers:
                self._add(answer.op, answer.value, False)

    def _add(self, op: str, value: Data, last: bool) -> None:
        if http.is_op(op, "head") and isinstance(value, dict):
            self.head = value
        elif isinstance(value, bytes):
            self._pieces.append(value)
        if last and (on_end := self._on_end) is not None:
            self._on_end = None
            with context.passthrough():
                on_end(self)

    def body(self) -> bytes:
        return http.decode_body(self.head.get("headers"), b"".join(self._pieces))


class HttpCalls(Handler):
    def __init__(self, fork: Fork) -> None:
        super().__init__(fork)
        self.models = LiveModelCalls(fork)

    def begin(self, lane: Lane, call: Call) -> Crossing:
        with context.passthrough():
            call = KINDS["http"].informed(call, self.player.index)
        body = call.request["body"]
        is_rpc = isinstance(body, bytes) and b'"jsonrpc"' in body
        call, entry = self.fork.tools.take_request(lane, call) if is_rpc else (call, self.player.take(lane, call))
        crossing = None
        if self.models.other is not None or MADE_UP in call.request["url"]:
            crossing = errands.answer(self.fork, lane, call, entry)
        crossing = crossing or self.fork.choose(self, lane, call, entry)
        with context.passthrough():
            self.models.watch(call, crossing)
        return crossing

    def is_live(self, call: Call, is_named: bool) -> bool:
        if call.must_be_live:
            self.fork.tools.check_session(call)
        if is_named or not self.models.may_be_live:
            return is_named
        with context.passthrough():
            return self.models.has_begun(reply_fetched_from(call.request["url"])) or self._is_for_a_token(call.request)

    def _is_for_a_token(self, request: Request) -> bool:
        """Whether a request fetches the short-lived token that live model calls will need, and may be repeated."""
        if not _GIVES_A_TOKEN.search(path := urlsplit(request["url"]).path):
            return False
        from dejarun._fork import tokens

        tape = self.player.index.tape
        asked = (step._begin.request.get("url", "") for step in tape.steps if step.kind == "model")
        is_needed = not all(map(self.models.is_translated, asked))
        return is_needed and path in tokens.endpoints(tape) and tokens.can_be_fetched_again(request)

    def may_be_allowed(self, call: Call) -> bool:
        return True  # a host in `ignore_hosts` too

    def before_going_live(self, call: Call, replaced: Entry | None) -> tuple[Call, Request | Relay | None]:
        asks_a_model = is_model(call.kind, request := call.request)
        if not (asks_a_model and self.models.is_translated(request["url"])):
            self.fork.live_calls.check_keys(request)
        return self.models.prepare(call, replaced) if asks_a_model else (call, self.models.prepare_errand(request))


class LiveModelCalls:
    """Counts and rewrites a fork's live model calls, keeps them from acting at the provider, and reads their replies.

    Attributes:
        has_generated: A live model was asked for more than embeddings.
        chosen: The model of `--model`, without its provider.
        other: Set if `--model` names a provider.
    """

    def __init__(self, fork: Fork) -> None:
        self._changes, self._findings = fork.changes, fork.findings
        self._named = set(fork.changes.named)
        self.may_be_live = not self._named.isdisjoint(("model", "all"))
        self.has_generated = False
        self.chosen = fork.changes.model
        self.other: OtherProvider | None = None
        if self.chosen and ":" in self.chosen:
            self._choose_provider(fork, self.chosen)
        # Only then can a later request name a reply that its provider never gave.
        has_made_up = fork.changes.steps or fork.changes.other_defaults or fork.player.recording.header.get("parent")
        self._keeps_turns = bool(has_made_up or self.other)
        self._begun: set[str | None] = set()  # the ids of live replies
        self._ended: set[str | None] = set()
        self._under_way: dict[str | None, tuple[Request, Request]] = {}  # those that run in the background
        self._count = 0
        self._spending = None
        if fork.changes.max_usd is not None:
            from dejarun._fork.spending import Spending

            self._spending = Spending(fork.changes, fork.findings)
        self.conversations = stored_conversations.Conversations()
        self._unread: list[tuple[Request, Request, _Reply, str | None]] = []  # the arguments of `_read`
        self._tools_asked_for: set[str] = set()
        self._replies: list[Said] = []
        self._reading = _thread.RLock()  # no thread may go by an older reply while another reads the latest
        fork.player.at_finish(self.tools_asked_for)  # the last replies may hold drift

    def _choose_provider(self, fork: Fork, name: str) -> None:
        with context.passthrough():
            from dejarun._fork.other_provider import OtherProvider
            from dejarun._providers import translation

            if target := translation.parse(name, takes_tags=True):
                self.other, self.chosen = OtherProvider(fork, target), target.model

    def is_translated(self, url: str) -> bool:
        """Whether a model request to this URL goes to another provider. Embeddings never do."""
        return self.other is not None and format_of(urlsplit(url).path) != "embeddings" and self.other.takes_over(url)

    def has_begun(self, reply_id: str | None) -> bool:
        """Whether a live call of this fork was answered with that id."""
        if reply_id is not None:
            self.tools_asked_for()
        return reply_id is not None and reply_id in self._begun and MADE_UP not in reply_id

    def _count_a_call(self, request: Request, is_embedding: bool = False) -> None:
        self._count += 1
        if (most := self._changes.max_calls) is not None and self._count > most:
            summary = f"Stopped: this would be more than {most} live model calls."
            raise self._findings.diverge(Observed("budget", summary, "--max-calls"))
        if self._spending is not None:
            self.tools_asked_for()  # it reads the replies so far, and so counts what they have cost
            self._spending.take(request, is_embedding)

    def prepare_errand(self, request: Request) -> Request | None:
        """The request to send in place of one that counts or compacts a prompt, if that is another."""
        if not (counts_tokens(path := urlsplit(request["url"]).path) or compacts(path)):
            return None
        if self.other is not None and self.other.takes_over(request["url"]):
            raise self._findings.give_up(f"a request to {path} cannot be carried to {self.other.target}.")
        if compacts(path):
            self._count_a_call(request)
        return rewrite.rewrite(request, self.chosen, {}) if self.chosen else None

    def prepare(self, call: Call, replaced: Entry | None) -> tuple[Call, Request | Relay | None]:
        """The call as the new tape keeps it, and what to send if that is another request."""
        changes, request, format = self._changes, call.request, format_of(urlsplit(call.request["url"]).path)
        self.has_generated |= format != "embeddings"
        self._count_a_call(request, format == "embeddings")
        model, other = self.chosen, self.other if self.is_translated(request["url"]) else None
        if not model and changes.snapshots:  # ask for the one that answered in the recording
            model = changes.snapshots.get(rewrite.requested_model(request) or "")
        outgoing = rewrite.rewrite(request, model, changes.params) if (model or changes.params) and not other else None
        rewritten: dict[str, Data] = {"model": model, "params": changes.params} if outgoing or other else {}
        may_be_stored = format == "responses" and (other or "all" not in changes.live)
        if may_be_stored and (conversation := stored_conversations.conversation_of(request)):
            outgoing = self._without_conversation(outgoing or request, conversation, replaced)
            rewritten["conversation"] = conversation
        if other or (self._keeps_turns and MADE_UP.encode() in request["body"]):
            outgoing = self._with_known_turns(outgoing or request, other is not None, replaced) or outgoing
        if rewritten:
            call = call._replace(request=request | {"extra": request["extra"] | {"rewritten": rewritten}})
        if other:
            return call, other.relay(outgoing or request)
        self.check_hosted_tools(outgoing or request, replaced)
        return call, outgoing

    def _with_known_turns(self, request: Request, is_translated: bool, replaced: Entry | None) -> Request | None:
        """The request without what its provider never issued, or None if it holds no such thing."""
        from dejarun._providers import made_up_turns

        try:
            with self._reading:
                whole = self.conversations.written_out(request, wholly=is_translated)
            fitted, losses = (None, []) if is_translated else made_up_turns.fitted(whole or request)
        except (stored_conversations.NotOnTheTape, made_up_turns.UnknownReply):
            why = "This request was not sent: it continues a reply that the provider did not give."
            cure = "The earlier turns cannot be sent in its place. Answer this step too, with --set or --default model."
            raise self._findings.diverge(Observed("refused", why, "model", replaced, advice=[cure])) from None
        self._findings.losses.update(dict.fromkeys(losses))
        return fitted or whole

    def _without_conversation(self, request: Request, name: str, replaced: Entry | None) -> Request | None:
        try:
            return self.conversations.detached(request)
        except stored_conversations.NotOnTheTape:
            why = f"This request was not sent: it would add to the real conversation {name}, which the provider keeps."
            cure = "The tape does not hold all its items. Answer the step with --set, or fork a run that began it."
            raise self._findings.diverge(Observed("refused", why, name, replaced, advice=[cure])) from None

    def check_hosted_tools(self, request: Request, replaced: Entry | None) -> None:
        """Stop before a request lets the provider run a tool that can act, and that no flag names."""
        named = self._named
        body = http.decode_body(request["headers"], request["body"])
        offered = hosted_in(body) if "all" not in named and hosted_tools.MAY_BRING_ANY.search(body) else ()
        if barred := sorted({whats[0] for whats in offered if named.isdisjoint(whats)}):
            advice = ["To let it, add " + " ".join(f"--allow {messages.pasteable(what)}" for what in barred)]
            why = "This request was not sent: it lets the provider run a tool that can act, and no tape can stop that."
            raise self._findings.diverge(Observed("refused", why, barred[0], replaced, advice=advice))

    def watch(self, call: Call, crossing: Crossing) -> None:
        """Follow the reply to an HTTP call, if it is a live model's or holds turns that the provider stores."""
        request, path = call.request, urlsplit(call.request["url"]).path
        may_be_stored = bool(self._named) and ("/conversations" in path or format_of(path) == "responses")
        polled = reply_fetched_from(request["url"]) if request["method"] == "GET" else None
        is_a_turn = self._keeps_turns and (polled or format_of(path) in stored_conversations.PREVIOUS)
        if is_a_turn or (may_be_stored and stored_conversations.is_concerned(request)):
            self.conversations.note(request, _Reply(crossing).body)
        if crossing.origin == "live" and is_model(call.kind, request):
            _Reply(crossing, lambda reply: self._replied(request, crossing.outgoing or request, reply))
        elif crossing.origin == "live" and polled in self._under_way:
            _Reply(crossing, lambda reply: self._unread.append((*self._under_way[polled], reply, None)))

    def _replied(self, asked: Request, sent: Request, reply: _Reply) -> None:
        pinned = None if self._changes.model else set(self._changes.snapshots.values())
        snapshot = name if pinned and (name := rewrite.requested_model(sent)) in pinned else None
        if snapshot and rewrite.is_unknown_model(reply.head.get("status"), reply.body()):
            alias = rewrite.requested_model(asked)
            self._findings.give_up(
                f"the provider no longer offers {snapshot}, the snapshot that answered in the recording. Choose "
                f"another, as in --model {alias if alias != snapshot else 'NAME'}. An exact replay is not affected."
            )
            return
        self._unread.append((asked, sent, reply, snapshot))
        if len(self._unread) > _MOST_UNREAD:
            self.tools_asked_for()

    def _read(self, asked: Request, sent: Request, reply: _Reply, snapshot: str | None) -> None:
        from dejarun._providers import parts, reading

        with suppress(parts.Unreadable):
            body, head = http.decode_body(sent["headers"], sent["body"]), reply.head
            if said := reading.read(sent["url"], body, head.get("status"), head.get("headers"), reply.body()):
                self._begun.add(said.id)
                if said.id in self._under_way and said.id in self._ended:
                    return
                if said.finish_reason is None and said.error is None and said.params.get("background"):
                    self._under_way[said.id] = asked, sent
                    return
                self._ended.add(said.id)
                self._tools_asked_for = {call["name"] for call in said.tool_calls}
                self._replies.append((said.text, said.tool_calls))
                if self._spending is not None:
                    self._spending.settle(asked, said)
                if snapshot and said.model not in (None, snapshot):
                    summary = f"the live model was asked for {snapshot}, and answered as {said.model}"
                    self._findings.drift(Observed("result", summary, snapshot))

    def note_set_reply(self, value: Data) -> None:
        """Note the reply that `--set` gave a model step."""
        self.tools_asked_for()  # so that no earlier reply is read after it
        calls = value.get("tool_calls") or () if type(value) is dict else ()
        self._tools_asked_for = {each.get("name") for each in calls}
        text = value.get("text") if type(value) is dict else value
        self._replies.append((text if isinstance(text, str) else json.dumps(value), calls))

    def replies(self) -> list[Said]:
        """The text and the tool calls of each reply that was live or set."""
        self.tools_asked_for()
        return self._replies

    def tools_asked_for(self) -> set[str]:
        """The tools that the model's latest new reply called. Live replies are read only now, to keep calls quick."""
        with context.passthrough(), self._reading:
            while self._unread:
                self._read(*self._unread.pop(0))
        return self._tools_asked_for
