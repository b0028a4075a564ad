import pytest

POST = "import hmac, json, os, requests\nU = os.environ['WORLD_URL'] + '/random'\n"
SQL = "import sqlite3; sqlite3.connect('a.db', isolation_level=None)"
LOG = POST + "def log(line):\n    with open('run.log', 'a') as file: print(line, file=file)\n"


def edited(project, source, old, new):
    assert project.record(source).code == 0
    project.write("agent.py", source.replace(old, new))
    return project.replay()


@pytest.mark.parametrize(
    ("call", "old", "new", "verdict"),
    [
        ("requests.post(U, json={'text': 'Rule\\npassword: min12chars4\\n'})", "min12", "maximum12", "diverged"),
        ("requests.post(U, json={'new_password': 'Aa11bb22cc'})", "Aa11", "Other99", "diverged"),
        ("requests.post(U, json={'new_password': 'Aa11bb22cc'})", "Aa11", "Zz99", "drifted"),
        ("open('out', 'w').write(json.dumps({'password': 'Aa11bb22cc'}))", "Aa11", "Other99", "diverged"),
        ("requests.post(U, params={'signature': 'Best, Ann'})", "Ann", "Bob", "diverged"),
        ("requests.post(U, params={'signature': 'With best wishes, Ann'})", "Ann", "Bob", "diverged"),
        ("requests.post(U, params={'signature': 'a1b2c3d4e5f6a7b8c9'})", "a1b2", "f0f0f0", "reproduced"),
        ("with open('out', 'w') as file: file.write('')", "''", "'new'", "diverged"),
        (f"{SQL}.execute('select ?', ['ann'])", "'ann'", "b'ann'", "diverged"),
        (f"{SQL}.execute('create table t (a)')", "None", "''", "drifted"),
        ("requests.post(U, cookies={'user': 'ann'})", "ann", "bob", "drifted"),
        ("requests.post(U, headers={'Authorization': 'Bearer Aa11bb22cc'})", "Aa11", "Other99", "reproduced"),
        ("requests.post(U, json={'api_key': os.environ['OPENAI_API_KEY']}) # a", "# a", "# b", "reproduced"),
    ],
)
def test_an_edit_that_is_easy_to_miss(project, call, old, new, verdict):
    replayed = edited(project, POST + call, old, new)
    assert replayed.report["verdict"] == verdict, replayed.stderr


def test_a_digest_of_a_key_is_ignored_in_a_header_and_explained_elsewhere(project, roundtrip):
    source = POST + "key = os.environ['OPENAI_API_KEY']\n"
    roundtrip(source + "requests.post(U, headers={'X-Hmac': hmac.new(key.encode(), b'', 'md5').hexdigest()})")
    project.record(source + "requests.post(U, json={'start': key[:12]})")
    assert "Redaction may be the cause" in project.replay().stderr


@pytest.mark.parametrize("mode", ["w", "a"])
def test_a_secret_that_the_replay_wrote_reads_back(roundtrip, mode):
    recorded, _ = roundtrip(f"""
        import json
        for word in ('41-apple', '42-lemon'):
            with open('game.jsonl', {mode!r}) as file:
                print(json.dumps({{'secret': word}}), file=file)
        print([json.loads(line)['secret'][3:] for line in open('game.jsonl')])
    """)
    assert "lemon" in recorded.stdout


@pytest.mark.parametrize("new", ["log('a'); log('more')", "log('other')", "pass"])
def test_other_lines_in_a_log_file_are_drift(project, new):
    replayed = edited(project, LOG + "log('a')\nrequests.get(U)\nlog('z')", "log('a')", new)
    assert replayed.report["verdict"] == "drifted" and "logged to run.log" in replayed.stderr
    assert (project.path / "run.log").read_text() == "a\nz\n"


