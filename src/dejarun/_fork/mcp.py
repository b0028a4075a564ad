"""Tool calls in a fork. Those of MCP need care, since another task sends their messages to a server."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dejarun._engine import context
from dejarun._engine.replay import messages
from dejarun._engine.replay.crossing import BY_CHOICE
from dejarun._engine.replay.matching import Entry
from dejarun._engine.seam import Call, Crossing, Lane
from dejarun._fork import mcp_child
from dejarun._fork.handlers import Handler
from dejarun._fork.mcp_messages import message_of, tool_called, with_id
from dejarun._kinds import KINDS
from dejarun._kinds.kind import Answers, Request
from dejarun._providers.endpoints import host_of
from dejarun._tape.records import Answer, Begin
from dejarun._values import texts

if TYPE_CHECKING:
    from dejarun._engine.record.crossing import LiveCrossing
    from dejarun._fork.policy import Fork

_OTHERS_REPLAY = "The tools that you did not name still replay."


def _is_of_mcp(call: Call | Begin) -> bool:
    return call.kind == "tool" and "extra" in call.request  # docs/tape-format.md keeps that key for MCP's tools


class Tools(Handler):
    def __init__(self, fork: Fork) -> None:
        super().__init__(fork)
        self._servers: list[mcp_child.ChildCrossing] = []
        self._live_calls: list[str] = []  # of MCP's tools, by name, until their requests are sent

    def before_going_live(self, call: Call, replaced: Entry | None) -> tuple[Call, Request | None]:
        if _is_of_mcp(call):
            if self._is_in_a_child(call.name) and not {"process", "all"} & {*self.changes.live}:
                raise self.fork.findings.give_up(
                    f"{call.name} runs in an MCP server that is a child process, and that was started on the tape. "
                    f"Add --live process. {_OTHERS_REPLAY}"
                )
            self._live_calls.append(call.name)
        return call, None

    def sample_for(self, call: Call) -> Answers:
        """A recorded result of this tool, or else of another MCP tool, whose type an edited result should have."""
        tools = [entry for entry in self.player.index.steps if entry.begin.kind == call.kind == "tool"]
        kin = [entry for entry in tools if entry.begin.name == call.name]
        kin = kin or [entry for entry in tools if _is_of_mcp(entry.begin) and _is_of_mcp(call)]
        return [(a.op, a.value) for entry in kin for a, _ in entry.packed if a.op == "result" and not a.error][:1]

    def why_body_is_skipped(self, entry: Entry, usually: str | None) -> str | None:
        # MCP numbers its requests, so once one is left out the server's recorded answers no longer fit.
        no_longer_fits = self.fork.departed and _is_of_mcp(entry.begin) and not self._is_server_live(entry.begin.name)
        return BY_CHOICE if no_longer_fits else usually

    def _is_server_live(self, tool: str) -> bool:
        """Whether a tool's server is live for all its tools. Beside a named tool, it is live for that alone."""
        if any(what.startswith("tool:") for what in self.changes.named):
            return False
        with context.passthrough():
            if posts := self._posts(tool):
                return KINDS["http"].is_named(self.changes.live, Call("http", "", posts[0]))
        return bool({"process", "all"} & {*self.changes.live})

    # A server on stdio

    def server_crossing(self, lane: Lane, entry: Entry, copy: LiveCrossing | None) -> Crossing | None:
        """The crossing for a recorded child that is an MCP server, or None for any other step."""
        if not mcp_child.is_server(entry):
            return None
        self._servers.append(server := mcp_child.ChildCrossing(self.player, lane, entry, copy))
        if self.fork.departed:
            server.leave_the_recording()
        return server

    def leave_the_recording(self) -> None:
        for server in self._servers:
            server.leave_the_recording()

    def _is_in_a_child(self, tool: str) -> bool:
        """Whether a child process was asked for this tool, or offered it."""
        for entry in self.player.index.steps if not self._posts(tool) else ():
            if entry.begin.kind == "process":
                said = b"".join(texts([[sent.value for sent in entry.sent], [each.value for each, _ in entry.answers]]))
                if b'"jsonrpc"' in said and f'"{tool}"'.encode() in said:
                    return True
        return False

    # A server on HTTP

    def take_request(self, lane: Lane, call: Call) -> tuple[Call, Entry | None]:
        """An HTTP call that may be an MCP message, marked live if it is a live tool's, and the entry that matches."""
        with context.passthrough(), self.player.lock:
            message = message_of(call.request)
            if (tool := tool_called(message)) is not None and tool in self._live_calls:
                self._live_calls.remove(tool)
                call = call._replace(must_be_live=True)
            is_renumbered = message and self.fork.departed
            return call, self._renumbered(call, message) if is_renumbered else self.player.take(lane, call)

    def check_session(self, call: Call) -> None:
        """Stop before a live tool's request names a session that was only opened on the tape."""
        has_session = any(name.lower() == "mcp-session-id" for name, _ in call.request["headers"])
        if has_session and not KINDS["http"].is_named(self.changes.live, call):
            host = messages.pasteable(f"http:{host_of(call.request['url'])}")
            raise self.fork.findings.give_up(
                f"the MCP server of {tool_called(message_of(call.request))} keeps sessions, and this one was opened "
                f"on the tape. Add --live {host} to open a new one. {_OTHERS_REPLAY}"
            )

    def _requests(self, method: str) -> list[tuple[Entry, Request, dict[str, Any]]]:
        steps = (entry for entry in self.player.index.steps if entry.begin.kind == "http")
        requests = ((entry, self.player.recording.request(entry.begin)) for entry in steps)
        return [(entry, sent, said) for entry, sent in requests if (said := message_of(sent)).get("method") == method]

    def _posts(self, tool: str) -> list[Request]:
        """The recorded HTTP requests that called a tool."""
        return [sent for _, sent, message in self._requests("tools/call") if tool_called(message) == tool]

    def _renumbered(self, call: Call, message: dict[str, Any]) -> Entry | None:
        """Use up the entry that differs from a call only in its number, which shifts when a call is added or left out.

        The entry then answers under the new number. A list of what the server offers may be asked for again.
        """

        def essence(of: Entry | None) -> Any:
            whole = self.player.matcher.essence(call, of)
            return whole | {"body": whole["body"] | {"id": None}}

        now = essence(None)
        alike = [(entry, said["id"]) for entry, _, said in self._requests(message["method"]) if essence(entry) == now]
        if unused := [each for each in alike if not each[0].used]:
            entry, number = unused[0]
        elif alike and message["method"].endswith("/list"):
            original, number = alike[-1]
            entry = Entry(original.begin, False)
            entry.over = original.over
            recorded = (each for each in self.player.recording.records if getattr(each, "id", None) == entry.begin.id)
            entry.packed = [(each, None) for each in recorded if isinstance(each, Answer) and each.op != "closed"]
        else:
            return None
        entry.used, entry.packed = True, entry.answers
        pieces = [index for index, (answer, _) in enumerate(entry.packed) if isinstance(answer.value, bytes)]
        rest = with_id(b"".join(entry.packed[index][0].value for index in pieces), number, message["id"])
        for index in pieces:
            answer, event = entry.packed[index]
            piece = answer.value if index != pieces[-1] and rest.startswith(answer.value) else rest
            rest = rest[len(piece) :]
            entry.packed[index] = (answer._replace(value=piece), event)
        return entry
