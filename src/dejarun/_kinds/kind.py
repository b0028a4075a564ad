"""A call, and the base class of its kind. `Kind` holds what is true of a step unless its own kind says otherwise."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from dejarun._kinds import pickles
from dejarun._kinds.comparing import Comparer, Difference, aligned, differences
from dejarun._values import Data, values

if TYPE_CHECKING:
    from dejarun._redaction.redactor import Redactor
    from dejarun._settings import Settings
    from dejarun._tape.reader import Recording
    from dejarun._tape.records import Begin

T = TypeVar("T")
Request = dict[str, Data]
Answers = list[tuple[str, Data]]  # each answer's op and value
ADAPTER = "adapter"  # a key of a request: the `name` of the kind that made it
# Keys of a request's `extra`, which is stored and not matched.
SETTING = "setting"  # how the call is set up, by names for people. In edited code, another value is drift.
RECEIVER = "receiver"  # checksums of a method's object, by attribute. In edited code, another is drift.
MEANT = "meant"  # it is no step, but the program meant it. In edited code, leaving it out is drift.
LINKED = "linked"  # a fork has a real connection for a socket's housekeeping, or is to make one
WRITES = "writes"  # whether the call changes the world


class Call(NamedTuple):
    """What the program asked of the world.

    Attributes:
        kind: The step's kind on the tape, such as `http` or `db`.
        name: A short title for people, such as `GET shop.example/stock`. It plays no part in matching.
        request: All that identifies the call. What is under the key `extra` is stored and not matched.
        numbered: False for housekeeping, which a replay may leave unused. A call made while a library is being
            imported is never numbered.
        optional: If the tape has no such call, `begin` raises `NotOnTape` and the replay has not diverged.
        must_be_live: A fork has done something for real that this call goes on with, as a commit does.
        adapter: The adapter's own kind, which takes the place of the built-in one.
    """

    kind: str
    name: str
    request: Request
    numbered: bool = True
    optional: bool = False
    must_be_live: bool = False
    adapter: Kind | None = None


class HiddenEdit(NamedTuple):
    """A difference in a part of a request that is not matched. `untried` says that no check can judge it."""

    summary: str
    untried: bool = False


class AnyRun(Protocol):
    """The part of a run that a kind may use."""

    redactor: Redactor
    output_watchers: list[Callable[[bytes], object]]

    def facts(self, table: str) -> dict[str, Data]: ...

    def declare(self, table: str, key: str, value: Data) -> None: ...

    def state(self, factory: Callable[[Any], T]) -> T: ...


class AnyTape(Protocol):
    """The part of a replay's tape that a kind may use."""

    @property
    def model_endpoints(self) -> dict[str, bool]: ...