# Each edit changes what the world would get, though not what is matched: code, old text, new text, what is said.
UNMATCHED = [
    ("f = open('a', 'wb'); f.seek(11); f.write(b'x'); f.close()", "11", "12", "a is written or cut at other places"),
    ("os.pwrite(fd := os.open('b', 65), b'x', 21); os.close(fd)", "21", "22", "b is written or cut at other places"),
    ("f = open('c', 'wb'); f.seek(31); f.truncate(); f.close()", "31", "32", "c is written or cut at other places"),
    ("os.close(os.open('d', 65, 0o600))", "600", "666", "d is made with another mode"),
    ("with open('e', 'wb') as f: posix.write(f.fileno(), b'one')", "one", "two", "writes other content to e"),
    ("store.save('cache.txt', 'first')", "first", "second", "a library writes other content to cache.txt"),
    ("store.save('cache.old', '')", "old", "new", "a write to cache.new is new"),
    ("store.save('cache.gone', '')", "store.save", "max", "that the recording made: write cache.gone"),
    ("store.swap('cache.ini', 'third')", "third", "fourth", "a library writes other content to cache.ini"),
    ("store.swap('.cache.cfg', '')", "store.swap", "max", "to .cache.cfg"),
    ("store.drop('cache.a')", "cache.a", "cache.b", "a change is new, and was not made: remove cache.b"),
    ("os.umask(0o27)", "27", "02", "sets another umask"),
    ("os.utime('a', (41, 41))", "41)", "42)", "a is given other times"),
    ("os.mkdir('made')", "os.mkdir", "len", "that the recording made: mkdir made"),
    ("run(['true', '1'], stdin=open('agent.py'))", "open('agent.py')", "None", "otherwise: stdin"),
    ("run(['true', '2'], umask=63)", "63", "0", "otherwise: umask"),
    ("run(['true', '3'], env={})", "{}", "None", "otherwise: the environment"),
    ("os.environ['TARGET'] = 'staging'; run(['true', '4'])", "staging", "production", "otherwise: $TARGET"),
    ("requests.get(U, headers={'X-Customer-Key': 'ann'})", "ann", "bob", "another x-customer-key header"),
    ("requests.get(U, headers={'Host': 'a.invalid'})", "a.in", "b.in", "another host header"),
]
STORE = """
import contextlib, os
def save(path, text):
    with open(path, 'w') as f: f.write(text)
def swap(path, text):
    save('cache.tmp', text)
    os.replace('cache.tmp', path)
def drop(path):
    with contextlib.suppress(OSError): os.remove(path)
"""
HEAD = POST + "import posix, sys\nfrom subprocess import run\nsys.path.append('site-packages')\nimport store\n"


def test_edits_to_what_is_not_matched_are_drift_and_other_edits_are_not(project):
    project.write("site-packages/store.py", STORE)
    shared = "\nwith open('f', 'w', 1) as f: print(1, file=f); run(['echo'], stdout=f); print(2, file=f)"
    secret = "\nwith open('g', 'wb') as f: posix.write(f.fileno(), os.environb[b'OPENAI_API_KEY'] + os.getcwdb())"
    source = HEAD + "\n".join(code for code, *_ in UNMATCHED) + shared + secret
    assert project.record(source).code == 0
    project.move()
    project.write("agent.py", source + "\n# a comment")
    assert (replayed := project.replay()).report["verdict"] == "reproduced", replayed.stderr
    edits = "\n".join(code.replace(old, new) for code, old, new, _ in UNMATCHED)
    project.write("agent.py", HEAD + edits + shared + secret)
    replayed = project.replay()
    assert replayed.report["verdict"] == "drifted", replayed.stderr
    assert [said for *_, said in UNMATCHED if said not in replayed.stderr] == []


def test_an_edit_to_a_shell_script_is_drift(project):
    project.write("deploy.sh", "echo staging")
    project.record("import subprocess\nsubprocess.run(['sh', 'deploy.sh'])")
    project.write("deploy.sh", "echo production")
    assert "deploy.sh has changed, but it ran in a child" in project.replay().stderr


