"""Starts and finishes a run. The launcher's hook and the `record` and `replay` blocks share this."""

from __future__ import annotations

import _thread
import os
import sys
import time
from functools import cache
from typing import TYPE_CHECKING, Any

from dejarun import __version__, _settings, _system
from dejarun._engine import context
from dejarun._engine.paths import Paths
from dejarun._errors import DejarunError, TapeError, say
from dejarun._session import process_info
from dejarun._tape.header import is_request, require_replayable
from dejarun._tape.records import ALIASES, GENERATED, OWN_SECRETS, RULES, TOOLS, WRITING_TOOLS

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from dejarun._engine.record.recorder import Recorder
    from dejarun._engine.replay.player import Player
    from dejarun._engine.run import Run
    from dejarun._redaction.redactor import Redactor
    from dejarun._tape.header import Header
    from dejarun._tape.reader import Recording

_preparing = _thread.allocate_lock()  # a second thread's block must not start among half the patches


def new_redactor(settings: _settings.Settings, environment: Mapping[str, str] = os.environ) -> Redactor:
    from dejarun._redaction.redactor import Redactor  # the launcher starts the program before it needs one

    redactor = Redactor(settings)
    redactor.learn_environment(environment)
    return redactor


def now() -> str:
    seconds, microseconds = divmod(time.time_ns() // 1000, 1_000_000)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{microseconds:06}Z"


def new_header(paths: Paths, fields: Header) -> Header:
    return {
        "rules": RULES,
        "dejarun": __version__,
        "started": now(),
        "project": paths.project,
        "cwd": paths.portable(os.getcwd()),
        "parent": None,
        **process_info.describe(),
        **fields,
    }


def start_recording(
    path: str, project: str, fields: Header, beside: Run | None = None, spare: str | None = None
) -> Recorder:
    """Create a tape. `fields` has the header's `id`, `command`, `labels`, `hash_seed`, `commit` and `dirty`."""
    from dejarun._engine.record.recorder import Recorder
    from dejarun._tape.writer import Writer

    settings, paths = _settings.load(project), Paths(project)
    redactor = new_redactor(settings) if beside is None else beside.redactor
    header = new_header(paths, fields)
    writer = problem = None
    try:
        writer = Writer.create(path, header, redactor)
        writer.spare = spare
    except OSError as error:
        problem = f"cannot write the tape to {path}: {error.strerror or error}"
        if beside is not None:  # a fork is run for its tape alone
            raise DejarunError(problem) from error
    recorder = Recorder(writer, paths, settings, redactor)
    recorder.id, recorder.problem = header["id"], problem
    recorder.is_sealed = spare is not None
    return recorder


def start_replay(
    path: str,
    project: str,
    shadow: str,
    changes: dict[str, Any],
    adjust: Callable[[Recording, Paths], object] | None = None,
) -> tuple[Player, Recording]:
    """`changes` has the fields of `Changes`. `adjust` may first alter what the tape says of the code."""
    from dejarun._engine.changes import Changes
    from dejarun._engine.replay.player import Player
    from dejarun._engine.replay.policy import Policy
    from dejarun._tape.reader import read
    from dejarun._values import error_numbers

    recording, settings = read(path, spill=shadow), _settings.load(project)
    header = recording.header
    require_replayable(header)
    error_numbers.expect(header.get("system"))
    if header.get("rules") not in range(1, RULES + 1):
        raise TapeError(f"{path} was recorded under rules that this dejarun does not know. Upgrade dejarun.")
    then, python = (value if isinstance(value := header.get(key), str) else None for key in ("project", "executable"))
    paths = Paths(project, then, python)
    paths.add_aliases(recording.facts.get(ALIASES, {}))
    if is_request(header):
        from dejarun._session import installed_code

        for package in installed_code.find_in_project(recording, paths):
            installed_code.adopt(package.removesuffix(".py").replace("/", "."), project)
    if adjust is not None:
        adjust(recording, paths)
    wanted = Changes(**changes)
    policy: type[Policy] = Policy
    upgrades = list(process_info.software_changes(header, recording.facts.get("package", {})))
    if wanted.is_fork:
        from dejarun._fork.policy import Fork

        policy = Fork
    elif (upgrades or wanted.loose or settings.ignore) and "imported" not in header:
        from dejarun._fork.absorbing import Absorbing

        policy = Absorbing
    redactor = new_redactor(settings)
    if stand_ins := recording.facts.get(GENERATED):
        redactor.learn_stand_ins(stand_ins)
    player = Player(recording, paths, settings, redactor, shadow, wanted, policy)
    player.findings.is_upgraded = bool(upgrades) and "imported" not in header
    for why, matters in upgrades:
        player.edited(why)
        player.findings.provenance.other_software += [why] * matters
    return player, recording


def write_replay(player: Player, path: str, fields: Header, spare: str | None = None) -> None:
    """Have a replay written as a tape, with the surroundings of its parent, in which it runs."""
    parent = player.recording.header
    kept = ("rules", "hash_seed", "timezone", "timezone_rule", "locale", "each", "system")
    inherited: Any = {key: value for key, value in parent.items() if key in kept}
    header: Header = {"labels": parent.get("labels", {}), **inherited, **fields, "parent": parent.get("id")}
    header["changes"] = {name: value for name, value in player.changes._asdict().items() if value}
    player.write_to(journal := start_recording(path, player.paths.project, header, player, spare))
    for table in (GENERATED, OWN_SECRETS):
        for key, value in player.recording.facts.get(table, {}).items():
            journal.declare(table, key, value)


def note_writing_tools(player: Player) -> None:
    """Tell a replay's tape what its parent's derived tool steps wrote. This imports the code that reads tapes."""
    facts = player.recording.facts
    if player.imported or all(is_found is True for is_found in facts.get(TOOLS, {}).values()):
        return
    with context.passthrough():
        from dejarun._analysis.declined import writing_tools

        for name, known in (writing_tools(player.index.tape.steps) | facts.get(WRITING_TOOLS, {})).items():
            player.declare(WRITING_TOOLS, name, known)


def prepare(run: Run) -> None:
    """Put the boundaries and the seal's hook in place. They stay, and do nothing outside a run."""
    from dejarun._boundaries import registry
    from dejarun._seal import audit

    with _preparing:
        _warn_of_a_new_python()
        registry.install()
        audit.install()
        if run.settings.boundaries or run.settings.tools:
            from dejarun._boundaries.functions import from_settings

            from_settings.watch(run)
    registry.check(run)


@cache
def _warn_of_a_new_python() -> None:
    if not _system.is_python_known():
        now, newest = (".".join(map(str, version[:2])) for version in (sys.version_info, _system.NEWEST_PYTHON))
        say(
            f"Python {now} is newer than this dejarun knows ({newest}). Native code is not watched, and a script's "
            "literal sets may replay in another order. Upgrade dejarun."
        )


def describe(exception: BaseException | None) -> dict[str, str] | None:
    """An uncaught exception, as the tape holds it."""
    if exception is None:
        return None
    with context.passthrough():
        from dejarun._session import crashes

        return crashes.describe(exception)


def declare_exception(run: Run, exception: dict[str, Any] | None) -> None:
    if exception is not None:
        with context.passthrough():
            from dejarun._session import crashes

        run.declare("outcome", "exception", crashes.with_portable_paths(exception, run.paths))


def ending(error: BaseException | None) -> tuple[int, dict[str, str] | None]:
    """The exit code and exception that the end of a block or a request stands for."""
    if isinstance(error, SystemExit):
        return (error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)), None
    return int(error is not None), describe(error)


def finish_recording(recorder: Recorder, exception: dict[str, str] | None, exit_code: int | None = None) -> None:
    """Close the tape. Without `exit_code`, its end record is left to the launcher."""
    try:
        with context.passthrough():
            packages = process_info.imported_packages()
        for name, version in packages.items():
            recorder.declare("package", name, version)
        declare_exception(recorder, exception)
    except Exception as error:
        recorder.abandon_tape(error)
    recorder.finish(exit_code)
    for note in list(recorder.redactor.traces.notes):
        recorder.warn(note)


def finish_replay(player: Player, exit_code: int | None, exception: dict[str, str] | None) -> None:
    """Judge a replay, and close its own tape if it has one."""
    player.finish(exit_code, exception)
    if player.journal is not None:  # one that was stopped has no end, and so is incomplete
        if player.findings.divergence is not None:
            player.journal.declare("outcome", "divergence", {"message": str(player.findings.divergence)})
        note_writing_tools(player)
        finish_recording(player.journal, exception, None if player.findings.divergence else exit_code)
