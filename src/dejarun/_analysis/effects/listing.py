"""Gathers a run's writes under the tool calls that made them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dejarun._analysis import ModelStep, Step, Tape, ToolStep, labels
from dejarun._analysis.effects import fates, transactions, wording
from dejarun._analysis.effects.fates import DONE, NOT_REPEATED, Fate, State
from dejarun._analysis.request_step import RequestStep
from dejarun._analysis.tool_steps import HostedToolStep
from dejarun._analysis.writing import only_reads, tries_to_write
from dejarun._providers import hosted_tools
from dejarun._providers.parts import Json, listed, mapping, string
from dejarun._tape.records import NATIVE_TOOLS, NATIVE_WRITTEN, STAND_IN

_BY_WEIGHT: tuple[State, ...] = ("done", "unknown", "undone", "failed", "replayed")
_NEVER_RUN = Fate("failed", "The model asked for it, and the code never ran it.")
_NO_TRACE = Fate("unknown", "The model asked for it, and no step shows that it ran.")
_CHANGES_TO_FILES = ("write", "update", "truncate", "remove", "rename", "mkdir", "rmdir", "chmod", "link", "symlink")


class Effect(NamedTuple):
    """One attempt to change the world.

    Attributes:
        n: The step to open for it, if there is one.
        kind: A step's kind, `email`, or `asked` for a call that a model asked for and the code did not make.
        result: The start of what a tool answered, where that is all there is to go by.
        through: The writes that a tool made.
    """

    n: int | None
    kind: str
    text: str
    state: State
    why: str
    result: str = ""
    through: tuple["Effect", ...] = ()

    def to_json(self) -> Json:
        return self._asdict() | {"through": [each.to_json() for each in self.through]}


class Effects(NamedTuple):
    """`work` and `bookkeeping` are each in the run's order. `doubts` say why there may have been more."""

    work: list[Effect]
    bookkeeping: list[Effect]
    doubts: list[str]

    @property
    def remark(self) -> str:
        """What can be said beyond the list."""
        if self.doubts:
            return f"The tape cannot show all that may have changed: {'; '.join(self.doubts)}."
        if self.work:
            return ""
        return (
            "Its only writes look like bookkeeping." if self.bookkeeping else "The run changed nothing outside itself."
        )

    @property
    def bookkeeping_title(self) -> str:
        states = [each.state for each in self.bookkeeping]
        counts = ", ".join(f"{states.count(state):,} {state}" for state in _BY_WEIGHT if state in states)
        return f"Bookkeeping: {labels.counted(len(states), 'write')} ({counts})"


def effects(tape: Tape) -> Effects:
    return _Reading(tape).effects()


