"""Native code and inherited descriptors repeat no effect: in a fork, in a block, and where the kernel has no fence."""

import socket
import struct
import sys
import sysconfig

import pytest
from support.project import DEJARUN

from dejarun._native.symbols import why_it_may_act
from dejarun._seal import kernel

watched = pytest.mark.skipif(not kernel.can_ask_a_watcher(), reason="needs seccomp's listener")
NATIVE = """
import ctypes, os, struct, sys
libc = ctypes.CDLL(None)
def append(fd=None):
    libc.write(fd or libc.open(b"ledger", 0o2101, 0o600), b"x", 1)
def connect():
    port = int(os.environ["PORT"])
    fd = libc.socket(2, 1, 0)
    libc.connect(fd, struct.pack("=H", 2) + struct.pack("!H4B8x", port, 127, 0, 0, 1), 16)
    return fd
"""
ACTS = {"write": "append()", "connect": "append(connect())", "program": "libc.system(b'printf x >> ledger')"}


@pytest.fixture
def effects(project):
    """Counts the bytes that native code has added to the ledger, or sent to a listener."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        project.env["PORT"] = listener.getsockname()[1]
        (ledger := project.path / "ledger").touch()
        received = []

        def count():
            while True:
                try:
                    with listener.accept()[0] as caller:
                        received.extend(caller.recv(99))
                except BlockingIOError:
                    return len(received) + ledger.stat().st_size

        yield count


@watched
@pytest.mark.parametrize("act", ACTS)
def test_a_fork_opens_nothing_to_native_code_that_it_does_not_name(project, effects, act):
    query = "import sqlite3\nsqlite3.connect('shop.db').execute('select 1')\n"
    assert project.record(NATIVE + query + ACTS[act]).code == 0 and effects() == 1
    forked = project.replay("--live", "db")
    assert (effects(), forked.report["seal"]) == (1, {"files": "kernel", "network": "kernel"}), forked.stderr
    assert forked.report["verdict"] == ("forked" if act == "write" else "diverged")


@watched
def test_a_fork_fences_the_standard_librarys_native_code(project):
    pytest.importorskip("readline")
    project.record("""
        import inspect, readline, sqlite3
        sqlite3.connect("shop.db").execute("select 1")
        inspect.unwrap(readline.write_history_file)("past")  # the native function, which no boundary covers
    """)
    project.write("past", "newer")
    forked = project.replay("--live", "db")
    assert (project.path / "past").read_text() == "newer"
    # Since Python 3.14 it announces its file, so the recording knows of that, and the fork writes to a copy.
    assert forked.code == (0 if sys.version_info >= (3, 14) else 123), forked.stderr


@watched
def test_a_live_tool_opens_nothing_to_another_thread(project, effects):
    program = """
import dejarun, threading
began, ended = os.pipe(), os.pipe()
def other():
    libc.read(began[0], ctypes.create_string_buffer(1), 1)
    append(connect())
    libc.write(ended[1], b"x", 1)
@dejarun.tool
def look():
    libc.write(began[1], b"x", 1)
    libc.read(ended[0], ctypes.create_string_buffer(1), 1)
threading.Thread(target=other).start()
look()
"""
    assert project.record(NATIVE + program).code == 0 and effects() == 1
    assert project.replay("--live", "tool:look").code == 123 and effects() == 1


BLOCKS = """
import dejarun, threading
{before}
with dejarun.record("block.tape"):
    {act}
try:
    with dejarun.replay("block.tape"):
        {act}
except dejarun.Divergence as divergence:
    print(divergence)
{act}
"""
OLDER = {
    "open file": ("fd = libc.open(b'ledger', 0o2101, 0o600)", "append(fd)"),
    "connection": ("fd = connect()", "append(fd)"),
    "older thread": (
        "import concurrent.futures\npool = concurrent.futures.ThreadPoolExecutor(1)\npool.submit(int).result()",
        "pool.submit(append).result()",
    ),
}


@watched
@pytest.mark.parametrize("case", [*ACTS, *OLDER])
def test_native_code_is_refused_within_a_replayed_block_and_only_there(project, effects, case):
    before, act = OLDER.get(case) or ("", ACTS[case])
    result = project.python(NATIVE + BLOCKS.format(before=before, act=act))
    assert (result.code, effects()) == (0, 2) and "made by native code" in result.stdout, result


@watched
def test_a_block_keeps_native_code_from_an_older_unix_connection(project):
    before = """
