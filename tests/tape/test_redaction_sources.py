import json
import pickle

import pytest

from dejarun._boundaries.files import secret_files
from dejarun._tape import reader

S = "q7Zp2Lx9Vb4Nc8Rt5Wm1"


def test_a_multipart_field(redactor):
    part = '--b\r\nContent-Disposition: form-data; name="{}"\r\nContent-Type: text/plain\r\n\r\n{}\r\n'
    redacted = redactor.data((part.format("client_secret", S) + part.format("keyword", "kept1") + "--b--").encode())
    assert S.encode() not in redacted and b"kept1" in redacted


@pytest.mark.parametrize(("lead", "option"), [("curl", "-u"), ("tool", "--user")])
def test_a_user_option(redactor, lead, option):
    assert redactor.data([lead, option, f"bob:{S}"]) == [lead, option, "bob:REDACTED1xxxxxxxxxxx"]


@pytest.mark.parametrize("form", ["{1},{0}", "{1}, {0}", "{1}\n{0}", '["{1}", "{0}"]', "ann:{0}", " {0}"])
def test_each_key_of_a_value_is_a_secret_and_the_value_keeps_its_form(redactor, form):
    keys = S, S[::-1]
    redacted = redactor.named("SHOP_API_KEYS", form.format(*keys))
    assert redacted == form.format(*map(redactor.data, keys)) == redactor.named("SHOP_API_KEYS", redacted)
    assert S not in redacted and S[::-1] not in redacted


def test_a_value_that_is_no_list_goes_whole_and_its_key_is_known(redactor):
    assert "simple" not in redactor.named("SHOP_API_KEYS", f"{S},simple") and S not in redactor.data(S)


@pytest.mark.parametrize("text", [f"/weather?q=Oslo&appid={S}", json.dumps({"client_secret": {"value": S}})])
def test_a_key_in_an_odd_place(redactor, text):
    assert redactor.data(text) == text.replace(S, "REDACTED1xxxxxxxxxxx")


def test_a_typed_key_and_a_key_file(project, roundtrip):
    (project.outside / "secrets").mkdir()
    (path := project.outside / "secrets" / "openai.txt").write_text(f"File{S[::-1]}\n")
    roundtrip(f"input('OpenAI API key: '); input('Order: '); open({str(path)!r}).read()", stdin=f"{S}\nA1b2C3d4E5f6\n")
    shown = json.dumps(project.show("--all"))
    assert S not in shown and S[::-1] not in shown and "A1b2C3d4E5f6" in shown


@pytest.mark.parametrize(
    ("name", "is_secret"),
    [
        *((name, True) for name in ("API_KEY_SHOP", "TOKEN_GITHUB", "SHOP_TOKENS", "SHOPKEY", "DB_PW", "openai_key")),
        *((name, False) for name in ("API_KEY_ID", "SECRET_NAME", "PUBLIC_KEY_SHOP", "PAGE_TOKEN_SHOP", "file_key")),
    ],
)
def test_a_name_that_mentions_a_secret(redactor, name, is_secret):
    assert (redactor.named(name, S) != S) == is_secret
    assert redactor.named(name, "us-east-1") == "us-east-1"


@pytest.mark.parametrize(
    ("path", "content", "is_secret"),
    [
        ("/home/ann/.netrc", f"machine shop.invalid\n  login ann\n  password {S}\n", True),
        ("/home/ann/.pgpass", f"db:5432:shop:ann:{S}\n", True),
        ("/home/ann/.kube/config", f"users:\n- user:\n    client-key-data: {S}\n", True),
        ("cookies.txt", f"shop.invalid\tFALSE\t/\tFALSE\t0\tsessionid\t{S}\n", True),
        ("token.pickle", pickle.dumps({"refresh_token": S}), True),
        (".streamlit/secrets.toml", f'shop = "{S}"\n', True),
        ("app.toml", f'[api_keys]\nshop = "{S}"\n', True),
        ("app.yaml", f"api_key: >-\n  {S}\n", True),
        ("config.yaml", f"shop:\n  key: {S}\n", True),
        ("conf.json", json.dumps({"api_keys": {"shop": [S]}}), True),
        ("credentials.json", json.dumps({"project_id": S}), False),
        ("app.yaml", f"api_keys:\n  shop: none\nassistant: {S}\n", False),
        ("app.toml", f'[api_keys]\n[build]\ncommit = "{S}"\n', False),
        ("keywords.json", json.dumps([{"key": S}]), False),
    ],
)
def test_a_settings_file(redactor, path, content, is_secret):
    secret_files.learn(redactor, path, content if isinstance(content, bytes) else content.encode())
    assert (redactor.data(S) != S) == is_secret


SEND = """
import dejarun, os, requests, subprocess, sys
def send(key): requests.get(os.environ["WORLD_URL"] + "/random", headers={"Authorization": f"Bearer {key}"})
def tell(text): requests.post(os.environ["WORLD_URL"] + "/random", json={"text": "words " * 2000 + text})
"""


def test_a_secret_that_is_known_late_is_taken_off_the_tape(project, roundtrip):
    (path := project.outside / "note").write_text(f"{S}child")
    source = f"""
keys = [os.environ["SHOP"], sys.argv[1], input(), subprocess.check_output(["cat", {str(path)!r}], text=True)]
for key in keys: tell(key)
for key in keys: send(key)
@dejarun.boundary
def get_password(user): return {S[:5]!r} + {S[5:]!r} + "vault"
get_password("ann")
"""
    recorded, _ = roundtrip(SEND + source, f"{S}argument", env={"SHOP": f"{S}variable"}, stdin=f"{S}typed\n")
    tape = reader.read(project.tape)
    assert S not in repr([tape.header, tape.records]) + json.dumps(project.show("--all"))
    assert "a secret" not in recorded.stderr and project.tape.stat().st_mode & 0o777 == 0o600
    assert project.dejarun("verify", project.tape).code == 0


@pytest.mark.slow
def test_a_late_secret_of_the_source_is_taken_off_and_an_edit_to_it_is_seen(project, roundtrip):
    roundtrip(source := f"{SEND}tell({S!r})\nsend({S!r})")
    assert S not in repr(reader.read(project.tape).records)
    project.write("agent.py", f"# moved\n{source}")
    assert project.replay().code == 0
    project.write("agent.py", source.replace(S, S[::-1]))
    assert project.replay().code == 123


@pytest.mark.parametrize("command", ["mysql -u ann -p{} shop", "sshpass -p {} ssh box", "redis-cli -n 1 -a {} ping"])
def test_a_password_option(redactor, command):
    hidden = command.format("REDACTED1xxxxxxxxxxx")
    assert redactor.copy().data(command.format(S)) == hidden
    assert redactor.data(command.format(S).split()) == hidden.split()
    assert redactor.data("mysql -p shop; mkdir -pv") == "mysql -p shop; mkdir -pv"