class _Reading:
    def __init__(self, tape: Tape) -> None:
        self._tape, self._in_transactions = tape, transactions.of_writes(tape)
        self._is_imported = "imported" in tape.header
        # A scrubbed copy has a parent too, but it tells of that very run.
        self._is_a_copy = "scrubbed" in tape.header and "changes" not in tape.header
        self._writes: dict[Step | None, list[Step]] = {}  # by the tool that made them
        self._in_a_turn: set[Step] = set()  # the writes that some tool made, even if it is not known which
        self._scratch = _folders(tape, "mkdir") & _folders(tape, "rmdir")
        self._recipients = wording.recipients(tape.steps)
        self._find_writes()
        self._seen_to_write = {call.name for call, writes in self._writes.items() if call and self._work_in(writes)}

    def effects(self) -> Effects:
        work: list[Effect] = []
        for step in self._tape.steps:
            if isinstance(step, ModelStep):
                work += self._of_a_model(step)
            elif isinstance(step, ToolStep):
                work += self._of_a_tool(step)
        loose = self._writes.get(None, [])
        work += map(self._of_a_write, self._work_in(loose))
        records = [step for writes in self._writes.values() for step in writes if self._is_bookkeeping(step)]
        unnumbered = (step for step in self._tape.housekeeping if step.kind != "process" and not step.error)
        records += filter(_is_an_attempt, unnumbered)
        bookkeeping = [self._of_a_write(step) for step in sorted(records, key=lambda step: step.id or 0)]
        native = list(self._tape._recording.facts.get(NATIVE_WRITTEN, ()))
        work += _of_native_code([path for path in native if not wording.is_a_record(path)])
        bookkeeping += _of_native_code(list(filter(wording.is_a_record, native)))
        work.sort(key=lambda effect: (effect.n is None, effect.n))
        return Effects(work, bookkeeping, list(self._doubts()))

    def _find_writes(self) -> None:
        """A derived call has nothing inside it, so it is given what its lane did until the model was asked again."""
        waiting: dict[int, list[ToolStep]] = {}
        for step in self._tape.steps:
            if isinstance(step, ModelStep):
                if step.name != "embeddings":
                    waiting.pop(step.lane, None)
            elif isinstance(step, ToolStep):
                if not step.ran and not step.in_child:
                    waiting.setdefault(step.lane, []).append(step)
            elif _is_an_attempt(step):
                owner, calls = self._tool_around(step), waiting.get(step.lane, [])
                if owner:
                    self._in_a_turn.add(step)
                elif step.kind == "process" or not self._is_bookkeeping(step):
                    writers = [call for call in calls if not only_reads(call.name)] or calls
                    owner = writers[0] if len(writers) == 1 else self._quoted_by(step, waiting.values())
                    self._in_a_turn.update([step] * bool(calls))
                self._writes.setdefault(owner, []).append(step)

    def _quoted_by(self, step: Step, waiting: Iterable[list[ToolStep]]) -> ToolStep | None:
        """The call whose argument a child process was given, in any lane. Of equal calls, each gets one."""
        argv = listed(step._begin.request.get("argv"))
        quoted = [
            call
            for calls in waiting
            for call in calls
            if any(" " in string(value) and value in argv for value in mapping(call.arguments).values())
        ]
        return min(quoted, key=lambda call: len(self._writes.get(call, ())), default=None)

    def _tool_around(self, step: Step) -> ToolStep | None:
        while step.inside:
            step = self._tape.steps[step.inside - 1]
            if isinstance(step, ToolStep):
                return step
        return None

    def _is_bookkeeping(self, step: Step) -> bool:
        path = string(step._begin.request.get("path")) if step.kind == "file" else ""
        is_scratch = path in self._scratch or path.rpartition("/")[0] in self._scratch
        return is_scratch or wording.is_bookkeeping(step, step in self._in_a_turn)

    def _work_in(self, writes: list[Step]) -> list[Step]:
        return [step for step in writes if not self._is_bookkeeping(step)]

    def _not_repeated(self, step: Step) -> Fate | None:
        return None if self._is_a_copy else NOT_REPEATED.get(step.origin)

    def _of_a_write(self, step: Step) -> Effect:
        fate = self._not_repeated(step) or self._in_transactions.get(step) or fates.of_a_write(step)
        title = wording.title(step, self._recipients.get(step, ()))
        return Effect(step.n, "email" if wording.is_mail(step) else step.kind, title, *fate)

    def _of_a_model(self, step: ModelStep) -> Iterator[Effect]:
        for call in (*step.calls_not_made, *step.calls_unseen):
            if not only_reads(call["name"]):
                text = labels.brief(call["name"] + labels.signature(call["arguments"]))
                yield Effect(step.n, "asked", text, *(_NEVER_RUN if call in step.calls_not_made else _NO_TRACE))
        is_lost = not step.answered or labels.is_cut(step) or step.error
        if is_lost and step._begin.kind == "http" and not self._not_repeated(step):
            offered = hosted_tools.acting(mapping(step.request.get("body")))
            if offered and (fates.of_a_write(step).state != "failed"):
                why = "The provider may have run them before its reply was lost."
                yield Effect(
                    step.n, "model", f"the provider's tools: {', '.join(n[0] for n in offered)}", "unknown", why
                )

    def _of_a_tool(self, call: ToolStep) -> Iterator[Effect]:
        writes = self._writes.get(call, [])
        through = tuple(map(self._of_a_write, self._work_in(writes)))
        if not through and (call.only_reads if isinstance(call, HostedToolStep) else only_reads(call.name)):
            return
        own = fates.of_a_function(call, call.result)
        if through:
            fate = _of_the_whole(DONE if call.derived and not call.answered else own, through)
        elif replayed := self._not_repeated(call):
            fate = replayed
        elif writes and own == DONE:
            fate = _of_the_whole(own, tuple(map(self._of_a_write, writes)))
        else:
            fate = self._by_its_word(call, own)
        said = labels.brief(labels.error(call.error)) if call.error else labels.result(call) * call.answered
        is_needed = fate.state != "replayed" and (not through or own != DONE)
        yield Effect(call.n, "tool", wording.title(call), *fate, said if is_needed else "", through)

    def _by_its_word(self, call: ToolStep, own: Fate) -> Fate:
        """The fate of a call under which the tape shows no write."""
        if not call.ran and own.state != "failed":
            return Fate("unknown", "It is not known to have run.")
        if own != DONE:
            return own
        if isinstance(call, HostedToolStep):
            return Fate("done", "The provider ran it.")
        is_remote = "content" in (result := mapping(call.result)) and not {"isError", "is_error"}.isdisjoint(result)
        tables = (self._tape._recording.facts.get(table, ()) for table in (STAND_IN, NATIVE_TOOLS))
        is_unseen = call.derived or call.in_child or any(str(call.id) in table for table in tables)
        if self._is_imported or is_remote or is_unseen:
            return Fate("done", "So its result says.")
        if call.name in self._seen_to_write:
            return Fate("failed", "It wrote nothing, though it does at other calls.")
        return Fate("unknown", "It returned, and the tape shows no write of its own.")

    def _doubts(self) -> Iterator[str]:
        tape = self._tape
        if self._is_imported:
            yield "the run was imported, and not recorded"
        elif not tape.complete and "divergence" not in tape._table("outcome"):
            yield "the recording stopped before the run ended"
        if tape.uncaptured or any(tape._table(STAND_IN).values()):  # a tool that a fork set by hand reached nothing
            yield "a part of the run was not captured"
        if any(step.kind == "process" and not self._not_repeated(step) for step in tape.steps):
            yield "what a child process does is not recorded"
        if any(step.kind == "socket" and "protocol" not in step._begin.request for step in tape.steps):
            yield "some messages on sockets may have written"
        unseen = (
            step for step in tape.steps if step.kind == "call" or (isinstance(step, ToolStep) and _is_unseen(step))
        )
        if not self._is_imported and any(only_reads(step.name) and not self._not_repeated(step) for step in unseen):
            yield "some calls are taken to only read, from their names"