import socket
server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
server.bind("s")
server.listen()
client.connect("s")
"""
    program = BLOCKS.format(before=before, act="append(client.fileno())") + "print(server.accept()[0].recv(9))"
    result = project.python(NATIVE + program)
    assert "a connection from before the replay" in result.stdout and result.stdout.endswith("b'xx'\n"), result


@watched
def test_a_block_stops_a_cursor_from_before_it_without_waiting_for_a_reply(project, shop):
    before = """
import os, psycopg2
connection = psycopg2.connect(os.environ["DATABASE_URL"])
connection.autocommit = True
cursor = connection.cursor()
"""
    program = BLOCKS.format(before=before, act="cursor.execute('update item set price = price + 1')")
    result = project.python(program.rstrip().rpartition("\n")[0])
    assert "a connection from before the replay" in result.stdout, result
    assert shop.query("select price::text from item where name = 'mug'") == [("5.50",)]


def test_a_wrapper_that_a_live_fork_cannot_seal_is_not_run(project):
    project.write("run.sh", "echo ran >> log\npython agent.py\n")
    project.record("import sqlite3\nsqlite3.connect('shop.db').execute('select 1')")
    for wrapper in (["sh", "run.sh"], ["nice", "sh", "-c", "echo ran >> log; python agent.py"]):
        refused = project.replay("--live", "db", "--", *wrapper)
        assert refused.code == 125 and "cannot seal it" in refused.stderr and not (project.path / "log").exists()
    assert project.replay("--live", "db", "--", "nice", sys.executable, "agent.py").code == 0


def test_a_block_does_not_write_to_an_older_child(project):
    before = "import subprocess\nchild = subprocess.Popen('cat > ledger', shell=True, stdin=subprocess.PIPE, text=True)"
    result = project.python(BLOCKS.format(before=before, act="child.stdin.write('x')") + "child.communicate()")
    assert (project.path / "ledger").read_text() == "xx" and "a pipe from before the block" in result.stdout


@pytest.mark.parametrize("write", ["os.write(3, b'{}')", "print('{}', file=open(3, 'w'))"])
def test_an_inherited_descriptor_is_compared_and_not_written(project, write):
    def shell(*args):
        return project.run("sh", "-c", 'exec "$@" 3>>ledger', "sh", *DEJARUN, *args)

    project.write("agent.py", "import os\n" + write.format("refund"))
    assert shell("record", "-o", project.tape, "--", sys.executable, "agent.py").code == 0
    assert shell("replay", project.tape).code == project.replay().code == 0
    project.write("agent.py", "import os\n" + write.format("other"))
    assert shell("replay", project.tape).code == 123
    project.write("agent.py", "import ctypes\nctypes.CDLL(None).write(3, b'other', 5)")
    assert shell("replay", project.tape).code == 123
    assert (project.path / "ledger").read_text().strip() == "refund"


def without_a_fence(project):
    """An interpreter that takes itself to be on macOS."""
    project.run(sys.executable, "-m", "venv", "--without-pip", project.outside)
    packages = next(project.outside.glob("lib/*/site-packages"))
    (packages / "other_system.pth").write_text("import ctypes, sys; sys.platform = 'darwin'\n")
    return project.outside / "bin/python"


@pytest.mark.parametrize(
    ("act", "is_watched"),
    [pytest.param("write", True, marks=watched), pytest.param("connect", True, marks=watched), ("connect", False)],
)
def test_without_a_fence_a_tape_with_native_io_is_not_run(project, effects, act, is_watched):
    python = without_a_fence(project)
    project.write("agent.py", NATIVE + "print('began')\n" + ACTS[act])
    project.dejarun("record", "-o", project.tape, "--", sys.executable if is_watched else python, "agent.py")
    refused = project.replay("--", python, "agent.py")
    assert (refused.code, refused.stdout, effects()) == (125, "", 1) and "no fence" in refused.stderr


def test_without_a_fence_a_replay_claims_nothing_of_native_code(project):
    python = without_a_fence(project)
    project.write("agent.py", "print(1)")
    project.dejarun("record", "-o", project.tape, "--", python, "agent.py")
    replayed = project.replay("--", python, "agent.py")
    assert replayed.code == 0 and "is not known" in replayed.stderr and "nothing was called" not in replayed.stderr


LIKE_MACOS = "import types, dejarun._seal.kernel as k; k.sys = types.SimpleNamespace(platform='darwin')"


def like_macos(project):
    """As `without_a_fence`, with the installed libraries, which are not told."""
    python = without_a_fence(project)
    pth = next(project.outside.glob("lib/*/site-packages/other_system.pth"))
    pth.write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n{LIKE_MACOS}\n")
    return python


STORE = "import duckdb\nwith duckdb.connect('store') as db:\n    db.execute('create table if not exists t as select 1')"


@pytest.mark.slow
def test_without_a_fence_native_code_that_could_act_is_not_loaded(project):
    python = like_macos(project)
    project.write("agent.py", STORE)
    project.dejarun("record", "-o", project.tape, "--", python, "agent.py")
    (store := project.path / "store").unlink()
    refused = project.replay("--", python, "agent.py")
    assert refused.code == 125 and 'harmless_native = ["_duckdb"]' in refused.stderr and not store.exists(), refused
    project.replay("--", python, "agent.py", env={"DEJARUN_HARMLESS_NATIVE": "_duckdb"})
    assert store.exists()
    project.write("agent.py", "import ctypes\nctypes.CDLL('libz.so.1')")
    project.dejarun("record", "-o", project.tape, "--", python, "agent.py")
    assert 'harmless_native = ["libz"]' in project.replay("--", python, "agent.py").stderr
    project.write("block.py", BLOCKS.format(before="import duckdb", act="pass"))
    assert "The native code of _duckdb" in project.run(python, "block.py").stderr


@pytest.mark.slow
def test_without_a_fence_the_usual_libraries_replay(project):
    python = like_macos(project)
    libraries = "openai, anthropic, langchain.agents, langgraph.graph, pydantic_ai, aiohttp, grpc, mmh3, numpy, uvloop"
    project.write("agent.py", f"import {libraries}\nopenai.OpenAI().chat.completions.create(model='m', messages=HI)")
    project.write("agent.py", "HI = [{'role': 'user', 'content': 'hi'}]\n" + (project.path / "agent.py").read_text())
    assert project.dejarun("record", "-o", project.tape, "--", python, "agent.py", env=project.live_env).code == 0
    replayed = project.replay("--", python, "agent.py")
    assert replayed.code == 0 and "is not known" in replayed.stderr, replayed.stderr


@pytest.mark.parametrize(
    ("symbol", "library", "why"),
    [
        ("_PyLong_FromLong", "/usr/lib/libSystem.B.dylib", None),
        ("_open$NOCANCEL", "/usr/lib/libc++.1.dylib", "it calls _open$NOCANCEL"),
        ("_H5Fcreate", "@rpath/libhdf5.dylib", "it links to @rpath/libhdf5.dylib"),
    ],
)
def test_the_imports_of_a_mach_o_library_are_read(tmp_path, symbol, library, why):
    load = struct.pack("<6I40s", 0xC, 64, 24, 0, 0, 0, library.encode())
    table = struct.pack("<6I", 2, 24, 120, 1, 136, 64)
    thin = struct.pack("<8I", 0xFEEDFACF, 0x100000C, 0, 8, 2, 88, 0, 0) + load + table
    thin += struct.pack("<IB11x", 1, 1) + f"\0{symbol}\0".encode()
    for content in (thin, struct.pack(">7I", 0xCAFEBABE, 1, 0x100000C, 0, 28, len(thin), 0) + thin):
        (tmp_path / "x.so").write_bytes(content)
        assert why_it_may_act(str(tmp_path / "x.so")) == why
    (tmp_path / "x.so").write_bytes(thin[:50])
    assert why_it_may_act(str(tmp_path / "x.so")) == "its symbols cannot be read"


@watched
def test_a_block_changes_no_store_in_a_cache_or_a_temporary_folder(project):
    (cache := project.outside / ".cache/x").mkdir(parents=True)
    for store, said in ((cache / "store", "was refused an attempt"), (project.outside / "store", "Refused: ")):
        act = f"append(libc.open({bytes(store)!r}, 0o2101, 0o600))"
        program = BLOCKS.format(before="", act=act).replace('replay("block.tape")', 'replay("block.tape") as block')
        result = project.python(NATIVE + program + "print(block.report['drift'])")
        assert store.read_text() == "xx" and said in result.stdout, result


@pytest.mark.frameworks
def test_without_a_fence_cffi_opens_nothing_that_could_act(project):
    python, ledger = like_macos(project), project.path / "ledger"
    source = """
        import cffi
        (ffi := cffi.FFI()).cdef("int creat(const char *, int);")
        ffi.dlopen(None).creat(b"ledger", 0o600)
    """
    assert project.record(source, env={"DEJARUN_MAX_NATIVE_MB": 0}).code == 0
    ledger.unlink()
    refused = project.replay("--", python, "agent.py")
    assert refused.code == 125 and 'harmless_native = ["cffi"]' in refused.stderr and not ledger.exists()
