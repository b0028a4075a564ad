"""Clocks, randomness, ids and the order of sets."""

import sys
from collections import Counter

import pytest
from support.project import DEJARUN

from dejarun._tape import reader
from dejarun._tape.records import Values

READS = {
    "clocks": """
        import time
        from time import time as now, monotonic_ns
        print(now(), time.time_ns(), monotonic_ns(), time.perf_counter(), time.process_time())
        print(time.clock_gettime(time.CLOCK_REALTIME), time.strftime("%c %Z"), time.localtime(), time.ctime())
    """,
    "dates": """
        from datetime import UTC, date, datetime
        print(datetime.now(), datetime.now(UTC), datetime.today(), date.today(), datetime.now().astimezone())
    """,
    "random": """
        import random, secrets
        from random import choice, getrandbits
        deck = list(range(20)); random.shuffle(deck)
        print(deck, random.random(), random.gauss(0, 1), choice(deck), getrandbits(200), random.randbytes(4))
        print(random.Random().random(), random.SystemRandom().random(), secrets.token_hex(), secrets.randbelow(999))
    """,
    "a saved state": """
        import random
        state = random.getstate()
        first = random.random()
        random.seed(1)
        random.setstate(state)
        print(first, random.random(), random.random())
    """,
    "ids": """
        import os, tempfile, uuid, uuid_utils, uuid_utils.compat
        print(uuid.uuid4(), uuid.uuid1(), uuid_utils.uuid4(), uuid_utils.uuid7(), uuid_utils.compat.uuid7())
        print(os.getpid(), os.getppid(), os.urandom(4), tempfile.mktemp())
    """,
    "numpy": """
        import numpy as np
        print(np.random.rand(2), np.random.default_rng().integers(10**9), np.random.RandomState().randn())
    """,
    "the loop's clock": """
        import asyncio
        async def main():
            print(asyncio.get_running_loop().time())
        asyncio.run(main())
    """,
}


@pytest.mark.parametrize("name", READS)
def test_reads_that_differ_live_are_the_same_in_a_replay(roundtrip, project, name):
    recorded, _ = roundtrip(READS[name])
    assert recorded.code == 0, recorded.stderr
    assert project.python(READS[name]).stdout != recorded.stdout


def test_a_flood_of_reads_keeps_to_its_threads_and_lines_through_an_edit(roundtrip, project):
    source = """
        import atexit, random, threading, time
        atexit.register(time.time)
        def now(): return time.time_ns()
        def work(name, sums={}):
            early = late = drawn = 0
            for _ in range(9000):
                early += now()
                #
                late += now()
                drawn += random.getrandbits(40)
            sums[name] = early, late, drawn
            return sums
        (thread := threading.Thread(target=work, args=["other"])).start()
        sums = work("main")
        thread.join()
        print(sorted(sums.items()))
    """
    recorded, _ = roundtrip(source)
    assert recorded.code == 0 and "Traceback" not in recorded.stderr
    project.write("agent.py", source.replace("#", "now(), now()"))
    replayed = project.replay()
    assert (replayed.code, replayed.stdout) == (0, recorded.stdout)


def test_functions_that_share_a_line_and_an_offset_keep_their_own_keys(roundtrip, project):
    roundtrip("""
        import time
        for name in ("first", "second"):
            exec(f"def {name}(): return time.time()")
        for _ in range(1500):
            first(), second()
    """)
    reads = Counter()
    for record in reader.read(project.tape).records:
        if type(record) is Values and " __main__ " in record.key:
            reads[record.key.split()[3]] += len(record.values)
    assert reads == {"first": 1500, "second": 1500}


def test_replaced_functions_still_act_as_builtins(roundtrip):
    recorded, _ = roundtrip("""
        import copy, datetime, pickle, threading, time, numpy, pydantic
        class Timed:
            clock = time.time
        class Day(datetime.datetime):
            fromtimestamp = None
        assert Timed().clock() and pickle.loads(pickle.dumps(time.time)) is copy.deepcopy(time.time) is time.time
        assert type(datetime.datetime.now()) is datetime.datetime and type(Day.now()) is Day
        assert isinstance(threading.Lock(), __import__("_thread").LockType)
        print(numpy.datetime64(datetime.datetime.now()), pickle.loads(pickle.dumps(datetime.datetime.now())))
    """)
    assert recorded.code == 0, recorded.stderr


def test_the_recorded_process_id_stands_for_this_process(roundtrip, project):
    project.write("asyncio_worker.py", "import os\npid = os.getpid()\n")
    recorded, _ = roundtrip("""
        import os, subprocess
        from asyncio_worker import pid
        print(pid, os.getpgid(pid) == os.getpgrp(), os.getsid(pid) == os.getsid(0), os.getpriority(0, pid) < 99)
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
            print(os.getpriority(os.PRIO_PROCESS, child.pid), os.system("x" * 200000))
    """)
    assert recorded.code == 0 and recorded.stdout.endswith(f" {127 << 8}\n"), recorded.stderr


def test_standard_input_from_a_file_can_seek(project):
    project.write("lines", "one\ntwo\nthree\n")
    script = project.write(
        "agent.py",
        """
        import sys
        file = sys.stdin.buffer
        print(file.readline(), file.tell(), file.seek(-2, 1), file.read(), file.seek(0), file.raw.read(None))
        """,
    )
    shell = ("sh", "-c", '"$@" < lines', "sh")
    plain = project.run(*shell, sys.executable, script)
    recorded = project.run(*shell, *DEJARUN, "record", "-o", project.tape, "--", sys.executable, script)
    replayed = project.replay()
    assert plain.code == replayed.code == 0 and plain.stdout == recorded.stdout == replayed.stdout, replayed.stderr


