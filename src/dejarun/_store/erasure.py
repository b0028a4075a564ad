"""Erases runs for good, and leaves a receipt. It goes by the tapes and summaries themselves, and never by the index."""

import getpass
import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from dejarun._errors import TapeError
from dejarun._store import candidates, index, summary_files
from dejarun._store.archive import CACHE, ERASED, RECEIPTS, SUITES, Archive
from dejarun._store.backends import Bucket, Place
from dejarun._store.candidates import Candidate
from dejarun._store.grepping import searched
from dejarun._store.search import Search
from dejarun._tape import reader, signing, store, summaries
from dejarun._tape.header import holds_no_run, read_header
from dejarun._tape.store import is_being_written


class Criterion:
    """Labels, all of which a run must have, or a text."""

    def __init__(self, labels: list[tuple[str, str]], text: str | None) -> None:
        self.kind = "label" if text is None else "text"
        self._labels, self._search = labels, None if text is None else Search(text)

    @property
    def unreadable(self) -> list[str]:
        """What the latest tape holds that may hide the text."""
        return sorted(self._search.unreadable) if self._search else []

    def _has(self, labels: Any) -> bool:
        return isinstance(labels, dict) and all(str(labels.get(key, "\0")) == value for key, value in self._labels)

    def fits_tape(self, recording: reader.Recording) -> bool:
        if self._search is not None:
            return self._search.in_tape(recording)
        given = recording.header.get("labels")
        return self._has((given if isinstance(given, dict) else {}) | recording.facts.get("label", {}))

    def fits_row(self, row: dict[str, Any]) -> bool:
        return self._has(row.get("labels")) if self._search is None else self._search.in_data(searched(row))

    def fits_bytes(self, content: bytes) -> bool:
        """For what has no structure to go by: a torn line, a suite's report."""
        if self._search is not None:
            return self._search.in_data(content)
        return all(
            json.dumps({key: value}, separators=(",", ":"))[1:-1].encode() in content for key, value in self._labels
        )


class Plan(NamedTuple):
    """What an erasure takes and leaves. A tape goes by its `Candidate.key`.

    Attributes:
        tapes: The digest of each tape that goes.
        forks: Those that go only for their parent's sake.
        unfinished: Where the data may remain, although it was searched.
    """

    tapes: dict[str, str]
    forks: set[str]
    summaries: set[str]
    suites: list[str]
    pinned: set[str]
    unsearched: list[str]
    unfinished: list[str]
    candidates: list[Candidate]
    own_ids: dict[str, object]  # a file's name need not be its run's id


def plan(archive: Archive, criterion: Criterion, paths: Sequence[str] = ()) -> Plan:
    """For the files and folders of `paths`, or else the store. What an interrupted erasure has left is part of it."""
    found = Plan({}, set(), set(), [], set(), [], [], [], {})
    others = [path for path in paths if not candidates.is_the_store(archive, path)]
    has_store = len(others) < len(paths) or not paths
    found.candidates.extend(candidates.under(others, found.unsearched))
    erased, pins, rows = archive.erased(), archive.pins(), set()
    if has_store:
        found.candidates.extend(candidates.in_store(archive, found.unsearched))
        rows = {row["id"] for place in archive.places for row in _matching_rows(place, criterion, erased)}
    matching, files, parents = _search(found, criterion, erased | rows)
    matching &= files.keys() | rows
    while True:
        gone = matching | {found.own_ids.get(key) for key in matching} - {None}
        if not (forks := {key for key, parent in parents.items() if str(parent) in gone} - matching):
            break
        found.forks.update(forks)
        matching |= forks
    found.pinned.update(matching & pins - erased)
    for key in sorted((matching - found.pinned) & files.keys()):
        found.tapes[key] = signing.digest(files[key]).removeprefix("sha256:")
    found.summaries.update(rows - found.pinned - found.tapes.keys())
    if has_store:
        taken = {str(each) for each in gone} - found.pinned
        suites = archive.folder.folders(SUITES)
        found.suites.extend(each for each in suites if _tells_of(archive, each, criterion, taken))
    if has_store and archive.bucket is not None and _keeps_versions(archive.bucket, found):
        found.unfinished.append(
            f"{archive.name} keeps old versions, which dejarun can neither search nor delete. Remove the noncurrent "
            "versions under that prefix, by a lifecycle rule or with `aws s3api delete-object --version-id`."
        )
    return found


