"""State outside the project: taped, and never touched by a replay."""

import os
import shutil
import textwrap

import pytest

PRELUDE = "import os, sys, shutil, tempfile\nfrom pathlib import Path\nS = Path(sys.argv[1])\n"


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def state(project):
    (project.outside / "notes.txt").write_text("first\nsecond\n")
    (project.outside / "deep" / "er").mkdir(parents=True)
    (project.outside / "deep" / "er" / "a.json").write_text("{}")
    return project.outside


@pytest.fixture
def on_state(project, state, roundtrip):
    """Round-trips a program with `S` as its state folder, which is emptied for the replay and must stay so."""

    def run(source, **options):
        def empty():
            shutil.rmtree(state)
            state.mkdir()
            project.move()

        recorded, _ = roundtrip(PRELUDE + textwrap.dedent(source), state, between=empty, **options)
        assert recorded.code == 0, recorded.stderr
        assert snapshot(state) == {}
        return recorded.stdout

    return run


def edit(project, old, new):
    script = project.path / "agent.py"
    assert old in script.read_text()
    script.write_text(script.read_text().replace(old, new))


def test_files_are_as_they_are_without_a_recorder(project, state, on_state):
    source = """
        import io, pickle
        for mode in ("r", "rb", "r+", "a", "a+b"):
            with open(S / "notes.txt", mode) as f:
                print(f, type(f), f.name, f.mode, f.tell(), f.seekable(), f.isatty())
        for call in (
            lambda: open(S / "missing"), lambda: open(S), lambda: open(S / "notes.txt", "x"),
            lambda: open(S / "notes.txt", "wb", encoding="ascii"), lambda: open(S / "notes.txt", "rw"),
            lambda: os.rename(S / "missing", S / "b"), lambda: os.rmdir(S / "deep"), lambda: os.mkdir(S / "deep"),
            lambda: os.listdir(S / "notes.txt"), lambda: os.stat(bytes(S / "missing")), lambda: open(""),
            lambda: os.stat(None), lambda: open("a\\0b"), lambda: os.readlink(S), lambda: os.chdir(S / "missing"),
        ):
            try:
                call()
            except Exception as error:
                print(repr(error), error)
        class Holder:
            read = open
        print(Holder().read(S / "notes.txt").read(), pickle.loads(pickle.dumps(os.stat)) is os.stat)
        print(os.stat in os.supports_dir_fd, shutil.rmtree.avoids_symlink_attacks, io.open is open)
        print(sorted((repr(e), e.path, e.is_dir(), isinstance(e, os.DirEntry)) for e in os.scandir(S)))
    """
    plain = project.python(PRELUDE + textwrap.dedent(source), state)
    assert on_state(source) == plain.stdout != ""


def test_listings_links_and_attributes(on_state):
    printed = on_state("""
        import glob
        os.symlink("notes.txt", S / "soft"); os.link(S / "notes.txt", S / "hard")
        os.chmod(S / "hard", 0o600); os.truncate(S / "hard", 5); os.utime(S / "hard", (5, 7))
        open(os.fsencode(S) + b"/caf\\xe9", "w").close()
        print(ascii([(e.name, e.is_symlink(), e.stat(), e.inode()) for e in os.scandir(S)]))
        print(ascii((list(os.walk(S)), glob.glob(f"{S}/**", recursive=True), list(S.rglob("*.json")))))
        print(os.listdir(bytes(S)), os.access(S / "hard", os.W_OK), (S / "soft").resolve(), os.readlink(S / "soft"))
        print((S / "soft").read_text(), os.path.getmtime(S / "notes.txt"), os.path.samefile(S / "soft", S / "hard"))
    """)
    assert printed.endswith("first 7.0 True\n")