def _folders(tape: Tape, op: str) -> set[str]:
    requests = (
        step._begin.request for step in (*tape.steps, *tape.housekeeping) if step.kind == "file" and not step.error
    )
    return {string(request.get("path")) for request in requests if request.get("op") == op}


def _of_native_code(paths: list[str]) -> Iterator[Effect]:
    if paths:
        text = labels.brief(f"{labels.counted(len(paths), 'file')}: {', '.join(paths)}")
        yield Effect(None, "file", text, "done", "Native code wrote there.")


def _is_unseen(call: ToolStep) -> bool:
    return (call.derived and not isinstance(call, HostedToolStep)) or "content" in mapping(call.result)


def _is_an_attempt(step: Step) -> bool:
    """Whether a step tried to write. The messages of MCP are left to the tool calls that they serve."""
    request = step._begin.request
    if isinstance(step, RequestStep) or step.kind in ("model", "tool") or transactions.only_steers(step):
        return False
    if step.kind == "call" and "function" in request:
        return not only_reads(step.name)
    if request.get("protocol") == "smtp":  # a mail is its last piece, or the command at which it was refused
        is_refused = step.n is not None and string(step.response).startswith(("4", "5"))
        return is_refused or (tries_to_write(step) and (step.response is not None or _ends_a_mail(request["send"])))
    if step.kind == "file" and step.n is None:  # most of these only look
        return request.get("op") in _CHANGES_TO_FILES
    if not tries_to_write(step):
        return False
    if step.kind == "http" and b"jsonrpc" in step._posted()[:4000] and (method := labels.rpc_method(step)):
        is_of_mcp = method in ("initialize", "ping") or "/" in method
        return not is_of_mcp or (method == "tools/call" and step.inside is None)
    return not (step.kind == "http" and step.warning)


def _ends_a_mail(sent: str | bytes) -> bool:
    return (sent if isinstance(sent, bytes) else sent.encode()).endswith(b".\r\n")


def _of_the_whole(own: Fate, writes: tuple[Effect, ...]) -> Fate:
    """A tool's fate, from what it reports and from its writes."""
    weightiest = min(writes, key=lambda write: _BY_WEIGHT.index(write.state))
    if weightiest.state != "done":
        return Fate(weightiest.state, weightiest.why if own != fates.UNANSWERED else "")
    if own != DONE:
        return Fate("unknown", "It did not end well, but a write of its own went through.")
    is_whole = all(write.state in ("done", "replayed") for write in writes)
    return DONE if is_whole else Fate("done", "Not each of its writes went through.")