class Kind:
    """Says how the calls of one adapter match, which of them write, and how `--set` answers them.

    An adapter overrides some of `match_key`, `writes` and `edited_answers`, and makes its calls with `call`.

    Attributes:
        name: The adapter's own word, which keeps its calls apart from those of others. Tapes hold it.
        step: The kind that `show` gives its steps.
    """

    name = ""
    step = "call"

    def call(
        self, title: str, request: Request, *, numbered: bool = True, optional: bool = False, must_be_live: bool = False
    ) -> Call:
        """Describe a call of this kind. The arguments are the fields of `Call`."""
        return Call(self.step, title, request, numbered, optional, must_be_live, self)

    def match_key(self, request: Request) -> Request:
        """The parts of a request that must be equal for two calls to be the same one."""
        return {name: pickles.unshared(value) for name, value in request.items() if name != "extra"}

    def writes(self, request: Request) -> bool:
        """Whether a call changes the world. When in doubt, it does."""
        return True

    def edited_answers(self, request: Request, value: Any, recorded: Answers) -> Answers:
        """The answers that `--set N=VALUE` gives in place of `recorded`. Raise `ValueError` if the value is no use."""
        return [("result", values.dump(value))]

    # The rest is for dejarun's own kinds.

    has_body = False  # its work is the program's own code, which a replay runs again
    is_compared = True  # if not, a replay may make any calls of this kind
    takes_hooks = False  # the program may have handed its library some code that a replay does not run
    takes_any_value = False  # `--set` can answer every call of this kind, with anything
    is_named_by_step = False  # the word in `step` is its WHAT, as in `--live db`
    opening_op = ""  # an answer that others soon follow, so that it need not be flushed by itself

    def marked(self, call: Call) -> Call:
        """An adapter's call, with what is needed to read it without that adapter. Raises if the adapter is at fault."""
        if not self.name:
            raise ValueError("it needs a `name` of its own")
        if not isinstance(request := call.request, dict):
            raise TypeError("a request must be a dictionary")
        extra = request.get("extra", {}) | {WRITES: bool(self.writes(request))}
        request = {ADAPTER: self.name, **request, "extra": extra}
        json.dumps(self.match_key(request), default=_require_bytes)  # now, and not first in some later replay
        return call._replace(request=request)

    def can_be_set(self, request: Request, value: Any) -> bool:
        """Whether `--set` can answer a call with `value`. It is asked before anything runs."""
        return self.takes_any_value or ADAPTER in request

    def only_reads(self, request: Request) -> bool:
        """Whether a call is certain to be harmless, so that advice may offer to make it live."""
        return request.get("extra", {}).get(WRITES) is False

    def what(self, call: Call) -> str:
        """The WHAT that names a call in a fork's flags."""
        return self.step if self.is_named_by_step else "all"

    def narrowest_what(self, call: Call) -> str:
        """The WHAT that advice names for a call: the one that lets least else go live."""
        return self.what(call)

    def fills_a_cache(self, request: Request) -> bool:
        """Whether the call that is being made is a caching library's, and only stores what was just worked out."""
        return False

    def rules_to_ignore(self, request: Request, found: Sequence[Difference], in_a_tool: bool) -> list[str]:
        """The rules of the setting `ignore` with which a call would match, or would need no match."""
        return []

    def asks_a_model(self, call: Call) -> bool:
        return self.what(call) == "model"

    def is_named(self, whats: list[str], call: Call) -> bool:
        """Whether any of these WHATs covers a call."""
        return "all" in whats or self.what(call) in whats

    def informed(self, call: Call, tape: AnyTape) -> Call:
        """The call, with whatever `what` needs to know of the tape."""
        return call

    def is_required(self, begin: Begin, settings: Settings) -> bool:
        """Whether a replay must make the call of this step."""
        return self.is_compared

    def log_path(self, request: Request) -> str | None:
        """The file that a call appends to, if that is a log. Edited code may write other lines there."""
        return None

    def essence(self, comparer: Comparer, request: Request) -> Any:
        """What is matched of a request, as a JSON value with no secret in it."""
        return comparer.ignored.left_out_of(comparer.comparable(self.match_key(comparer.redactor.data(request))))

    def is_plainly_same(self, comparer: Comparer, recording: Recording, begin: Begin, now: Request) -> bool:
        """A quick test that spares working out `essence`. False says nothing."""
        return repr(now) == repr(recording.request(begin))  # `==` takes 1 for True

    def matched_parts(self, comparer: Comparer, request: Request, like: Request) -> list[Data]:
        """What `essence` is made from, unparsed. A redacted copy lines up with its original, given as `like`."""
        return [value for name, value in request.items() if name != "extra"]

    def hidden_edits(self, comparer: Comparer, recorded: Request, now: Request) -> Iterator[HiddenEdit]:
        """How two requests that match differ even so."""
        then, present = (side.get("extra", {}) for side in (recorded, now))
        if then.get(SETTING) is not None and present.get(SETTING) is not None:
            old, new = (comparer.redacted(side[SETTING]) for side in (then, present))
            if names := ", ".join(sorted(name for name in old | new if old.get(name) != new.get(name))):
                yield HiddenEdit(f"is started otherwise than it was, so it might answer otherwise: {names}", True)
        old, new = (side.get(RECEIVER, {}) for side in (then, present))
        if names := ", ".join(sorted(name for name in old.keys() & new.keys() if old[name] != new[name])):
            yield HiddenEdit(f"is called on another object, so it might answer otherwise: {names}", True)

    def differences(self, recorded: Any, now: Any) -> list[Difference]:
        """Where the `essence` of two requests differs."""
        return list(differences(*aligned(recorded, now)))

    def has_same_target(self, begin: Begin, call: Call) -> bool:
        """Whether a recorded call went to the same place as a new one, whatever it said there."""
        return begin.name == call.name

    def advice(self, request: Request, library: str | None, nearest: Request | None = None) -> list[str]:
        """Lines that say what to do about a call which only one of two runs made. `nearest` is the other's."""
        return []

    def note_answer(self, run: AnyRun, op: str, value: Data) -> None:
        """See a live answer, before it is redacted."""

    def restored_answer(self, run: AnyRun, op: str, value: Data) -> Data:
        """A recorded answer, as the program is to get it."""
        return value

    def refitted(self, answers: list[Any], recording: Recording) -> list[Any]:
        """A whole step's recorded answers and rows of pieces, changed where their redaction calls for that."""
        return answers

    def hidden_input(self, redactor: Redactor, request: Request, value: Data) -> Data:
        """More input to a call, without the secrets that only its request shows to be such."""
        return value


def _require_bytes(value: object) -> None:
    if not isinstance(value, bytes):
        raise TypeError(
            f"its request holds a value of the type {type(value).__name__}: pass that through `values.dump`"
        )


def first_result(recorded: Answers) -> dict[str, Data]:
    """The first result among a step's answers that is a dictionary, or an empty one."""
    return next((value for op, value in recorded if op == "result" and isinstance(value, dict)), {})


def as_bytes(value: Any) -> bytes:
    """The VALUE of `--set` as the content of a file or a reply."""
    return value if isinstance(value, bytes) else (value if isinstance(value, str) else json.dumps(value)).encode()
