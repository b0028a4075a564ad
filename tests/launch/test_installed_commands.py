"""Commands that are not the project's own code: what vouches for them, and whose the working folder is."""

import secrets
import shutil
import subprocess
import sys
import sysconfig
import textwrap

import pytest

EDITOR = """
    import random, sys
    def main():
        notes = open("notes.txt").read()
        with open("prices.py", "a") as prices:
            prices.write(f"# {random.random()}\\n")
        print(notes, open("prices.py").read(), sys.argv[1:])
"""


def install(project, folder, source=EDITOR):
    """Makes an environment without dejarun, and in it the command `editor`. Returns the folder of its commands."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = folder / sysconfig.get_path("purelib", "venv", {"base": "."})
    (packages / "editor.py").write_text(textwrap.dedent(source))
    (folder / "bin/editor").write_text(f"#!{folder}/bin/python\nimport editor\neditor.main()\n")
    (folder / "bin/editor").chmod(0o755)
    project.write("notes.txt", "first notes")
    project.write("prices.py", "PRICE = 1\n")
    return folder / "bin"


@pytest.fixture
def editor(project):
    return install(project, project.outside / "venv") / "editor"


def test_an_installed_command_replays_after_its_working_folder_has_moved_on(project, editor):
    recorded = project.dejarun("record", "--", editor, "--fix")
    assert recorded.stdout.startswith("first notes PRICE = 1\n# 0.")
    project.write("notes.txt", "later notes")
    project.write("prices.py", "PRICE = 2\n")
    replayed = project.dejarun("replay", "last")
    assert (replayed.code, replayed.stdout) == (0, recorded.stdout)
    assert "reproduced the recording" in replayed.stderr
    assert project.dejarun("test").code == 0
    assert (project.path / "prices.py").read_text() == "PRICE = 2\n"


def test_only_the_store_or_the_settings_vouch(project, editor):
    recorded = project.dejarun("record", "-o", project.tape, "--", editor)
    assert project.replay().stdout == recorded.stdout
    shutil.rmtree(project.path / ".dejarun")
    for allowed, code in (("", 125), (f"{editor} --other", 125), (str(editor), 0)):
        assert project.replay(env={"DEJARUN_COMMANDS": allowed}).code == code


def test_a_memo_vouches_for_no_other_arguments(project, editor):
    project.dejarun("record", "-o", project.tape, "--", editor, "--delete")
    shutil.rmtree(project.path / ".dejarun")
    project.dejarun("record", "--", editor, "--read")
    assert project.replay().code == 125


def test_the_project_is_code_to_a_runner_that_loads_it(project):
    runner = install(project, project.outside / "venv", "import runpy\ndef main(): runpy.run_path('agent.py')")
    project.write("agent.py", "print(open('notes.txt').read())")
    project.dejarun("record", "-o", project.tape, "--", runner / "editor")
    project.write("notes.txt", "edited notes")
    replayed = project.replay()
    assert (replayed.stdout, replayed.report["verdict"]) == ("edited notes\n", "drifted")


def test_a_wrapper_is_left_out_and_its_path_is_kept(project):
    project.write("lib/shop.py", "import random\nPRICE = random.random()")
    project.write("agent.py", "import shop\nprint(shop.PRICE)")
    project.write("run.sh", "echo ran >> log\nPYTHONPATH=$PYTHONPATH:lib python agent.py\n")
    recorded = project.dejarun("record", "-o", project.tape, "--", "sh", "run.sh")
    project.move()
    replayed = project.replay()
    assert (replayed.code, replayed.stdout) == (0, recorded.stdout)
    assert (project.path / "log").read_text() == "ran\n"


def test_a_clone_uses_its_own_environment(project):
    commands = install(project, project.path / ".venv")
    project.write("agent.py", "import editor\neditor.main()")
    recorded = project.dejarun("record", "-o", project.tape, "--", commands / "python", "agent.py")
    shutil.rmtree(project.path / ".dejarun")
    assert project.replay().stdout == recorded.stdout != ""


def test_an_interpreter_that_is_gone_is_named(project, editor):
    project.dejarun("record", "-o", project.tape, "--", editor)
    shutil.rmtree(project.outside / "venv")
    replayed = project.replay()
    assert replayed.code == 125 and f"{editor.with_name('python')}, is gone" in replayed.stderr


def test_the_program_may_be_on_a_python_that_the_dependencies_were_not_built_for(project):
    """To the program's Python, the extensions that dejarun lends it look as those of another version do."""
    commands = install(project, project.outside / "venv")
    hide = "import sys; sys.modules['zstandard.backend_c'] = sys.modules['msgpack._cmsgpack'] = None\n"
    next(commands.parent.glob("lib/*/site-packages")).joinpath("another_version.pth").write_text(hide)
    project.write("notes.txt", secrets.token_hex(1_000_000))
    recorded = project.dejarun("record", "-o", project.tape, "--", commands / "editor")
    assert recorded.code == 0 and len(recorded.stdout) > 2_000_000, recorded.stderr
    project.write("notes.txt", "later notes")
    assert project.replay().stdout == recorded.stdout
    assert project.show()["steps"][0]["kind"] == "file"
