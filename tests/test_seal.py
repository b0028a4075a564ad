"""Every attempt here is aimed at the test's own loopback world, or its own temporary files."""

import ctypes
import os
import resource
import socket

import pytest

ABI = ctypes.CDLL(None).syscall(444, None, ctypes.c_long(0), ctypes.c_long(1))
PRELUDE = "import ctypes, dejarun, os, socket, sys\nfrom dejarun._engine import context\nlibc = ctypes.CDLL(None)\n"


def replay_with(project, edit):
    project.record("pass")
    project.write("agent.py", PRELUDE + edit)
    return project.replay()


def test_a_socket_that_is_not_taped_is_reported_and_then_refused(project, world):
    recorded = project.record(f"""
        import socket
        with socket.socket(fileno=socket.create_connection(("127.0.0.1", {world.port})).detach()) as raw:
            raw.sendall(b"GET /random HTTP/1.0\\r\\n\\r\\n")
            print(raw.recv(12))
    """)
    assert recorded.code == 0 and world.hits == 1
    assert f"agent.py:2: a socket connection to 127.0.0.1:{world.port}" in recorded.stderr
    assert "dejarun.boundary" in recorded.stderr
    replayed = project.replay()
    assert (replayed.code, replayed.report["divergence"]["site"], len(world.connections)) == (123, "agent.py:2", 1)


def test_harmless_sockets_and_devices_pass(roundtrip):
    recorded, _ = roundtrip("""
        import asyncio, multiprocessing, os, socket, urllib3
        multiprocessing.Lock()
        socket.getaddrinfo("127.0.0.1", 80)
        with open(os.devnull, "w") as nowhere:
            nowhere.write("x")
        async def main():
            (reader, ours), (_, theirs) = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
            theirs.writelines([b"a", b"b\\n"])
            print(await reader.readline())
        asyncio.run(main())
    """)
    assert recorded.stdout == "b'ab\\n'\n" and "Not captured" not in recorded.stderr


@pytest.mark.parametrize(
    "attempt",
    [
        "socket.create_connection(('127.0.0.1', {port}))",
        "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', {port}))",
        "sys.audit('socket.getaddrinfo', 'shop.invalid', 80, 0, 0, 0)",
        "os.system('true')",
        "os.posix_spawn('/bin/true', ['true'], {{}})",
        "os.fork()",
        "os.kill(os.getppid(), 0)",
    ],
)
def test_network_and_processes_are_refused_even_on_the_live_side(project, world, attempt):
    replayed = replay_with(project, f"with context.passthrough(): {attempt.format(port=world.port)}")
    assert replayed.code == 123 and "Refused" in replayed.stderr and world.connections == []


@pytest.mark.parametrize(
    "attempt",
    [
        "real.open(kept, os.O_WRONLY | os.O_TRUNC)",
        "real.open(kept + '.new', os.O_CREAT)",
        "real.remove(kept)",
        "real.rename(kept, kept + '.new')",
        "real.mkdir(kept + '.new')",
        "real.chmod(kept, 0)",
        "real.utime(kept, (0, 0))",
        "real.truncate(kept, 0)",
        "real.link(kept, kept + '.new')",
        "real.symlink(kept, kept + '.new')",
    ],
)
def test_a_change_that_escapes_the_boundaries_is_refused(project, attempt):
    kept = project.outside / "kept"
    kept.write_text("kept")
    before = kept.stat()
    unpatched = "import _imp, posix; real = _imp.create_builtin(posix.__spec__); _imp.exec_builtin(real)"
    replayed = replay_with(project, f"{unpatched}\nkept = {str(kept)!r}\n{attempt}")
    assert replayed.code == 123 and "Refused: an attempt to" in replayed.stderr
    assert os.listdir(project.outside) == ["kept"] and kept.stat() == before


def test_a_finalizer_cannot_act_after_the_verdict(project):
    replay_with(
        project,
        f"class Late:\n def __del__(self, open=open): open({str(project.outside / 'late')!r}, 'w')\nlate = Late()",
    )
    assert os.listdir(project.outside) == []