CHILDREN = {
    "Makefile": "all:\n\tsh bin/deploy.sh\n",
    "bin/deploy.sh": '# not unused.py\n. "$(dirname "$0")/lib.sh"\npython -m pkg.job\n',
    "bin/lib.sh": "true\n",
    "pkg/job.py": '"""Not unused.py."""\nfrom . import (\n    one,\n)\nimport os\nos.system("sh bin/last")\n',
    "pkg/one.py": "import importlib\nimportlib.import_module('pkg.two')\n",
    "pkg/two.py": "",
    "bin/last": "#!/bin/sh\n",
}


def test_what_a_childs_script_calls_and_imports_is_code_too(project):
    for name, source in (CHILDREN | {"unused.py": "", "own.sh": ""}).items():
        project.write(name, source)
    project.record("import os\nos.system('wc -l unused.py; sh own.sh && echo true >> own.sh; cd . && make')")
    project.write("unused.py", "# edited")
    assert (replayed := project.replay()).report["verdict"] == "reproduced", replayed.stderr
    for name, source in CHILDREN.items():
        project.write(name, source + "# edited\n")
    assert {each["message"].split()[0] for each in project.replay().report["drift"]} == set(CHILDREN)


@pytest.mark.parametrize(
    ("script", "source", "reached"),
    [
        ("run.sh", 'for step in steps/*; do sh "$step"; done', "steps/one.sh"),
        ("run.sh", 'job=one; sh "$(dirname "$0")/steps/$job.sh"', "steps/one.sh"),
        ("run.sh", "job=helper; python $job.py", "helper.py"),
        ("run.py", "import importlib\nfor name in ['a']: importlib.import_module(f'plugins.{name}')", "plugins/a.py"),
        ("run.py", "import os\nfor name in ['one']: os.system('sh steps/%s.sh' % name)", "steps/one.sh"),
    ],
)
def test_a_script_whose_name_a_child_computes_is_code_too(project, script, source, reached):
    for name, text in {script: source, reached: "", "other/two.sh": ""}.items():
        project.write(name, text)
    command = ["sh" if script.endswith(".sh") else "python", script]
    program = f"import subprocess\nsubprocess.run({command}, check=True)"
    assert project.record(program).code == 0
    project.write("other/two.sh", "# edited")
    project.write("agent.py", f"{program}  # edited")
    assert (replayed := project.replay()).report["verdict"] == "reproduced", replayed.stderr
    project.write(reached, "# edited")
    assert f"{reached} has changed, but it ran in a child" in project.replay().stderr


@pytest.mark.parametrize("command", ["python -m unittest", "site-packages/shop"])
def test_the_code_behind_a_test_runner_or_an_entry_point_counts(project, command):
    project.write("test_shop.py", "import shop")
    project.write("site-packages/shop", "#!/usr/bin/env python\nfrom shop import main").chmod(0o755)
    project.write("shop.py", "main = 1")
    project.record(f"import os\nos.system({command!r})")
    project.write("shop.py", "main = 2")
    assert "shop.py has changed" in project.replay().stderr


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.frameworks
def test_another_value_given_to_dotenv_is_noticed(project, inside):
    path = str((project.path if inside else project.outside) / ".env")
    source = f"import dotenv\ndotenv.set_key({path!r}, 'MODE', 'slow')"
    assert edited(project, source, "slow", "fast").report["verdict"] == ("diverged" if inside else "drifted")
    project.write("agent.py", source + "  # a comment")
    assert project.replay().report["verdict"] == "reproduced"


def test_a_new_write_by_a_finalizer_is_drift(project):
    source = "import gc\nclass A:\n    def __del__(self): pass\na = A(); a.me = a; del a; gc.collect()"
    assert "a write to out is new" in edited(project, source, "pass", "open('out', 'w').close()").stderr


def test_drift_does_not_show_a_key(project):
    project.record("import os\nos.listdir('.')")
    project.write(f"of-{(key := project.keys['OPENAI_API_KEY'])}", "")
    replayed = project.replay(env=project.keys)
    assert "has new files" in replayed.stderr and key not in replayed.stderr + str(replayed.report)