def test_copies_temporary_files_and_trees(on_state):
    assert "first" in on_state("""
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copytree(S, Path(scratch, "copy"))
            print(scratch, Path(scratch, "copy/notes.txt").read_text())
            shutil.move(Path(scratch, "copy"), S / "moved")
        with tempfile.NamedTemporaryFile("w+", dir=S, delete=False) as draft:
            draft.write("new"); draft.seek(0); print(draft.name, draft.read())
        os.replace(draft.name, S / "notes.txt")
        with tempfile.TemporaryFile() as nameless, tempfile.NamedTemporaryFile() as named:
            nameless.write(b"abc"); nameless.seek(1); print(nameless.read(), named.name)
        fd, name = tempfile.mkstemp(dir=S)
        os.write(fd, b"raw"); os.lseek(fd, 0, 0); print(os.read(fd, 9), os.fstat(fd))
        with os.fdopen(fd, "w") as f:
            f.write(" more")
        shutil.rmtree(S / "moved")
        left_to_the_end = tempfile.TemporaryDirectory(), tempfile.NamedTemporaryFile()
        print(Path(name).read_text(), (S / "notes.txt").read_text(), sorted(os.listdir(S)))
    """)


def test_a_folder_that_only_the_tape_has_can_be_entered(on_state):
    assert "er {}" in on_state("""
        os.chdir(S / "deep"); os.chdir("er")
        Path("b").write_text("x")
        print(os.getcwd(), open("a.json").read(), sorted(os.listdir()), open("../../notes.txt").read())
    """)


def test_archives_shelves_maps_and_locks(on_state):
    assert "busy" in on_state("""
        import dbm.dumb, fcntl, gzip, mmap, shelve, tarfile, zipfile
        with zipfile.ZipFile(S / "a.zip", "w") as z:
            z.write(S / "notes.txt", "n")
        with tarfile.open(S / "a.tar", "w") as t:
            t.add(S / "deep", "deep")
        print(zipfile.ZipFile(S / "a.zip").read("n"), tarfile.open(S / "a.tar").getnames())
        for n in range(2):
            with shelve.Shelf(dbm.dumb.open(str(S / "shelf"))) as shelf:
                shelf[str(n)] = [n] * 2000; print({key: len(value) for key, value in shelf.items()})
        with open(S / "notes.txt", "r+b") as f, open(S / "notes.txt") as other:
            print(mmap.mmap(f.fileno(), 0)[:5])
            fcntl.flock(f, fcntl.LOCK_EX)
            try:
                fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                print("busy")
    """)


def test_what_others_write_to_an_open_file_is_read(on_state):
    printed = on_state("""
        import dejarun, subprocess
        @dejarun.boundary
        def shell(line):
            subprocess.run(line, shell=True)
        with open(S / "notes.txt") as tail, open(S / "notes.txt", "a+") as log:
            tail.read()
            print("third", file=log, flush=True)
            log.seek(0)
            print(tail.read().split(), log.read().split())
        with tempfile.NamedTemporaryFile() as out:
            shell(f"echo child > {out.name}")
            print(out.read())
    """)
    assert printed == "['third'] ['first', 'second', 'third']\nb'child\\n'\n"


def test_pipes_and_devices_are_read_only_as_far_as_asked(on_state):
    printed = on_state(
        """
        import threading
        os.mkfifo(S / "pipe")
        threading.Thread(target=lambda: (S / "pipe").write_text("piped")).start()
        print((S / "pipe").read_text(), open("/dev/stdin").readline(), open("/dev/urandom", "rb").read(8).hex())
        print("lost", file=open(os.devnull, "w"))
        print(open("/proc/self/stat").read())
        """,
        stdin="typed\n",
    )
    assert printed.startswith("piped typed\n")


def test_threads_and_event_loops(on_state):
    assert "'7'" in on_state("""
        import asyncio
        from concurrent.futures import ThreadPoolExecutor
        def job(n):
            with tempfile.NamedTemporaryFile("w", dir=S, delete=False) as f:
                f.write(str(n))
            return Path(f.name).read_text()
        with ThreadPoolExecutor(4) as pool:
            print(list(pool.map(job, range(8))))
        print(asyncio.run(asyncio.to_thread((S / "notes.txt").read_text)))
    """)


def test_content_is_stored_once_and_an_unread_log_not_at_all(project, state, on_state):
    (state / "big").write_bytes(os.urandom(3_000_000))
    (state / "log").write_bytes(os.urandom(3_000_000))
    on_state("""
        import zlib
        for _ in range(3):
            print(zlib.crc32((S / "big").read_bytes()))
            for name in ("big", "log"):
                with open(S / name, "a+") as f:
                    f.write("more")
    """)
    assert 3_000_000 < project.tape.stat().st_size < 4_000_000


