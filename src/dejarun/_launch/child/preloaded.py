"""What a warm parent's libraries saw as they were imported, and whether a forked run can go on from there."""

import os
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from dejarun._boundaries.ambient import environment
from dejarun._engine import context, source_digests
from dejarun._engine.record.recorder import Recorder
from dejarun._engine.replay.matching import Entry
from dejarun._engine.replay.player import Player
from dejarun._engine.seam import Call, Lane
from dejarun._engine.variable_reads import reads_of
from dejarun._launch.child.own_imports import Hidden
from dejarun._launch.child.watched_arguments import WatchedArguments
from dejarun._redaction.redactor import neutral
from dejarun._tape.records import ORIGIN
from dejarun._values import Data

_exit = os._exit
_SETS_A_VARIABLE = re.compile(rb"""environ(?:\[["'](\w+)["']\] *=[^=]|\.(?:setdefault|pop)\(["'](\w+))""")


class Asked(NamedTuple):
    """A call that a library made as it was imported, such as the read of a settings file."""

    call: Call
    content: bytes


def content_of(entry: Entry) -> bytes:
    """What a call read or received. Its process ids and its times differ on every tape, and are left out."""
    given = (answer.error["type"].encode() if answer.error else answer.value for answer, _ in entry.answers)
    return b"".join(each for each in given if isinstance(each, bytes))


class Preloaded(NamedTuple):
    """The libraries of a warm parent.

    Attributes:
        read, changed: The variables that they read, and those that they set or removed.
        asked: Their calls, if this is a parent of forks.
        arguments: What they asked about the command line.
        hidden: Those that the run must import itself.
        modules: (name, module) for each library, and last the list itself: a cycle that is never collected.
    """

    read: dict[str, Data]
    changed: dict[str, str | None]
    asked: list[Asked]
    arguments: WatchedArguments
    hidden: Hidden
    modules: list[Any]

    def begin(self, player: Player, tell: Callable[..., None]) -> None:
        """Make a run that has yet to start look as if it had imported the libraries. End it if they would differ."""
        is_same = self._reads_the_same(player) and all(_is_answered_alike(player, each) for each in self.asked)
        is_same = is_same and self.arguments.take_those_of_the_run()
        if not is_same or (player.goes_live and self._may_set_what_was_read(player)):
            tell("unfit")
            _exit(0)
        for name, value in self.read.items():
            player.fact("env", name, lambda: value)  # noqa: B023 - it is called at once
        if reads := reads_of(player):
            reads.by_anyone.update(self.read)
        if player.journal is not None and player.is_fork:
            self._copy_imports(player, player.journal)
        set_variables(self.changed)
        environment.written(player).update(self.changed)
        if player.goes_live:  # any call may be a live one
            player.before_calls.append(lambda *_: self._check(player, tell))
            player.before_live_calls.append(lambda: self._check_imports(tell))

    def end(self, player: Player, tell: Callable[..., None]) -> None:
        """Check the run once more. Taking the libraries apart at exit would cost more than its replay did."""
        self._check_imports(tell)
        self._check(player, tell)
        for name, _ in () if player.is_request else self.modules[:-1]:  # a request's process ends without that
            sys.modules.pop(name, None)

    def _copy_imports(self, player: Player, journal: Recorder) -> None:
        """Put what the imports took on a fork's tape, for the new process that may replay it."""
        for call, _ in self.asked:
            entry = next(iter(player.matcher.alike(call)), None)
            if entry is not None and (entry.over or not call.optional):
                copy = journal.begin(Lane(player, entry.begin.lane, "", None), call._replace(numbered=False))
                for answer, _ in entry.answers:
                    copy.write(answer.op, answer.value, answer.error, answer.last, None)
        for record in player.index.values:
            for value in record.values if record.lane is None else ():
                journal.keep_value(None, record.key, value)

    def _reads_the_same(self, player: Player) -> bool:
        now = {name: player.facts("env").get(name, os.environ.get(name)) for name in self.read}
        if player.goes_live:  # it has the caller's real keys
            return now == self.read
        then = player.redactor.data(self.read)
        return all(neutral(str(now[name])) in (neutral(str(then[name])), str(self.read[name])) for name in now)

    def _may_set_what_was_read(self, player: Player) -> bool:
        """Whether the project's code shows what `_check` might find only after a live call."""
        files = (player.paths.of_source(path) for path in player.facts("source") if path.endswith(".py"))
        found = (names for file in files for names in _SETS_A_VARIABLE.findall(source_digests.read(file) or b""))
        return any(b"".join(names).decode() in self.read for names in found)

    def _set_too_late(self, player: Player) -> set[str]:
        """The variables that the libraries have read, and that the program has changed since."""
        own = (environment.written(player) - self.changed.keys()) | environment.chosen(player)
        return own & self.read.keys()

    def _check_imports(self, tell: Callable[..., None]) -> None:
        """End a run that has not imported all that was preloaded for it. Nothing was live yet."""
        if self.hidden.waiting:
            tell("unfit")
            _exit(0)

    def _check(self, player: Player, tell: Callable[..., None]) -> None:
        """End a run whose libraries may differ from a new process's. That takes it over, if nothing was live yet."""
        if not (names := self._set_too_late(player)):
            return
        if player.goes_live and (player.policy.departed or (player.journal or player).facts(ORIGIN)):
            why = (
                f"the run was stopped: it set ${min(names)} after a live call, and to save time a library had been "
                "imported early, which read that variable. Run this tape by itself, or set the variable at the start."
            )
            tell("trouble", message=why)
            tell("unfit", has_acted=True)
            if player.journal is not None and not player.journal.finished:  # it shows what was paid for
                with context.passthrough():
                    player.journal.finish(None)
        else:
            tell("unfit")
        _exit(0)


def _is_answered_alike(player: Player, asked: Asked) -> bool:
    """Whether this tape would have given a library the same. The machine's state is never the same twice."""
    alike = [] if " /proc/" in asked.call.name else player.matcher.alike(asked.call)
    return not alike or content_of(alike[0]) == asked.content


def set_variables(values: dict[str, str | None]) -> None:
    """Set each variable of this process, or with None remove it."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
