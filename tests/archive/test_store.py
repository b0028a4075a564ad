"""Listing, retention and erasure, on a folder and on SeaweedFS alike."""

import json
import os
import shutil
import sys

import pytest
from support.service import rows

from dejarun._store import erasure
from dejarun._store.archive import Archive
from dejarun._store.backends import Folder

WORKER = """
import json, os, sys, urllib.request
import dejarun

def handle(user, fails):
    dejarun.label(user=user)
    body = json.dumps({"mail": f"{user}@example.org"}).encode()
    urllib.request.urlopen(os.environ["WORLD_URL"] + "/echo", body).read()
    if fails:
        dejarun.flag("unhappy")

if __name__ == "__main__":
    for user in os.environ["USERS"].split():
        handle(user.rstrip("!"), user.endswith("!"))
"""


def serve(project, *users, keep="failures"):
    command = ("--each", "worker:handle", "--keep", keep, "--", sys.executable, project.write("worker.py", WORKER))
    result = project.dejarun("record", *command, env=project.live_env | {"USERS": " ".join(users)})
    assert result.code == 0, result.stderr


def users(project, *flags):
    return [row["labels"]["user"] + "!" * bool(row["path"]) for row in rows(project, *flags)]


def everything(project, s3):
    files = [path for path in project.path.glob(".dejarun/**/*") if path.is_file() and not path.is_symlink()]
    assert all(
        path.stat().st_mode & 0o077 == 0 for path in files if path.name != ".gitignore" and "suites" not in path.parts
    )
    return b"".join([*(path.read_bytes() for path in files), *(s3.objects().values() if s3 else ())])


def test_erase_takes_tapes_forks_and_every_trace_but_what_is_pinned(project, s3, make_keys):
    private, public = make_keys()
    project.env["DEJARUN_SIGN_KEY"] = private
    serve(project, "alice!", "bob!", "alice", "bob", "alice!")
    first, other, _, _, held = (row["id"] for row in rows(project))
    assert project.dejarun("replay", first, "--set", "2=other").code == 0
    project.write("checks.py", "def never(recorded, new): return False")
    assert project.dejarun("test", "--check", "checks.py:never").code == 1
    assert project.dejarun("pin", held).code == 0 and users(project, "--grep", "BOB@example") == ["bob!"]

    dry = project.dejarun("erase", "--label", "user=alice")
    assert dry.code == 0 and "Would erase 3 runs" in dry.stdout and len(rows(project)) == 6
    result = project.dejarun("erase", "--label", "user=alice", "--yes")
    assert result.code == 1 and f"kept {held}: it is pinned" in result.stdout, result.stdout
    assert users(project) == ["bob!", "bob", "alice!"]
    project.dejarun("pin", held, "--remove")
    result = project.dejarun("erase", "--grep", "alice@example.org", "--yes")
    assert result.code == 0 and "Receipt: " in result.stdout, result.stdout + result.stderr
    assert users(project) == ["bob!", "bob"] and b"alice" not in (left := everything(project, s3))
    assert b'"sha256"' in left and [path.stem for path in project.path.rglob("*.tape")] in ([other], [])
    for command in ("show", "verify", "replay"):
        assert f"The run {first} was erased" in project.dejarun(command, first[:-1]).stderr
    assert project.dejarun("verify", other, "--key", public).code == 0


def test_gc_keeps_failures_longer_and_pins_for_ever(project, s3):
    serve(project, "ann!", "ben", "cat", keep="all")
    serve(project, "dan")
    assert "Set retain_days" in project.dejarun("gc").stderr
    project.dejarun("pin", rows(project)[2]["id"])
    project.write("pyproject.toml", "[tool.dejarun]\nretain_days = { failed = 30, healthy = 0 }")
    assert "Would delete 1 tape" in project.dejarun("gc", "--dry-run").stdout and len(rows(project)) == 4
    assert project.dejarun("gc").code == 0 and users(project) == ["ann!", "cat!"]
    assert project.dejarun("gc", env={"DEJARUN_RETAIN_DAYS": "0"}).code == 0 and users(project) == ["cat!"]
    assert b'"ben"' not in everything(project, s3) and project.dejarun("replay", "last").code == 0
    assert "retain_days" in project.dejarun("gc", env={"DEJARUN_RETAIN_DAYS": "soon"}).stderr.lower()


