"""`dejarun test --update`, and the filters of `test`."""

import errno
import json
import os
import pty
import shlex
import shutil
from contextlib import chdir

import pytest
from support import plain_model
from support.desk import Desk
from support.project import DEJARUN, TIME_LIMIT

import dejarun
from dejarun import _cli


class Suite(Desk):
    def record(self, name, order="A1", *flags):
        """To `tapes/NAME.tape`, or without a name to the store."""
        (self.project.path / "tapes").mkdir(exist_ok=True)
        output = ["-o", f"tapes/{name}.tape"] * bool(name)
        self.run("record", *output, f"--label=order={order}", *flags, "--", "python", "desk.py", order)
        self.counts()
        return self.project.path / "tapes" / f"{name}.tape"

    def run(self, *words):
        return self.project.dejarun(*words, env=self.project.live_env)

    def test(self, *words, code=0):
        result = self.run("test", "--json", *words)
        assert result.code == code, result.stdout + result.stderr
        return json.loads(result.stdout)

    def follow(self, found, way=0, code=0):
        """Run a command that was advised."""
        return self.test(*shlex.split(found["next"][way]["command"])[2:], code=code)


@pytest.fixture
def suite(project, world):
    return Suite(project, world)


def models(tape):
    return [step for step in tape.steps if step.kind == "model"]


def test_a_loose_update_says_for_good_which_replies_answered_another_prompt(suite, project):
    suite.latency = 0.05
    path = suite.record("a")
    path.chmod(0o644)
    first, content = dejarun.open(path), path.read_bytes()
    assert suite.test("--update", "tapes", "--loose")["updated"] == [] and path.read_bytes() == content

    suite.edit("Be careful", "Take care")
    stopped = suite.test("--update", "tapes", code=1)
    commands = [way["command"] for way in stopped["next"]]
    assert commands == ["dejarun test tapes --update --allow model", "dejarun test tapes --update --loose"]
    assert path.read_bytes() == content
    assert suite.follow(stopped, 1)["updated"] == ["tapes/a.tape"]
    second = dejarun.open(path)
    assert (second.parent, second.replaces, second.labels) == (None, first.id, {"order": "A1"})
    assert second.header["command"] == first.header["command"] and path.stat().st_mode & 0o777 == 0o644
    assert [(s.seconds, s.usage) for s in models(second)] == [(s.seconds, s.usage) for s in models(first)]
    assert second.facts["source"]["desk.py"] != first.facts["source"]["desk.py"]
    assert models(second)[0].messages[0]["content"] == "Take care."
    assert "another prompt" in suite.run("show", path).stdout
    size = path.stat().st_size

    suite.edit('"left": 3', '"left": 3, "aisle": 7')
    assert suite.test("tapes", "--update", "--loose")["updated"] and path.stat().st_size < size + 100
    assert suite.run("replay", path, "--default", "tool:refund=1", "-o", "fork.tape").code == 0
    for name in (path, "fork.tape"):
        shown = json.loads(suite.run("show", name, "--json").stdout)
        assert shown["other_prompts"] == [1, 3, 6] and shown["steps"][2]["other_prompt"] == first.id
    assert suite.counts() == (0, 0)

    suite.test("tapes", "--update", "--from", "3")
    assert dejarun.open(path).other_prompts == [1] and suite.counts() == (2, 0)
    assert suite.test("tapes")["counts"]["same"] == 1 and os.listdir(path.parent) == ["a.tape"]


