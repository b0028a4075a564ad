"""What a launcher and the hook in its program tell each other. Both go as JSON: the plan in the environment, and each
message as a line on a named pipe, with its name under `event`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict

if TYPE_CHECKING:
    from dejarun._engine.replay.report import Report
    from dejarun._session.uncommitted import Listing
    from dejarun._tape.header import Header


class RecordedCode(TypedDict):
    """The copy of the code that made a tape, for `--at-recorded`."""

    top: str  # of the repository, or else the project's folder
    copy: str  # of that folder
    recorded_top: str  # where that folder was in the recording, or if that is not known, the project
    project: str  # within the copy
    packages: dict[str, str]  # the folder that holds each of the run's outermost packages
    distributions: list[str]  # those that it builds, which need not be installed
    digests: dict[str, str]  # of the files that have a placeholder where the recording had a secret


class Plan(TypedDict, total=False):
    """What the hook is to do. A field is there if the `mode` needs it."""

    mode: Literal["record", "replay", "serve"]
    project: str
    tape: str  # to write, or to replay
    header: Header  # the launcher's fields of a new tape
    uncommitted: Listing | None  # the files that a new tape's commit lacks
    # A recording
    name: str  # of the tape, as the user wrote it
    earlier: str | None  # where to move a tape that is in the way
    options: dict[str, Any]  # of a service: the fields of `service.Options`
    # A replay
    wanted: dict[str, Any]  # the fields of `Changes`
    fork: str | None  # the tape to write it to
    trusted: bool  # the user named the command, and so vouches for the tape
    each: dict[str, Any]  # a request's entry, as the project has it now
    recorded_code: RecordedCode
    break_at: int | str | None  # where the debugger opens
    expressions: list[str]  # to print there instead
    debugpy: int | None  # the port on which to wait for an editor
    carried: Any  # what the debugger keeps when it starts the program again
    unattended: bool  # it must end with its launcher
    learn: bool  # it tells which modules it loaded
    fork_server: int  # be a warm parent, and take orders on this descriptor
    # `start.hooked` adds these
    hook: str  # the folder of `sitecustomize`
    changes: dict[str, list[str | None]]  # each variable that the hook hides again: our value, and the caller's
    libraries: dict[str, str]  # where dejarun and its dependencies are
    launcher_prefix: str
    launcher_path: list[str]  # its PYTHONPATH
    scratch: str
    pipe: str
    token: str  # a file: the first Python to remove it is the run
    spare: str  # where a sealed run drafts its tape
    # The hook adds this
    hash_seed: str | None


class Started(TypedDict):
    """The program is about to begin. A replay adds its seal, a first report, and how the recording ended."""

    pid: int
    interpreter: dict[str, Any]  # the fields of `vouching.Interpreter`
    seal: NotRequired[dict[str, str]]
    report: NotRequired[Report]
    exit_code: NotRequired[int | None]
    signal: NotRequired[str | None]
    commit: NotRequired[str | None]  # the recording's, in words
    other_software: NotRequired[list[str]]


class Recorded(TypedDict):
    steps: int
    problem: str | None  # why the tape was lost
    end: tuple[int, str] | None  # its writer's
    uncaptured: list[dict[str, Any]]
    marks: list[str]  # of the uncommitted texts on its tape


class Learned(TypedDict):
    """What a run prepared, and a warm parent can prepare for the next ones."""

    modules: dict[str, str]  # their files, by their names
    asked_for: list[str]  # those of them that the project's own code imported
    patterns: list[tuple[str, bool, int]]  # each regular expression, whether it is for bytes, and its flags


class Replayed(TypedDict):
    report: Report
    text: str  # the same for people
    lost: str | None  # why its own tape was lost
    marks: list[str]  # of the uncommitted texts on that
    could_go_back: NotRequired[bool]  # `--at-recorded` is worth offering
    learned: NotRequired[Learned]  # if the plan says `learn`


class Diverged(TypedDict):
    report: Report
    text: str
    debugging: bool  # so the program must not be killed


class Left(TypedDict):
    """The debugger has ended the replay, for good or to start it again and stop at `step`."""

    report: Report
    step: NotRequired[int]
    carried: NotRequired[Any]


class Trouble(TypedDict):
    message: str


class Unfit(TypedDict, total=False):
    """A warm parent's libraries read another environment than this run has."""

    has_acted: bool  # something was live already, so the run must not be made again


class Heard(TypedDict, total=False):
    """The first message of each name. `start._Listener` acts on those that may come often."""

    started: Started
    recorded: Recorded
    replayed: Replayed
    diverged: Diverged
    quit: Left
    restart: Left
    trouble: Trouble
    unfit: Unfit
