import pytest

POST = "import hmac, json, os, requests\nU = os.environ['WORLD_URL'] + '/random'\n"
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
        ("requests.post(U, cookies={'user': 'ann'})", "ann", "bob", "drifted"),
        ("requests.post(U, headers={'Authorization': 'Bearer Aa11bb22cc'})", "Aa11", "Other99", "reproduced"),
        ("requests.post(U, json={'api_key': os.environ['OPENAI_API_KEY']}) # a", "# a", "# b", "reproduced"),
    ],
)
def test_an_edit_to_a_redacted_or_ignored_value(project, call, old, new, verdict):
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
