"""`replay --at-recorded` runs the code that made a tape, and messages say which code that was."""

import re
import shutil
import sys
from contextlib import closing

import pytest
from support.git import commit, git
from support.plain_model import edit

from dejarun._redaction.redactor import Redactor
from dejarun._settings import Settings
from dejarun._tape.reader import read
from dejarun._tape.records import Fact
from dejarun._tape.revision import UNCOMMITTED
from dejarun._tape.writer import Writer

AGENT = """
import os, urllib.request
import words

def ask(text):
    request = urllib.request.Request(os.environ["WORLD_URL"] + "/echo", text.encode(), {"X-Api-Key": words.KEY})
    return urllib.request.urlopen(request).read().decode()

ask(words.GREETING + open("prompt.txt").read())
print(words.GREETING)
"""
KEY = "hunter2-hunter2-hunter2"
DRAFT = "GREETING = 'howdy'\nSECRET_KEY: str = 'hunter2-never-sent'\n"


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".dejarun" not in path.parts)
    return {path: path.read_bytes() for path in files}


def add_fact(project, *fact):
    with closing(Writer.resume(str(project.tape), Redactor(Settings()))) as writer:
        writer.append(Fact(*fact))


@pytest.fixture
def recorded(project):
    """Records with an edited module and prompt and an untracked module, and loses all three. Gives the commit."""
    project.write("agent.py", AGENT)
    project.write("words.py", f"GREETING = 'hello'\nKEY = '{KEY}'\n")
    project.write("prompt.txt", "Be brief.")
    project.write(".gitignore", "__pycache__\n")
    first = commit(project)
    edit(project, "words.py", "GREETING = 'hello'", "from draft import GREETING")
    project.write("draft.py", DRAFT)
    project.write("prompt.txt", "Be kind.")
    assert project.record("agent.py").stdout == "howdy\n"
    git(project, "checkout", "--", ".")
    (project.path / "draft.py").unlink()
    edit(project, "agent.py", "/echo", "/other")
    commit(project)
    return first


def test_uncommitted_code_replays_and_the_checkout_is_left_alone(project, recorded):
    assert "hunter2" not in repr(read(project.tape).records)
    said = f"{recorded[:7]}, with uncommitted edits"
    assert f"commit   {said}" in project.dejarun("show", project.tape).stdout
    diverged = project.replay()
    assert f"Recorded at commit {said}." in diverged.stderr and f"{project.tape} --at-recorded" in diverged.stderr

    before = snapshot(project.path)
    replayed = project.replay("--at-recorded")
    assert (replayed.report["verdict"], replayed.stdout) == ("reproduced", "howdy\n"), replayed.stderr
    assert snapshot(project.path) == before
    assert not (project.path / re.search(r", in (/.*)", replayed.stderr)[1]).exists()


def test_it_takes_changes_and_the_debugger_and_its_fork_goes_back_too(project, recorded):
    fork = project.outside / "fork.tape"
    flags = ("--at-recorded", "--set", "1=fine", "--break", "1", "-o", fork)
    forked = project.replay(*flags, stdin="p text\ncontinue\n")
    assert forked.report["verdict"] == "forked" and "howdyBe kind." in forked.stdout + forked.stderr
    project.tape = fork
    assert project.replay("--at-recorded").report["verdict"] == "reproduced"


def test_code_on_a_tape_needs_something_else_to_vouch_for_it(project, recorded):
    shutil.rmtree(project.path / ".dejarun")
    refused = project.replay("--at-recorded")
    assert (refused.code, refused.stdout) == (125, "") and "--at-recorded -- python agent.py" in refused.stderr
    assert project.replay("--at-recorded", "--", "python", "agent.py").report["verdict"] == "reproduced"

    project.write("words.py", f"from draft import GREETING\nKEY = '{KEY}'\n")
    project.write("draft.py", DRAFT)
    commit(project)
    git(project, "revert", "--no-edit", "HEAD")
    assert project.replay("--at-recorded").report["verdict"] == "reproduced"  # the history has those files


def test_altered_text_is_not_run_and_no_path_leaves_the_copy(project, recorded):
    digest = read(project.tape).facts[UNCOMMITTED]["draft.py"][0]
    add_fact(project, UNCOMMITTED, "draft.py", [digest, "print('altered')"])
    refused = project.replay("--at-recorded")
    assert (refused.code, refused.stdout) == (125, "") and "was not recorded here" in refused.stderr

    add_fact(project, UNCOMMITTED, "../" * 8 + str(project.outside / "stray.py"), [digest, "pass"])
    refused = project.replay("--at-recorded", "--", "python", "agent.py")
    assert refused.code == 125 and "outside the repository" in refused.stderr
    assert list(project.outside.iterdir()) == []


def test_a_missing_commit_is_named(project, recorded):
    shutil.rmtree(project.path / ".git")
    commit(project)
    refused = project.replay("--at-recorded")
    assert refused.code == 125 and f"git fetch origin {recorded}" in refused.stderr


def test_without_git_only_unchanged_files_will_do(project):
    assert project.record("print('one')").code == 0
    assert project.replay("--at-recorded").report["verdict"] == "reproduced"
    edit(project, "agent.py", "one", "two")
    refused = project.replay("--at-recorded")
    assert refused.code == 125 and "not found: agent.py" in refused.stderr


@pytest.mark.frameworks
def test_an_editable_install_in_a_subfolder_and_other_packages(project):
    top, project.path = project.path, project.path / "services" / "shop"
    project.write("pyproject.toml", '[project]\nname = "shop"\nversion = "1"\n[tool.setuptools]\npackages = ["shop"]\n')
    project.write("shop/__init__.py", "NAME = 'old'\n")
    project.write("../common/rates.py", "RATE = 1\n")
    project.write(
        "bin/run.py",
        """
        import os, sys
        sys.path.append(os.path.join(os.path.dirname(__file__), "../../common"))
        import idna, rates, shop
        print(shop.NAME, rates.RATE)
        """,
    )
    commit(project, top)
    prefix = project.outside / "prefix"
    install = ("-m", "pip", "install", "--no-index", "--no-build-isolation", "--prefix", prefix, "--editable", ".")
    assert (done := project.run(sys.executable, *install)).code == 0, done.stderr
    [packages] = prefix.glob("lib/*/site-packages")
    (project.outside / "sitecustomize.py").write_text(f"import site\nsite.addsitedir({str(packages)!r})\n")
    project.env["PYTHONPATH"] = project.outside
    assert project.record("bin/run.py").stdout == "old 1\n"
    edit(project, "shop/__init__.py", "old", "newer")
    edit(project, "../common/rates.py", "1", "22")
    replayed = project.replay("--at-recorded")
    assert (replayed.report["verdict"], replayed.stdout) == ("reproduced", "old 1\n"), replayed.stderr
    assert "packages" not in replayed.stderr

    add_fact(project, "package", "idna", "0.1")
    add_fact(project, "package", "--index-url=elsewhere", "1")
    command = project.replay("--at-recorded").stderr.splitlines()[-1]
    assert command.endswith(" idna==0.1") and "venv" in command and "elsewhere" not in command
