"""The project's files, and libraries' caches: which are read live, and which come from the tape."""

import os
import secrets
import shutil

import pytest


def test_an_edited_prompt_is_read_live(project):
    project.write("prompt.txt", "be kind")
    project.record("print(open('prompt.txt').read())")
    project.write("prompt.txt", "be very brief")
    replayed = project.replay()
    assert (replayed.code, replayed.stdout) == (0, "be very brief\n")
    assert replayed.report["verdict"] == "drifted"


@pytest.mark.parametrize("change", ["checkout", "delete"])
def test_a_fresh_checkout_or_a_missing_file_replays(project, roundtrip, change):
    project.write("prompts/a.txt", "be kind")

    def between():
        shutil.rmtree(project.path / "prompts")
        if change == "checkout":
            os.utime(project.write("prompts/a.txt", "be kind"), (1, 1))
        project.move()

    source = """
        import os, pathlib
        for path in (pathlib.Path(__file__).parent / "prompts").glob("*.txt"):
            with open(path) as f:
                print(f.read(), path.stat(), path.stat().st_mtime_ns, os.fstat(f.fileno()))
    """
    assert "be kind" in roundtrip(source, between=between)[0].stdout


@pytest.mark.parametrize("name", ["data/x.csv", "sub/x.tmp", "memory/deep/x.json", ".env.local"])
def test_state_in_the_project_comes_from_the_tape(project, roundtrip, name):
    project.write(".gitignore", "data/\n")
    project.write("sub/.gitignore", "*.tmp\n")
    project.write("pyproject.toml", '[tool.dejarun]\nstate = ["memory"]\n')
    project.write(name, "then")
    recorded, _ = roundtrip(f"print(open({name!r}).read())", between=lambda: project.write(name, "later"))
    assert recorded.stdout == "then\n"


def test_a_tracked_file_is_live_even_if_a_rule_ignores_it(project):
    project.write(".gitignore", "*.txt\n")
    project.write("prompt.txt", "then")
    assert project.run("git", "init").code == project.run("git", "add", "-f", "prompt.txt").code == 0
    project.record("print(open('prompt.txt').read())")
    project.write("prompt.txt", "later")
    assert project.replay().stdout == "later\n"


def test_what_the_recording_left_behind_changes_nothing(project, roundtrip):
    project.write("memory.json", "1")
    project.write("helper.py", "")
    project.tape = project.path / "run.tape"
    source = """
        import dejarun, os, subprocess
        @dejarun.boundary
        def shell(line):
            subprocess.run(line, shell=True)
        from pathlib import Path
        print(sorted(os.listdir()), Path("out").exists(), Path("made").exists(), Path("memory.json").read_text())
        import helper
        Path("memory.json").write_text("2")
        os.makedirs("out/deep"); Path("out/deep/x").write_text("x")
        shell("echo a > made; echo b > unseen")
        print(Path("made").read_text(), Path("memory.json").read_text(), list(os.walk("out")))
    """
    recorded, _ = roundtrip(source, between=lambda: project.write("made", "changed later"))
    assert "False False 1" in recorded.stdout
    assert (project.path / "made").read_text() == "changed later"


def test_threads_that_read_one_prompt_share_its_copy(project, roundtrip):
    project.write("prompt.bin", os.urandom(600_000))
    source = """
        import pathlib, zlib
        from concurrent.futures import ThreadPoolExecutor
        read = lambda _: zlib.crc32(pathlib.Path("prompt.bin").read_bytes())
        with ThreadPoolExecutor(4) as pool:
            print(pool.submit(read, 0).result(), list(pool.map(read, range(12))))
    """
    roundtrip(source, between=(project.path / "prompt.bin").unlink)
    assert project.tape.stat().st_size < 700_000


def test_a_new_project_file_is_listed(project):
    project.write("prompts/a.txt", "")
    project.record("import os; print(sorted(os.listdir('prompts')))")
    project.write("prompts/b.txt", "")
    assert project.replay().stdout == "['a.txt', 'b.txt']\n"


def test_a_key_in_an_env_file_is_not_taped(project, roundtrip):
    key = secrets.token_hex(12)
    project.write(".env", f"REGION=north\nSHOP_API_KEY='{key}'\n")
    roundtrip("text = open('.env').read(); print(len(text), text.split()[0])")
    shown = str(project.show("--all"))
    assert "north" in shown
    assert key not in shown


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize("folder", ["~/.cache/lib", "cache", "{site}/cache"])
def test_a_cache_that_is_warm_at_replay_changes_nothing(project, roundtrip, folder, stale):
    site = project.outside / "site-packages"
    site.mkdir()
    folder = folder.format(site=site).replace("~", project.env["HOME"])
    (site / "lib.py").write_text(f"""
import os, urllib.request
def table():
    path = os.path.join({folder!r}, "table")
    if not os.path.exists(path) or open(path).read() == "stale":
        print("fetching", os.path.isdir({folder!r}))
        os.makedirs({folder!r}, exist_ok=True)
        with open(path + ".part", "w") as f:
            f.write(os.urandom(4).hex())
        os.rename(path + ".part", path)
    return open(path).read()
""")
    if stale:
        project.write(f"{folder}/table", "stale")
    project.env["PYTHONPATH"] = str(site)
    recorded, _ = roundtrip("import lib; print(lib.table(), lib.table())")
    assert recorded.stdout.count("fetching") == 1
