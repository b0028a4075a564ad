"""What a tape is made of, after its header. `docs/tape-format.md` specifies the bytes.

`Data` is None, bool, int, float, str, bytes, or lists and str-keyed dicts of those. Times are microseconds since
the epoch.
"""

from typing import NamedTuple

from dejarun._values import Data

RULES = 2  # the version of the rules for matching and order, under which new tapes are recorded
STAND_IN = "stand-in"  # a fact table: the id of a tool step whose body cannot run again -> what it reached
# Fact tables of what native code did. Paths are portable.
NATIVE = "native"  # "watched" and "files" -> whether it was watched, and whether it used any
NATIVE_FILES = "native.file"  # "era path" -> the path as it was before native code first named it in that era
NATIVE_ERAS = "native.era"  # the number of an era -> the call with which it begins, and the paths that it replaces
NATIVE_WRITTEN = "native.written"  # each path that native code changed
NATIVE_TOOLS = "native.tool"  # the id of a tool step whose body used such files -> their folder
ORIGIN = "origin"  # the id of a fork's crossing that is not simply its parent's -> "live", "edited" or "absorbed"
ABSORBED = "absorbed"  # the id of such a crossing -> the parent's crossing that it is in place `of`, and its `ground`
COPIED = "copied"  # on a replay's own tape: the id of a crossing -> that of the parent's crossing which answered it
OTHER_PROMPT = "other prompt"  # the id of a model step whose reply `--loose` kept -> the run that holds its real prompt
ALIASES = "alias"  # on an updated tape: another name that a folder has on it -> the name that the tape goes by
FIRST_USES = (
    "first use"  # on a marked test's tape: the id of a step that loaded something -> the modules that it filled
)
TOOLS = "tool"  # the name of each tool that a model was offered -> whether its code was found
MAYBE_MCP = "maybe"  # in that table: it was not, but an MCP server may have it under another name
WRITING_TOOLS = "tool.writing"  # in a fork: a tool that always wrote in the parent -> checksums of writes and results
RESPONSE, RESPONSE_HEAD = "response", "response head"  # the ops under which a service's request is answered
ADAPTED = "adapted"  # the libraries that the `adapters` setting named. It has nothing that could be loaded.
GENERATED = "generated"  # in hex: what a replay makes in place of a generated secret -> that secret's placeholder
OWN_SECRETS = "own"  # a salt -> [a file of the project that spells out a secret, its length, 24 bits of its digest]
WITHHELD = "withheld"  # its keys say what was changed to keep a secret off the tape, at the risk of the replay
SCRUBBED = "scrubbed"  # in a scrubbed copy: the ids of the crossings, and the other places, that were changed
CHILD_LANE = "child process"  # the label of a lane that holds the model and tool calls of a child
SET_UP = -1  # the lane of what a process did to get ready: no steps, in no order
# Where an event fell among the callbacks of an event loop: [the loop's lane, callbacks since its last event, idle].
Position = list[int] | None


class LaneStart(NamedTuple):
    """Lane `n` is the `ordinal`th child of `parent` with this label. Lane 0 is the run's first, and is implied."""

    n: int
    parent: int
    label: str
    ordinal: int


class Begin(NamedTuple):
    """The intent to cross a boundary. Numbered crossings are steps, counted from 1 in the order of these records."""

    id: int
    lane: int
    kind: str
    name: str
    request: dict[str, Data]
    site: str | None
    time: int
    numbered: bool
    inside: int | None = None  # the id of the crossing that this one is nested in


class Answer(NamedTuple):
    """One thing that came back from a crossing. Successive `bytes` values of one `op` are pieces of one stream."""

    id: int
    op: str
    value: Data
    error: dict[str, Data] | None  # {type, message, data}, as `values.dump_error` makes it
    time: int
    position: Position = None
    last: bool = False  # the crossing is over


class Sent(NamedTuple):
    """Something that the program sent into a crossing after it began. Successive `bytes` are one stream."""

    id: int
    op: str
    value: Data
    time: int


class Turn(NamedTuple):
    """An event whose order matters, and that crosses no boundary: a lock taken, a timer fired, a job started."""

    lane: int
    key: str
    value: Data = None
    position: Position = None


class Values(NamedTuple):
    """The next results of one clock or random source, for one caller. `lane` is None inside a library's import."""

    lane: int | None
    key: str
    values: list[Data]


class Fact(NamedTuple):
    """Something true of the whole run. A later fact with the same table and key replaces an earlier one."""

    table: str
    key: str
    value: Data


class Output(NamedTuple):
    """The next piece of the program's standard output."""

    data: bytes


class End(NamedTuple):
    """The run is over. A tape without this record is incomplete."""

    exit_code: int
    time: int


Record = LaneStart | Begin | Answer | Sent | Turn | Values | Fact | Output | End
