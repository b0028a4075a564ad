"""A request replays after its entry has moved, and from a checkout if its service was installed."""

import json
import shutil
import sys

import pytest
from support.git import commit
from support.plain_model import edit
from support.service import replay

import dejarun
from dejarun._tape.reader import read

WORKER = """
import os, time, urllib.request, uuid
from pathlib import Path

PROMPT = Path(__file__).with_name("prompt.txt").read_text()
STARTED, rates = uuid.uuid4(), {}

def get(path):
    return urllib.request.urlopen(os.environ["WORLD_URL"] + path).read().decode()

def handle(job):
    if not rates:
        rates["now"] = get("/random?rates")
    return get(f"/random?{job}&{PROMPT}&{STARTED}&{uuid.uuid4()}&{time.time()}")
"""
SERVE = "from shop.worker import handle\nhandle('cold')\nhandle('warm')\n"


def write_shop(project, folder="."):
    for name, text in (("__init__.py", ""), ("worker.py", WORKER), ("prompt.txt", "brief")):
        project.write(f"{folder}/shop/{name}", text)


def serve(project, source=SERVE, each="shop.worker:handle", cwd=".", **env):
    """Returns the new tapes."""
    store = project.outside / each
    command = ("record", "--each", each, "--", sys.executable, "-c", source)
    done = project.dejarun(*command, env=project.live_env | {"DEJARUN_STORE": store} | env, cwd=cwd)
    assert done.code == 0, done.stderr
    return sorted(store.glob("*.tape"), key=lambda tape: dejarun.open(tape).header["started"])


def test_an_entry_that_has_moved_is_offered_and_replays(project):
    write_shop(project)
    cold, _ = serve(project)
    (project.path / "shop/worker.py").rename(project.path / "shop/jobs.py")
    edit(project, "shop/jobs.py", "def handle(", "def handle_job(")
    gone = replay(project, cold)
    assert gone.code == 125 and "add --entry shop.jobs:handle_job" in gone.stderr
    unknown = replay(project, cold, "--entry", "shop.jobs:work")
    assert unknown.code == 125 and "shop/jobs.py defines no work" in unknown.stderr

    mended = project.outside / "mended.tape"
    moved = replay(project, cold, "--entry", "shop.jobs:handle_job", "-o", mended)
    assert moved.report["verdict"] == "reproduced", moved.stderr
    assert replay(project, mended).report["verdict"] == "reproduced"


def test_in_a_suite_the_new_entry_replaces_only_the_one_that_is_gone(project):
    write_shop(project)
    project.write("shop/mail.py", "def send(to):\n    return to.upper()\n")
    tapes = [serve(project)[0], *serve(project, "from shop.mail import send\nsend('ada')", "shop.mail:send")]
    assert project.record("print(1)").code == 0
    (project.path / "shop/worker.py").rename(project.path / "shop/jobs.py")
    tapes = [shutil.copy(tape, project.path) for tape in (*tapes, project.tape)]
    for flags in (("--update", "--entry", "shop.jobs:handle"), ()):
        tested = project.dejarun("test", *tapes, "--json", *flags)
        assert [each["verdict"] for each in json.loads(tested.stdout)["tapes"]] == ["same"] * 3, tested.stdout
    refused = project.replay("--entry", "shop.jobs:handle")
    assert refused.code == 125 and "this tape holds none" in refused.stderr


def test_the_code_is_called_unchanged_only_if_it_is(project):
    write_shop(project)
    _, warm = serve(project)
    assert "The code is unchanged" in replay(project, warm).stderr
    (project.path / "shop/prompt.txt").unlink()
    said = replay(project, warm).stderr
    assert "Changed since the recording: shop/prompt.txt" in said and "unchanged" not in said
    project.write("shop/prompt.txt", "brief")
    project.write("shop/jobs.py", "from shop.worker import handle\n")
    assert "unchanged" not in replay(project, warm, "--entry", "shop.jobs:handle").stderr
    (project.path / "shop/__init__.py").unlink()
    said = replay(project, warm).stderr
    assert "Changed since the recording: shop/__init__.py" in said and "unchanged" not in said


@pytest.mark.frameworks
def test_an_installed_service_has_its_source_lines_and_replays_from_a_checkout(project):
    top, project.path = project.path, project.path / "backend"
    write_shop(project, "src")
    data = '[tool.setuptools.package-data]\nshop = ["*.txt"]\n'
    project.write("pyproject.toml", f'[project]\nname = "shop"\nversion = "1"\n{data}')
    deployed = commit(project, top)
    packages, image = project.outside / "site-packages", project.outside / "image"
    shutil.copytree(
        project.path,
        image,
    )
    install = ("-m", "pip", "install", "--no-index", "--no-build-isolation", "--target", packages, image)
    assert (done := project.run(sys.executable, *install)).code == 0, done.stderr
    cold, warm = serve(project, cwd=project.outside, PYTHONPATH=packages, DEJARUN_COMMIT=deployed)
    assert dejarun.open(cold).steps[-1].site == "shop/worker.py:8"
    there = project.dejarun("replay", cold, "--", sys.executable, cwd=project.outside, env={"PYTHONPATH": packages})
    assert there.code == 0, there.stderr

    assert replay(project, cold).report["verdict"] == "reproduced"
    assert "The code is unchanged" in replay(project, warm).stderr
    project.write("src/shop/prompt.txt", "kind")
    said = replay(project, cold).stderr
    assert f"Recorded at commit {deployed[:7]}.\nChanged since the recording: src/shop/prompt.txt." in said
    assert replay(project, cold, "--at-recorded").report["verdict"] == "reproduced"


def test_a_key_in_uncommitted_code_is_on_no_tape_though_only_a_later_request_sends_it(project):
    commit(project)
    project.write(
        "billing.py",
        """
        import os, urllib.request
        VALUE = "hunter2-hunter2-hunter2"
        def handle(job):
            if job:
                url = os.environ["WORLD_URL"] + "/random"
                urllib.request.urlopen(urllib.request.Request(url, None, {"X-Api-Key": VALUE}))
        """,
    )
    tapes = serve(project, "from billing import handle\nfor job in (0, 1, 0):\n    handle(job)", "billing:handle")
    assert len(tapes) == 3 and not any("hunter2" in repr(read(tape).records) for tape in tapes)
    assert replay(project, tapes[1]).code == 0
    edit(project, "billing.py", "if job:", "if not job:")
    project.env["DEJARUN_STORE"] = tapes[1].parent
    replayed = replay(project, tapes[1], "--at-recorded")
    assert replayed.report["verdict"] == "reproduced", replayed.stderr