@pytest.mark.slow
def test_changed_runs_need_all_which_takes_the_runs_that_were_shown(suite, project):
    path = suite.record("a")
    suite.edit("Be careful", "Take care")
    assert suite.test("tapes", "--update", "--allow", "model")["updated"] and suite.counts() == (3, 0)
    assert dejarun.open(path).other_prompts == []

    suite.edit("Take care", "Be hasty")
    content, changed = path.read_bytes(), suite.test("tapes", "--update", "--allow", "model", code=1)
    assert path.read_bytes() == content and suite.counts() == (2, 0)
    ours, theirs = pty.openpty()
    asking = project.start(
        *DEJARUN, *shlex.split(changed["next"][0]["command"])[1:], env=project.live_env, stdin=theirs, stderr=theirs
    )
    os.write(ours, b"n\n")
    assert b"now skips check_stock" in asking.communicate(timeout=TIME_LIMIT)[0] and asking.returncode == 1
    assert b"Accept 1 changed run?" in os.read(ours, 4096) and path.read_bytes() == content
    os.close(ours), os.close(theirs)

    accepted = suite.follow(changed)
    assert accepted["updated"] == ["tapes/a.tape"] and suite.counts() == (0, 0)
    assert "now skips check_stock" in suite.run(*shlex.split(accepted["tapes"][0]["open"])[1:]).stdout
    suite.test("tapes")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "summary", "all_accepts"),
    [
        ('post("/audit", {"order": order})', "pass", "ends without http POST", True),
        ('"left": 3', '"left": 0', "drifts: tool check_stock", True),
        ("{result['receipt']}: ", "", "drifts: standard output differs", True),
        ("print(handle(sys.argv[1]))", "print(handle(sys.argv[1])); 1 / 0", "now raises", True),
        ('"/refund", {"order": order}', '"/refund", {"order": "B2"}', "leaves the tape", False),
        ("return 1", "return 2", "drifts: the boundary", False),
    ],
)
def test_a_regression_is_not_written(suite, old, new, summary, all_accepts):
    suite.edit("PROMPT =", "import dejarun\n@dejarun.boundary\ndef rate():\n    return 1\nrate()\nPROMPT =")
    path = suite.record("a")
    content = path.read_bytes()
    suite.edit(old, new)
    found = suite.test("tapes", "--update", "--loose", code=1)
    assert summary in found["tapes"][0]["summary"] and path.read_bytes() == content
    assert ("--update=all" in (found["next"][0]["command"] or "")) == all_accepts
    suite.test("tapes", "--update=all", "--loose", code=int(not all_accepts))
    assert (path.read_bytes() != content) == all_accepts and suite.counts() == (0, 0)


@pytest.mark.slow
def test_a_live_models_wording_explains_other_text_and_no_other_field(suite, project):
    project.write(
        "api.py",
        "import desk\ndef ask():\n    return {'said': desk.handle('A1')}\nif __name__ == '__main__':\n    ask()",
    )
    suite.run("record", "--each", "api:ask", "--", "python", "api.py")
    assert suite.test("--update", "--live", "model")["updated"]
    plain_model.edit(project, "api.py", "'said'", "'words'")
    assert "the response differs" in suite.test("--update", "--live", "model", code=1)["tapes"][0]["summary"]


@pytest.mark.slow
def test_the_store_keeps_its_history_and_some_tapes_are_never_replaced(suite, project):
    suite.record("", "A1"), suite.record("", "B2")
    store, tapes = project.path / ".dejarun", project.path / "tapes"
    pinned, other = sorted(store.glob("*.tape"))
    assert suite.run("pin", pinned.stem).code == 0
    for name in ("signed", "locked"):
        shutil.copy(other, tapes / f"{name}.tape")
    (tapes / "locked.tape").chmod(0o444)
    (tapes / "history.tape").symlink_to(other)
    (tapes / "link.tape").symlink_to(shutil.copy(other, project.outside / "real.tape"))
    project.run("openssl", "genpkey", "-algorithm", "ed25519", "-out", "key.pem")
    assert suite.run("sign", "tapes/signed.tape", "--key", "key.pem").code == 0
    before = {path: path.read_bytes() for path in (pinned, other, tapes / "signed.tape", tapes / "locked.tape")}
    suite.edit("Be careful", "Take care")

    found = suite.test("tapes", "--update", "--allow", "model", code=1)
    assert found["updated"] == ["tapes/link.tape"] and (tapes / "link.tape").is_symlink() and suite.counts() == (3, 0)
    reasons = [tape["kept"].split(".")[0].split(",")[0] for tape in found["tapes"] if tape["kept"]]
    assert reasons == ["it is a link to a run of the store", "it is read-only", "it is signed"]

    left, updated = suite.test("--update", "--loose", code=1)["tapes"]
    assert "pinned" in left["kept"] and {path: path.read_bytes() for path in before} == before
    assert [tape["tape"] for tape in suite.test("--label", "order=B2")["tapes"]] == [updated["successor"]]
    assert "taken its place" in suite.test(other.stem, "--update", "--loose", code=1)["tapes"][0]["kept"]
    assert [row["replaces"] for row in json.loads(suite.run("ls", "--json").stdout)] == [None, None, other.stem]


