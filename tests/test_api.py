"""Blocks patch the process for good, so each test runs in a process of its own."""

import dejarun

PRELUDE = """
        import asyncio, dejarun, os, random, secrets, threading

        @dejarun.boundary
        def ask(question):
            return secrets.token_hex(4)
"""


def check(project, source):
    result = project.python(PRELUDE + source + "\n        print('checked')\n")
    assert (result.code, result.stdout[-8:]) == (0, "checked\n"), result.stderr
    return result


def test_the_public_names():
    names = [
        "DejarunError",
        "Divergence",
        "TapeError",
        "boundary",
        "diff",
        "flag",
        "install",
        "label",
        "note",
        "open",
        "record",
        "replay",
        "run_id",
        "tool",
    ]
    assert dejarun.__all__ == [name for name in dir(dejarun) if name[0] != "_" and name != "ext"] == names
    assert all(getattr(dejarun, name).__doc__ for name in names)


def test_outside_a_run_nothing_is_patched_and_little_is_loaded(project):
    result = project.python("""
        import builtins, os, sys, time
        state = lambda: (builtins.open, time.time, os.urandom, list(sys.meta_path))
        before, modules = state(), set(sys.modules)
        import dejarun
        print(sorted(name for name in set(sys.modules) - modules))
        dejarun.note("prompt", text="hello"); dejarun.label(ticket=1)
        print(dejarun.boundary(lambda n: n + 1)(1), state() == before, "zstandard" in sys.modules)
    """)
    assert result.stdout == "['dejarun', 'dejarun._errors']\n2 True False\n"


def test_a_block_is_recorded_opened_and_replayed(project):
    check(
        project,
        """
        def work():
            dejarun.note("prompt", template="t")
            return ask("a"), random.random(), open("../outside/fact").read()
        with open("../outside/fact", "w") as file: file.write("then")
        with dejarun.record("b.tape"):
            recorded = work()
        with open("../outside/fact", "w") as file: file.write("now")
        with dejarun.replay("b.tape") as run:
            assert work() == recorded
        assert run.report["verdict"] == "reproduced" and run.report["seal"] == {"files": "hook", "network": "hook"}
        assert work()[0] != recorded[0]
        assert [step.kind for step in dejarun.open("b.tape").steps][:2] == ["note", "call"]
        """,
    )


def test_a_block_raises_at_its_end_what_was_swallowed_or_left_unused(project):
    check(
        project,
        """
        with dejarun.record("b.tape"):
            ask("a")
        def swallow():
            try:
                ask("b")
            except BaseException:
                pass
        for body in (swallow, lambda: ask("b"), lambda: None, lambda: 1 / 0):
            try:
                with dejarun.replay("b.tape"):
                    body()
            except dejarun.Divergence as divergence:
                assert divergence.step == 1
            else:
                raise AssertionError(body)
        """,
    )


def test_a_reproduced_exception_passes_through(project):
    check(
        project,
        """
        seen = []
        for block in (dejarun.record, dejarun.replay):
            try:
                with block("b.tape"):
                    raise KeyError(ask("a"))
            except KeyError as error:
                seen.append(error.args)
        assert len(seen) == 2 and seen[0] == seen[1]
        """,
    )


def test_blocks_in_two_tasks_of_a_running_loop(project):
    check(
        project,
        """
        async def slowly(n):
            await asyncio.sleep(random.random() / 100)
            return ask(n)
        async def one(block, name):
            async with block(name):
                return await asyncio.gather(slowly(1), slowly(2))
        async def main():
            recorded = await asyncio.gather(one(dejarun.record, "a.tape"), one(dejarun.record, "b.tape"))
            assert await asyncio.gather(one(dejarun.replay, "a.tape"), one(dejarun.replay, "b.tape")) == recorded
        asyncio.run(main())
        """,
    )


def test_blocks_in_two_threads_at_once(project):
    check(
        project,
        """
        def both(block):
            results = {}
            def one(name):
                with block(name):
                    results[name] = ask("same"), random.random()
                    with dejarun._engine.context.passthrough():
                        barrier.wait()
            barrier = threading.Barrier(2)
            threads = [threading.Thread(target=one, args=[name]) for name in ("a.tape", "b.tape")]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
            return results
        recorded = both(dejarun.record)
        assert both(dejarun.replay) == recorded and recorded["a.tape"] != recorded["b.tape"]
        """,
    )


def test_a_block_inside_a_recorded_command_is_part_of_it(project, roundtrip):
    roundtrip(PRELUDE + "\n        with dejarun.record('b.tape'):\n            print(ask('a'))")
    assert not (project.path / "b.tape").exists()


def test_notes_may_come_change_and_go(project):
    project.record("import dejarun; dejarun.note('a', n=1, lock=open); dejarun.note('b')")
    project.write("agent.py", "import dejarun; dejarun.note('a', n=2); dejarun.note('c')")
    assert project.replay().report["verdict"] == "reproduced"