@pytest.mark.parametrize("earlier_lines", [None, "a private line\nthe last line\n"])
def test_readlines_history_replays_and_its_file_is_left_alone(roundtrip, project, earlier_lines):
    pytest.importorskip("readline")
    history = project.outside / "history"
    if earlier_lines:
        history.write_text(earlier_lines)
    program = """
        import atexit, readline, sys
        try:
            readline.read_history_file(sys.argv[1])
        except FileNotFoundError:
            print("no history")
        print(readline.get_history_item(readline.get_current_history_length()))
        readline.add_history("a new line")
        readline.write_history_file(sys.argv[1])
        atexit.register(readline.append_history_file, 1, sys.argv[1])
    """

    def change_the_file():
        assert history.read_text().count("a new line") == 2
        history.write_text("newer\n")

    _, replayed = roundtrip(program, history, between=change_the_file)
    assert replayed.stdout == ("the last line\n" if earlier_lines else "no history\nNone\n")
    assert (history.read_text(), replayed.report["drift"]) == ("newer\n", [])
    assert "a private line" not in repr(reader.read(project.tape).records)


def test_standard_input_fills_a_buffer_of_wide_items(roundtrip):
    source = """
        import array, sys
        items = array.array("I", [0, 0])
        print(sys.stdin.buffer.raw.readinto(items), items.tobytes())
    """
    recorded, _ = roundtrip(source, stdin="0123456789")
    assert recorded.stdout == "8 b'01234567'\n", recorded.stderr


def test_set_literals_keep_their_order_whether_or_not_a_pyc_is_there(roundtrip, project):
    literals = [{f"tape{n}", "steps", "order", "script", "player", "writer", f"x{n}", "head"} for n in range(40)]
    project.write(
        "skills.py",
        "".join(f"print(list({sorted(names)!r}))\n".replace("[", "{").replace("]", "}") for names in literals),
    )
    roundtrip("import skills\n" + (project.path / "skills.py").read_text())


def test_one_more_draw_moves_no_other_value_and_is_reported(project):
    source = "import random, time, uuid\n{}print(uuid.uuid4(), random.random(), time.time())\n"
    recorded = project.record(source.format(""))
    project.write("agent.py", source.format("random.random(); time.time(); uuid.uuid4()\n"))
    replayed = project.replay()
    assert (replayed.code, replayed.stdout) == (0, recorded.stdout)
    assert "agent.py:2" in replayed.report["drift"][0]["message"]


def test_values_survive_a_renamed_function_and_a_reworded_line(project):
    recorded = project.record("import uuid\ndef old():\n    return uuid.uuid4()\nx = uuid.uuid4()\nprint(old(), x)\n")
    project.write("agent.py", "import uuid\ndef new():\n    return uuid.uuid4()\ny = uuid.uuid4()\nprint(new(), y)\n")
    assert project.replay().stdout == recorded.stdout


def test_an_observer_uses_up_none_of_the_programs_values(project):
    project.write("tracing.py", "import random, uuid\ndef span():\n    return uuid.uuid4(), random.getrandbits(64)\n")
    source = "import random, uuid, tracing\nfor _ in 1, 2:\n    {}\n    print(uuid.uuid4(), random.getrandbits(64))\n"
    recorded = project.record(source.format("tracing.span()"))
    project.write("agent.py", source.format("pass"))
    assert project.replay().stdout == recorded.stdout


def test_a_changed_seed_counts(project):
    recorded = project.record("import random\nrandom.seed(1)\nprint(random.random())\n")
    project.write("agent.py", "import random\nrandom.seed(2)\nprint(random.random())\n")
    assert project.replay().stdout != recorded.stdout


def test_a_clock_that_the_tape_lacks_runs_on_from_the_recorded_time(project):
    recorded = project.record("import time\nprint(time.time())\n")
    project.write(
        "agent.py",
        """
        import time
        print(time.time())
        end = time.time() + 0.01
        while time.time() < end:
            pass
    """,
    )
    assert (replayed := project.replay()).code == 0 and replayed.stdout == recorded.stdout


def test_functions_imported_before_a_block_are_covered(project):
    result = project.python("""
        from random import random
        from time import time
        from uuid import uuid4
        import dejarun
        def read():
            return time(), random(), uuid4()
        with dejarun.record("block.tape"):
            first = read()
        with dejarun.replay("block.tape"):
            again = read()
        assert first == again != read()
    """)
    assert result.code == 0, result.stderr


def test_a_helper_that_is_called_once_more_moves_no_value(project):
    source = "import time\ndef now():\n    return time.time()\n{}\nprint(now())\n"
    recorded = project.record(source.format("pass"))
    project.write("agent.py", source.format("started = now()"))
    assert project.replay().stdout == recorded.stdout


def test_a_finalizer_may_set_a_context_variable_amid_another_set(roundtrip):
    """Each boundary sets one. Left to itself, CPython 3.11 crashes on this program."""
    recorded, _ = roundtrip("""
        import contextvars, gc
        own = [contextvars.ContextVar(str(n)) for n in range(4)]
        class Cycle:
            def __init__(self):
                self.me = self
            def __del__(self):
                own[1].set(object())
                reusing_freed_memory.extend(tuple(range(size)) for size in range(40))
        for each in own[1:]:
            each.set(0)
        for n in range(100):
            reusing_freed_memory = []
            gc.collect(0)
            Cycle()
            gc.set_threshold(gc.get_count()[0] + n % 10)
            own[0].reset(own[0].set(n))
            gc.set_threshold(700)
            assert [each.get(None) for each in (own[0], *own[2:])] == [None, 0, 0]
        print("whole")
    """)
    assert recorded.stdout == "whole\n"
