"""Pins, and the removal of runs that have outlived `retain_days`."""

import os
import shutil
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from dejarun._errors import DejarunError
from dejarun._settings import Retention
from dejarun._store import index, summary_files
from dejarun._store.archive import PINS, SUITES, Archive, tape_ids
from dejarun._tape import store, summaries
from dejarun._tape.header import holds_no_run

_BEGUN_WITHIN = 60  # seconds, after which a tape that has no header will never get one
_SMALL = 1 << 14


def pin(archive: Archive, name: str, remove: bool) -> str:
    """Returns the run's id."""
    if os.sep in name or os.path.isfile(name):
        folder = os.path.dirname(name)
        if folder != archive.name and os.path.realpath(folder) != os.path.realpath(archive.folder.path):
            raise DejarunError(f"{name} is not in the store, so neither gc nor erase would touch it. It needs no pin.")
        name = os.path.basename(name).removesuffix(store.SUFFIX)
    run_id = name if remove and name in archive.pins() else archive.find(name)[0]
    if remove:
        archive.home.delete(f"{PINS}/{run_id}")
    else:
        with suppress(FileExistsError):
            archive.home.create(f"{PINS}/{run_id}", f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}\n".encode())
    return run_id


class Expired(NamedTuple):
    tapes: list[str]  # run ids
    summaries: list[str]  # of the runs that have nothing else
    pinned: list[str]
    suites: list[str]  # folders


def expired(archive: Archive, retention: Retention) -> Expired:
    """A run's age counts from its start, as its tape or summary gives it."""
    now, found = datetime.now(UTC), Expired([], [], [], [])
    for row in index.runs(archive, index.Query(), archive.tapes()):
        days = retention.failed if row["failed"] else retention.healthy
        with suppress(ValueError, TypeError, OverflowError):  # no date, or no limit
            if not row["running"] and now - datetime.fromisoformat(row["started"]) > timedelta(days=days):
                (found.pinned if row["pinned"] else found.tapes if row["path"] else found.summaries).append(row["id"])
    for run_id in tape_ids(archive.folder):  # what a full disk left has no start to go by
        with suppress(OSError):
            status = os.stat(path := archive.folder.file(run_id + store.SUFFIX))
            is_old = time.time() - status.st_mtime > min(retention.failed * 86400, _BEGUN_WITHIN)
            if is_old and status.st_size < _SMALL and holds_no_run(path) and run_id not in found.tapes:
                found.tapes.append(run_id)
    for folder in archive.folder.folders(SUITES):
        if time.time() - os.lstat(archive.folder.file(folder)).st_mtime > max(retention) * 86400:
            found.suites.append(folder)
    return found


def remove(archive: Archive, found: Expired) -> None:
    """Tapes go before their summaries, so that what an interruption leaves is still listed, and goes next time."""
    ids = {*found.tapes, *found.summaries} - archive.pins()
    for place in archive.places:
        for run_id in ids.intersection(found.tapes):
            place.delete(run_id + store.SUFFIX)
    for place in archive.places if ids else ():
        summary_files.drop(place, lambda line: any(row["id"] in ids for row in summaries.rows([line])))
    for folder in found.suites:
        shutil.rmtree(archive.folder.file(folder))
    if ids:
        index.remove(archive)