def test_the_index_follows_the_store_and_mends_itself(project):
    serve(project, "ann!", "ben")
    assert users(project) == ["ann!", "ben"]
    project.record("import dejarun; dejarun.label(user='cat')")
    shutil.copy(project.tape, store := project.path / ".dejarun")
    serve(project, "dan")
    assert users(project) == ["ann!", "ben", "cat!", "dan"]
    os.unlink(rows(project)[0]["path"]), os.unlink(store / "run.tape")
    assert users(project) == ["ann", "ben", "dan"]
    (index,) = store.glob("index/*")
    for damage in (b"not a database" * 99, index.read_bytes()[:5000], b""):
        index.write_bytes(damage)
        assert users(project, "--label", "user=ben") == ["ben"]


def test_strays_and_links_are_named_and_left_alone(project):
    serve(project, "ann!")
    store, tape = project.path / ".dejarun", rows(project)[0]["path"]
    outside = shutil.copy(tape, project.outside / "kept.tape")
    (store / "link.tape").symlink_to(outside)
    (store / "notes.txt").write_text("ann"), (store / "foreign.tape").write_text("Type ann")
    assert "foreign.tape is not a dejarun tape" in project.dejarun("ls").stderr and users(project) == ["ann!"]
    result = project.dejarun("erase", "--grep", "ann@", "--yes")
    assert result.code == 1 and all(name in result.stdout for name in ("link.tape", "notes.txt", "foreign.tape"))
    assert "was erased" in project.dejarun("show", tape).stderr

    serve(project, "ben")
    (store / "summaries").rename(moved := project.outside / "summaries")
    (store / "summaries").symlink_to(moved)
    result = project.dejarun("gc", env={"DEJARUN_RETAIN_DAYS": "0"})
    assert result.code == 2 and "is a link" in result.stderr and list(moved.iterdir())
    assert all(path.exists() for path in (outside, store / "notes.txt", store / "foreign.tape"))


def test_an_erasure_that_is_interrupted_anywhere_is_finished_by_the_next(project, monkeypatch, tmp_path):
    serve(project, "alice!", "bob", "alice", "bob!")
    project.dejarun("replay", rows(project)[0]["id"], "--set", "2=other")
    criterion = erasure.Criterion([("user", "alice")], None)
    for left in range(99):
        store = shutil.copytree(project.path / ".dejarun", tmp_path / f"store{left}")
        monkeypatch.setenv("DEJARUN_STORE", str(store))
        archive, moves = Archive(str(project.path)), iter(range(left))
        with monkeypatch.context() as patch:
            for name in ("create", "delete"):
                real = getattr(Folder, name)
                patch.setattr(Folder, name, lambda *args, real=real, moves=moves: (next(moves), real(*args)))
            try:
                erasure.carry_out(archive, criterion, erasure.plan(archive, criterion))
                break
            except StopIteration:
                pass
        erasure.carry_out(archive, criterion, erasure.plan(archive, criterion))
        lines = [line for path in store.glob("summaries/*") for line in path.read_text().splitlines()]
        assert {(row["labels"]["user"], row["failed"]) for row in map(json.loads, lines)} == {
            ("bob", True),
            ("bob", False),
        }
        assert len(list(store.glob("*.tape"))) == 1
    assert 6 < left < 98


@pytest.mark.parametrize("url", ["s3://", "s3:/tapes", "gs://tapes", "s3://key:hunter2@tapes/x", "s3://tapes/../x"])
def test_a_bad_url_is_refused_before_anything_runs(project, url):
    result = project.dejarun("record", "--", sys.executable, "-c", "print('ran')", env={"DEJARUN_STORE": url})
    assert (
        (result.code, result.stdout) == (125, "") and "s3://BUCKET" in result.stderr and "hunter2" not in result.stderr
    )
