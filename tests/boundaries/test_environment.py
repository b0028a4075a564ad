import json
import os
import pty

from support.project import DEJARUN


def test_set_and_unset_variables_come_from_the_tape(project):
    source = """
        import os
        print(os.getenv("FLAG"), os.getenv("ABSENT"), "ABSENT" in os.environ, os.path.expandvars("$FLAG"))
        print(os.environb[b"FLAG"], os.environ.pop("GONE"), os.getenv("GONE"))
        os.environ.setdefault("FLAG", "default")
        os.environ["OWN"] = "mine"
        print(os.environ["FLAG"], os.environ["OWN"])
    """
    recorded = project.record(source, env={"FLAG": "then", "GONE": "x"})
    assert recorded.stdout.startswith("then None False then")
    assert project.replay(env={"FLAG": "now", "ABSENT": "here"}).stdout == recorded.stdout


def test_reading_them_all_tapes_only_those_that_the_project_mentions(project):
    source = """
        import os
        everything = dict(os.environ)
        print(everything["REGION"], {k: v for k, v in os.environ.items() if k.startswith("SHOP_")})
    """
    recorded = project.record(source, env={"REGION": "north", "SHOP_NAME": "Ada", "UNRELATED": "private-thing"})
    assert "private-thing" not in json.dumps(project.show("--all"))
    assert project.replay(env={"SHOP_OTHER": "x"}).stdout == recorded.stdout == "north {'SHOP_NAME': 'Ada'}\n"


def test_a_key_is_a_placeholder_in_the_replay(project):
    project.record("import os\nprint(os.environ['OPENAI_API_KEY'])")
    replayed = project.replay()
    assert replayed.code == 0 and replayed.stdout.startswith("sk-REDACTED")


def test_standard_input_is_a_step_to_a_line(roundtrip, project):
    recorded, _ = roundtrip(
        """
        import sys
        print(input("name? "), sys.stdin.readline(), sys.stdin.isatty(), next(sys.stdin), sys.stdin.read())
        try:
            input()
        except EOFError:
            print("end")
        """,
        stdin="Ada\ntwo\nthree\nfour\nfive",
    )
    assert recorded.stdout == "name? Ada two\n False three\n four\nfive\nend\n"
    assert [step["response"] for step in project.show()["steps"][:2]] == ["Ada\n", "two\n"]


def test_a_conversation_on_a_terminal_replays_into_a_pipe(project):
    script = project.write("agent.py", "import sys\nprint(sys.stdin.isatty(), 'hello', input('name? '))\n")
    ours, theirs = pty.openpty()
    process = project.start(*DEJARUN, "record", "-o", project.tape, "--", "python", script, stdin=theirs, stdout=theirs)
    os.write(ours, b"Ada\n")
    assert process.wait(60) == 0
    os.close(ours), os.close(theirs)
    replayed = project.replay()
    assert (replayed.code, replayed.stdout) == (0, "name? Ada\nTrue hello Ada\n")


def test_streams_that_are_opened_again_are_taped_too(project):
    source = (
        "import os, sys\nsys.stdout = os.fdopen(1, 'w', closefd=False)\nprint(open(0).read(), {})\nos.write(1, b'{}')"
    )
    project.record(source.format(1, "a"), stdin="typed")
    assert project.replay().report["verdict"] == "reproduced"
    for edit in (2, "a"), (1, "b"):
        project.write("agent.py", source.format(*edit))
        assert "stdout differs" in project.replay().stderr


def test_a_variable_named_like_the_interpreters_is_the_programs(roundtrip):
    assert roundtrip("import os\nprint(os.getenv('PYTHON_ENV'))", env={"PYTHON_ENV": "prod"})[1].stdout == "prod\n"


def test_a_program_that_forwards_its_variables_replays_from_another_shell(project):
    source = """
        import json, os, subprocess, urllib.request
        copy = os.environ.copy()
        print(len(copy), [name for name in copy if name.startswith("XQ")])
        sent = {name: value for name, value in copy.items() if name[:3] == "XQS"}
        urllib.request.urlopen(os.environ["WORLD_URL"] + "/random", json.dumps(sent).encode())
        subprocess.run(["true"], env=copy | {"EXTRA": "1"})
    """
    then = {"XQS1": 'a "quoted" é', "XQS2": "second-value", "XQKEPT": "never-sent-anywhere"}
    recorded = project.record(source, env=then)
    assert recorded.stdout.endswith("['XQKEPT', 'XQS1', 'XQS2']\n")
    assert "never-sent" not in json.dumps(project.show("--all"))
    replayed = project.replay(env={"XQS2": "other", "XQNEW": "x"})
    assert (replayed.stdout, replayed.report["verdict"]) == (recorded.stdout, "reproduced"), replayed.stderr


def test_a_live_child_gets_no_loader_variable_from_the_tape(project):
    source = """
        import os, subprocess
        copy = dict(os.environ)
        print(copy["LD_LIBRARY_PATH"] != "?", flush=True)
        subprocess.run(["sh", "-c", "echo [$LD_LIBRARY_PATH]"], env=copy)
    """
    assert project.record(source, env={"LD_LIBRARY_PATH": "/taped"}).stdout == "True\n[/taped]\n"
    assert project.replay("--live", "process").stdout == "True\n[]\n"
