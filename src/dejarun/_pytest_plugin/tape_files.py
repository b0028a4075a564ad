"""`*.tape` files as tests. Each is replayed in a process of its own, and judged as `dejarun test` judges it."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

import pytest

from dejarun._errors import DejarunError
from dejarun._pytest_plugin import names
from dejarun._tape.header import read_header

_RUNNER = pytest.StashKey[Any]()


def _is_foreign(start: bytes) -> bool:
    """Other programs use the suffix too. An empty file, or a Git LFS pointer, may stand for a tape of ours."""
    return bool(start.strip(b"\0")) and b"DEJARUN" not in start[:16] and b"git-lfs" not in start[:32]


def collect(path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    """A damaged tape is collected, to fail. One of a block or a marked test is left to the code that replays it."""
    if not parent.session.isinitpath(path):
        try:
            if read_header(str(path)).get("block"):
                return None
        except DejarunError:
            with suppress(OSError), path.open("rb") as file:
                if _is_foreign(file.read(4096)):
                    return None
    return TapeFile.from_parent(parent, path=path)


def without_claimed(items: list[pytest.Item]) -> list[pytest.Item]:
    """A tape that a marker names is judged by that test. Replayed alone, a crash would fail once it is fixed."""
    claimed = {
        (item.path.parent / named).resolve()
        for item in items
        for mark in item.iter_markers("dejarun")
        for named in (*mark.args, mark.kwargs.get("tape"))
        if isinstance(named, str | os.PathLike)
    }
    return [
        item
        for item in items
        if not isinstance(item, Replay) or item.session.isinitpath(item.path) or item.path.resolve() not in claimed
    ]


class TapeFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield Replay.from_parent(self, name="replay")


def runner(config: pytest.Config) -> Any:
    """The `trial.Runner` that this run of pytest replays tapes with."""
    from dejarun._experiments.suite import trial

    if _RUNNER not in config.stash:
        text = config.getini("dejarun_timeout")
        if not re.fullmatch(r"\d+(\.\d+)?", text) or not float(text):
            pytest.fail(f"dejarun_timeout must be a number of seconds above 0, not {text!r}.", pytrace=False)
        config.stash[_RUNNER] = trial.Runner(timeout=float(text))
        config.add_cleanup(config.stash[_RUNNER].close)
    return config.stash[_RUNNER]


class Replay(pytest.Item):
    def runtest(self) -> None:
        from dejarun._experiments.suite import jobs, verdicts
        from dejarun._pytest_plugin import updates

        try:
            if names.is_updating(self.config) and self._update():
                return
        except DejarunError as error:
            raise pytest.fail.Exception(f"dejarun: {error}", pytrace=False) from None
        with chdir(names.project_of(self)):
            verdict = jobs.execute(jobs.Job(0, str(self.path), [], {}), runner(self.config)).verdict
        if verdict.name != verdicts.SAME:
            ways = updates.advice(self, verdict) if verdict.name == verdicts.CHANGED else []
            pytest.fail("\n".join([f"{verdict.name}: {verdict.message or verdict.summary}", *ways]), pytrace=False)

    def _update(self) -> bool:
        """Update the tape. False if it may not be, and is only to be replayed."""
        from dejarun._pytest_plugin import updates

        with tempfile.TemporaryDirectory(prefix="dejarun-test-") as scratch:
            update = updates.Update(self, self.path, {}, scratch)
            if not update.obstacle:
                update.run_apart(runner(self.config), has_assertions=False)
            if said := update.obstacle or update.conclude():
                self.user_properties.append(("dejarun", said))
        return not update.obstacle

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.path.name