def _search(
    found: Plan, criterion: Criterion, known: set[str]
) -> tuple[set[str], dict[str, str], dict[str, str | None]]:
    """Read the candidates. Returns the keys that match, with those `known` to, and each tape's file and parent."""
    matching, files, parents = set(known), {}, {}
    for key, place, name in found.candidates:
        try:
            if is_being_written(path := place.file(name)):
                found.unsearched.append(f"{place.address(name)} is still being written")
                matching.discard(key)
                continue
            files[key] = path
            if holds_no_run(path):
                if criterion.fits_bytes(place.read(name)):
                    matching.add(key)
                continue
            header = read_header(path)
            parents[key], found.own_ids[key] = header.get("replaces") or header.get("parent"), header.get("id")
            if key in matching or criterion.fits_tape(reader.read(path)):
                matching.add(key)
            else:
                found.unsearched.extend(f"{place.address(name)} holds {what}" for what in criterion.unreadable)
        except FileNotFoundError:
            continue
        except TapeError as error:
            if key not in matching and os.path.exists(path):
                found.unsearched.append(str(error).partition(". ")[0])
    return matching, files, parents


def _keeps_versions(bucket: Bucket, found: Plan) -> bool:
    """Versioning may have begun or ended at any time, so the oldest and the newest of several kinds are looked at."""
    tapes = sorted(name for _, place, name in found.candidates if place is bucket)
    receipts = sorted(f"{RECEIPTS}/{name}" for name in bucket.names(RECEIPTS))
    kinds = (tapes, receipts, sorted(summary_files.names(bucket)))
    going = (name for key, place, name in found.candidates if place is bucket and key in found.tapes)
    return any(map(bucket.has_version, {*going, *(name for names in kinds for name in names[:1] + names[-1:])}))


def _matching_rows(place: Place, criterion: Criterion, erased: set[str]) -> list[dict[str, Any]]:
    found = []
    for name in summary_files.names(place):
        with suppress(FileNotFoundError):
            rows = summaries.rows(place.read(name).splitlines())
            found += [row for row in rows if row["id"] in erased or criterion.fits_row(row)]
    return found


def _tells_of(archive: Archive, suite: str, criterion: Criterion, ids: set[str]) -> bool:
    """A suite's folder has forks, and reports that quote them."""
    for name in archive.folder.names(suite):
        content = archive.folder.read(f"{suite}/{name}")
        if any(run_id.encode() in content for run_id in ids) or criterion.fits_bytes(content):
            return True
        with suppress(TapeError):
            if name.endswith(store.SUFFIX) and criterion.fits_tape(reader.read(archive.folder.file(f"{suite}/{name}"))):
                return True
    return False


def carry_out(archive: Archive, criterion: Criterion, found: Plan) -> str:
    """Returns the receipt's address. Runs are marked first, so that after an interruption any `erase` finishes."""
    now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    ids = {key for key in found.tapes if "/" not in key} | found.summaries
    # The name that someone gave a file may be the very text.
    tapes = [(key if key in ids else found.own_ids.get(key), key) for key in found.tapes]
    name = f"{RECEIPTS}/{store.new_id()}.json"
    store.make(archive.folder.path)
    for run_id in sorted(ids):
        with suppress(FileExistsError):
            archive.home.create(f"{ERASED}/{run_id}", json.dumps({"time": now, "receipt": name}).encode())
    receipt = {
        "time": now,
        "by": _who(criterion),
        "matched_by": criterion.kind,
        "tapes": [{"id": run_id, "sha256": found.tapes[key], "fork": key in found.forks} for run_id, key in tapes],
        "summaries": sorted(found.summaries),
        "suites": len(found.suites),
        "pinned": sorted(found.pinned),
        "not_searched": len(found.unsearched),
        "unfinished": found.unfinished,
    }
    archive.home.create(name, json.dumps(receipt, indent=2).encode() + b"\n")
    index.remove(archive)
    for folder in found.suites:
        shutil.rmtree(archive.folder.file(folder))

    def is_unwanted(line: bytes) -> bool:
        row = next(summaries.rows([line]), None)
        return criterion.fits_bytes(line) if row is None else row["id"] in ids

    for place in archive.places:
        summary_files.drop(place, is_unwanted)
    for key, place, file in found.candidates:
        if key in found.tapes:
            place.delete(file)
    for folder in (summaries.FOLDER, CACHE):  # what an interrupted copying has left
        for draft in (each for each in archive.folder.names(folder) if each.endswith(store.DRAFT)):
            archive.folder.delete(f"{folder}/{draft}")
    index.remove(archive)
    return archive.home.address(name)


def _who(criterion: Criterion) -> str | None:
    """Unless that is the very name to be erased."""
    try:
        who = f"{getpass.getuser()}@{os.uname().nodename}"
    except (KeyError, OSError):
        return None
    return None if criterion.kind == "text" and criterion.fits_bytes(who.encode()) else who