@pytest.mark.slow
def test_a_cut_or_failing_update_leaves_tapes_whole_and_resumes(suite, project, monkeypatch, capsys):
    paths = [suite.record(name, name) for name in ("a", "b")]
    before = [path.read_bytes() for path in paths]
    assert suite.test("tapes", "--update", "--live", "model", "--max-calls", "4", code=1)["updated"] == ["tapes/a.tape"]
    assert suite.counts() == (4, 0) and paths[1].read_bytes() == before[1]

    def full(fd):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with chdir(project.path), monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        for name, value in project.live_env.items():
            patch.setenv(name, value)
        assert _cli.main(["test", "tapes", "--update", "--live", "model"]) == 2
    assert "No space left" in capsys.readouterr().out and suite.counts() == (3, 0)
    assert paths[1].read_bytes() == before[1] and sorted(os.listdir(paths[0].parent)) == ["a.tape", "b.tape"]
    assert suite.test("tapes", "--update", "--live", "model")["updated"] == ["tapes/b.tape"]
    assert suite.counts() == (0, 0)


@pytest.mark.slow
def test_a_tape_is_updated_in_one_checkout_and_replays_in_any_other(suite, project):
    where = "import dejarun, os\n@dejarun.boundary\ndef home():\n    return os.getcwd()\n"
    suite.edit('PROMPT = "Be careful."', f'{where}PROMPT = f"Be careful in {{home()}} or {{os.getcwd()}}."')
    suite.edit('    post("/audit"', "    open(home() + '/pyproject.toml').read()\n    post(\"/audit\"")
    suite.record("a")
    for prompt in ("Take care", "Be wary"):
        project.move()
        suite.edit("Be careful" if prompt == "Take care" else "Take care", prompt)
        assert suite.test("tapes", "--update", "--loose")["updated"]
    project.move()
    suite.test("tapes")


@pytest.mark.parametrize(
    "flags", [["--set", "1=x"], ["--default", "tool:refund=1"], ["--trials", "2"], ["--baseline"], ["--cluster", "x"]]
)
def test_flags_that_would_falsify_a_tape_are_refused(flags, capfd):
    assert _cli.main(["test", "--update", "tapes", *flags]) == 2
    assert "nothing was updated" in (said := capfd.readouterr().err) and flags[0] in said


def test_filters_choose_among_a_folders_tapes(suite):
    suite.record("a", "A1"), suite.record("b", "declined")

    def chosen(*flags):
        return [tape["tape"] for tape in suite.test("tapes", *flags)["tapes"]]

    assert chosen("--failed", "--since", "1h", "--tool", "refund") == ["tapes/b.tape"]
    assert chosen("--grep", "r1", "--label", "order=A1", "--answered-by", "m") == ["tapes/a.tape"]
    none = suite.run("test", "tapes", "--failed", "--label", "order=A1")
    assert none.code == 2 and "no tape in tapes matches --label=order=A1 --failed" in none.stderr