def test_the_kernel_stops_native_writes_where_the_report_says_so(project):
    replayed = replay_with(project, f"libc.creat({bytes(project.outside / 'native')!r}, 0o600)")
    assert replayed.report["seal"]["files"] == ("kernel" if ABI >= 2 else "hook")
    assert os.listdir(project.outside) == ([] if ABI >= 2 else ["native"])


@pytest.mark.parametrize("kind", ["tcp", "udp", "unix"])
def test_the_kernel_stops_native_sockets(project, kind):
    family, type = {"tcp": (2, 1), "udp": (2, 2), "unix": (1, 2)}[kind]
    with socket.socket(family, type) as server:
        if kind == "unix":
            server.bind(name := b"\0dejarun-test-" + os.urandom(8).hex().encode())
        else:
            server.bind(("127.0.0.1", 0))
            name = server.getsockname()[1].to_bytes(2) + socket.inet_aton("127.0.0.1") + bytes(8)
        if kind == "tcp":
            server.listen()
        address = family.to_bytes(2, "little") + name
        target = f"{address!r}, {len(address)}"
        edit = f"s = libc.socket({family}, {type}, 0)\n"
        edit += f"print(libc.connect(s, {target}), libc.sendto(s, b'x', ctypes.c_size_t(1), 0, {target}))"
        replayed = replay_with(project, edit)
    assert (replayed.stdout, replayed.report["seal"]["network"]) == ("-1 -1\n", "kernel")


@pytest.mark.parametrize("attempt", ["os.chmod, (kept, 0o600)", "os.system, ('chmod 600 ' + kept,)"])
def test_a_finalizer_is_refused_while_the_interpreter_is_torn_down(project, attempt):
    (kept := project.outside / "kept").write_text("kept")
    before = kept.stat()
    late = f"class Late:\n def __del__(self): self.act(*self.args)\nlate = Late()\nlate.act, late.args = {attempt}"
    replayed = replay_with(project, f"kept = {str(kept)!r}\n{late}")
    assert "the replay is over" in replayed.stderr and kept.stat() == before


def test_the_kernel_stops_native_changes_of_attributes_and_new_programs(project):
    (kept := project.outside / "kept").write_text("kept")
    before = kept.stat()
    calls = "libc.chmod(kept, 0), libc.utimes(kept, None), libc.chown(kept, -1, -1), libc.system(b'echo started') > 0"
    replayed = replay_with(project, f"kept = {bytes(kept)!r}\nprint({calls})")
    assert replayed.stdout == "-1 -1 -1 True\n" and kept.stat() == before


@pytest.mark.parametrize(
    "attempt",
    [
        "os.setpriority(os.PRIO_PROCESS, pid, 19)",
        "psutil.Process(pid).nice(19)",
        "resource.prlimit(pid, resource.RLIMIT_NOFILE, (50, 50))",
        # A Python that is built for older kernels, as conda-forge's is, has no pidfds.
        *["signal.pidfd_send_signal(os.pidfd_open(pid), signal.SIGKILL)"] * hasattr(os, "pidfd_open"),
    ],
)
def test_a_block_cannot_act_on_another_process(project, attempt):
    sleeper = project.start("sleep", "60")

    def state():
        return os.getpriority(os.PRIO_PROCESS, sleeper.pid), resource.prlimit(sleeper.pid, resource.RLIMIT_NOFILE)

    before = state()
    replayed = project.python(f"""
        import dejarun, os, psutil, resource, signal
        pid = {sleeper.pid}
        with dejarun.record("t.tape"): psutil.Process(pid)
        with dejarun.replay("t.tape"): {attempt}
    """)
    assert "Refused" in replayed.stderr and "another process" in replayed.stderr
    assert sleeper.poll() is None and state() == before


def test_a_replay_that_sets_its_own_priority_sets_its_own(roundtrip):
    recorded, _ = roundtrip("""
        import os, psutil
        os.setpriority(os.PRIO_PROCESS, os.getpid(), 18)
        print(os.nice(0))
        psutil.Process(os.getpid()).nice(19)
        print(os.nice(0))
    """)
    assert recorded.stdout == "18\n19\n" and "Not captured" not in recorded.stderr