def test_steps_are_what_the_program_read_and_changed(project, state, on_state):
    on_state("""
        (S / "notes.txt").exists(), os.listdir(S), tempfile.gettempdir(), open("pyproject.toml").read()
        (S / "out").write_text((S / "notes.txt").read_text().upper())
        os.remove(S / "out")
    """)
    names = [step["name"] for step in project.show()["steps"]]
    assert names == [f"read {state}/notes.txt", f"write {state}/out", f"remove {state}/out"]
    assert "FIRST" in str(project.show("--all"))


@pytest.mark.parametrize(
    "new",
    [
        '(S / "out").write_text("two")',
        '(S / "out").write_text("on")',
        '(S / "out").write_text("one more")',
        '(S / "other").write_text("one")',
        '(S / "out").write_text("one"); os.remove(S / "notes.txt")',
        '(S / "out").write_text("one"); os.mkdir(S / "new")',
        '(S / "out").write_text("one"); (S / "notes.txt").read_text()',
        '(S / "out").write_text("one"); (S / "notes.txt").exists()',
        "pass",
    ],
)
def test_another_effect_or_an_untaped_read_diverges(project, state, new):
    project.record(PRELUDE + '(S / "out").write_text("one")', state)
    before = snapshot(state)
    edit(project, '(S / "out").write_text("one")', new)
    assert project.replay().code == 123
    assert snapshot(state) == before


def test_a_block_reaches_functions_that_were_imported_before_it(project, state):
    source = """
        import dejarun, glob, sqlite3, tarfile
        from os import listdir
        def work():
            with tempfile.NamedTemporaryFile(dir=S) as f, tarfile.open(S / "a.tar", "w") as t:
                t.add(S / "notes.txt", "n")
                rows = sqlite3.connect(S / "a.db").execute("select random()").fetchall()
                return f.name, rows, listdir(S), list(S.rglob("*.json"))
        with dejarun.record("block.tape"):
            recorded = work()
        shutil.rmtree(S)
        with dejarun.replay("block.tape"):
            replayed = work()
        print(replayed == recorded, S.exists())
    """
    result = project.python(PRELUDE + textwrap.dedent(source), state)
    assert result.stdout == "True False\n", result.stderr


def test_a_file_that_is_never_closed_is_compared(project, state, on_state):
    on_state('out = open(S / "out", "w"); out.write("one")')
    edit(project, '"one"', '"two"')
    assert project.replay().code == 123


@pytest.mark.parametrize("added", ['log.error("more")', 'log.addHandler(logging.FileHandler(S / "new.log"))'])
def test_other_logging_is_drift(project, state, on_state, added):
    on_state("""
        import logging.handlers
        log = logging.getLogger()
        log.addHandler(logging.handlers.RotatingFileHandler(S / "a.log", maxBytes=30, backupCount=2))
        for n in range(6):
            log.error("line number %d", n)
        pass
    """)
    edit(project, "pass", added)
    replayed = project.replay()
    assert (replayed.code, replayed.report["verdict"]) == (0, "drifted")
    assert snapshot(state) == {}


@pytest.mark.parametrize("flag", ["--live", "--allow"])
def test_a_fork_makes_the_file_calls_that_it_is_told_to(project, state, flag):
    project.record(PRELUDE + "print((S / 'notes.txt').read_text(), end='')\n", state)
    (state / "notes.txt").write_text("changed\n")
    with (project.path / "agent.py").open("a") as script:
        script.write("with open(S / 'new', 'w+') as file:\n    file.write('x'), file.seek(0), print(file.read())\n")
        script.write("os.rename(S / 'new', S / 'newer')\n")
    assert project.replay().code == 123 and not list(state.glob("new*"))
    forked = project.replay(flag, "file")
    assert forked.stdout == ("changed\n" if flag == "--live" else "first\nsecond\n") + "x\n", forked.stderr
    assert forked.code == 0 and [(path.name, path.read_text()) for path in state.glob("new*")] == [("newer", "x")]
