"""Erasure reaches subfolders, named paths and the inside of archives, and what a full disk left does not stop it."""

import base64
import bz2
import io
import json
import lzma
import os
import random
import shutil
import zipfile
import zlib

import pytest

from dejarun._store.search import Search

MAIL = "zoë.ohara@example.org"


def zipped(content, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr("other.xml", "<t>nothing</t>" * 50)
        archive.writestr("word/document.xml", content)
    return file.getvalue()


NOISE = random.Random(1).randbytes(50_000)
PACKINGS = {
    "zip": zipped,
    "a zip in a zip": lambda data: zipped(zipped(data)),
    "a zip in an upload": lambda data: (
        b"--edge\r\nContent-Type: application/zip\r\n\r\n" + zipped(data) + b"\r\n--edge"
    ),
    "a zip that is cut short": lambda data: zipped(data)[:-60],
    "a zip in base64": lambda data: b'{"file": "data:application/zip;base64,' + base64.b64encode(zipped(data)) + b'"}',
    "a word cut by tags": lambda data: zipped(data.replace(b"@", b"</w:t></w:r><w:r><w:t>@")),
    "pdf": lambda data: b"%PDF-1.4\nstream\n" + zlib.compress(b"[(" + data.replace(b"@", b")-20(@") + b")] TJ"),
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "within an image": lambda data: b"x/" + base64.b64encode(NOISE + data + NOISE),
    "base64 within binary data": lambda data: NOISE + b"\0" + base64.b64encode(data) + b"\0" + NOISE,
    "utf-16 within binary data": lambda data: NOISE[:777] + data.decode().upper().encode("utf-16-le") + NOISE,
    "latin-1": lambda data: data.decode().encode("latin-1"),
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_text_is_found_however_it_is_packed(packing):
    holding, other = (PACKINGS[packing](f"<w:t>Write to {who}.</w:t>".encode()) for who in (MAIL, "ann@example.org"))
    assert Search(MAIL).in_data(holding) and not Search(MAIL).in_data(other)


def record(project, path, content):
    (project.outside / "file").write_bytes(content)
    project.tape = project.path / path
    project.tape.parent.mkdir(parents=True, exist_ok=True)
    assert project.record("print(len(open('../outside/file', 'rb').read()))").code == 0


def tapes(project):
    return sorted(str(path.relative_to(project.path)) for path in project.path.rglob("*.tape*"))


def test_subfolders_and_paths(project):
    record(project, ".dejarun/keep/zoe.tape", zipped(MAIL))
    shutil.copy(project.tape, project.path / ".dejarun/left.tape.old")
    record(project, "tests/tapes/deep/zoe.tape", MAIL.encode())
    record(project, "tests/tapes/ann.tape", b"ann@example.org")

    assert project.dejarun("erase", "--grep", MAIL, "--yes").code == 0
    assert tapes(project) == ["tests/tapes/ann.tape", "tests/tapes/deep/zoe.tape"]
    assert project.dejarun("erase", "--grep", MAIL, "tests/tapes", "nowhere", "--yes").code == 2
    assert project.dejarun("erase", "--grep", MAIL, "tests/tapes").code == 0 and len(tapes(project)) == 2
    assert project.dejarun("erase", "--grep", MAIL, "tests/tapes", "--yes").code == 0
    assert tapes(project) == ["tests/tapes/ann.tape"]
    assert not any("zoe" in path.read_text() for path in project.path.glob(".dejarun/receipts/*"))


def test_an_archive_that_cannot_be_read_is_named(project):
    deflate64 = zipped(MAIL).replace(b"PK\3\4\x14\0\0\0\x08", b"PK\3\4\x14\0\0\0\x09")
    record(project, ".dejarun/a.tape", deflate64)
    erased = project.dejarun("erase", "--grep", MAIL, "--yes")
    assert erased.code == 1 and "a.tape holds a zip file" in erased.stdout


def test_what_a_full_disk_left_fails_nothing_and_is_collected(project):
    record(project, ".dejarun/whole.tape", b"")
    for name, size in (("empty", 0), ("torn", 40)):
        (left := project.path / f".dejarun/{name}.tape").write_bytes(project.tape.read_bytes()[:size])
        os.utime(left, (0, 0))
    for command in (["test"], ["erase", "--grep", MAIL, "--yes"], ["gc"]):
        done = project.dejarun(*command, env={"DEJARUN_RETAIN_DAYS": 30})
        assert done.code == 0, done.stdout + done.stderr
    assert tapes(project) == [".dejarun/whole.tape"]


@pytest.mark.parametrize(
    ("text", "sought", "is_there"),
    [
        ("Hauptstraße — 5", "STRASSE", True),
        ("é Ann Lee", "ann lee", True),
        ("Jose\u0301 M", "Jose", False),
        ("aéb", "a?b", False),
    ],
)
def test_an_ascii_text_is_sought_among_other_characters(text, sought, is_there):
    assert Search(sought).in_data(json.dumps({"said": f'"{text}"\n'}, ensure_ascii=is_there).encode()) is is_there
