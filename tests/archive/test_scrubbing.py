"""Finding a text in every form, and taking it out."""

import base64
import gzip
import html
import json
import random
from urllib.parse import quote, quote_plus

import pytest
from support.world import Reply, events

import dejarun
from dejarun._store.search import Search
from dejarun._store.substitution import Substitution

NAME, MAIL, CARD = "Zoë O'Hara", "zoe.ohara@example.org", "4111222233334444"


def _streamed(text):
    pieces = (text[at : at + 3] for at in range(0, len(text), 3))
    return "".join(f"data: {json.dumps({'id': 'c1', 'delta': {'content': piece}})}\n\n" for piece in pieces)


WRAPS = {
    "json": (lambda text: json.dumps({"to": text}), lambda text: json.loads(text)["to"]),
    "repr": (lambda text: repr(text.encode()), lambda text: eval(text).decode()),
    "url": (quote, None),
    "form": (quote_plus, None),
    "html": (lambda text: html.escape(text).encode("ascii", "xmlcharrefreplace").decode(), html.unescape),
    "base64": (lambda text: base64.b64encode(text.encode()).decode(), lambda text: base64.b64decode(text).decode()),
    "mime": (lambda text: base64.encodebytes(text.encode()).decode(), lambda text: base64.b64decode(text).decode()),
    "token": (lambda text: "v1/" + base64.urlsafe_b64encode(text.encode()).decode().rstrip("="), None),
    "gzip": (lambda text: base64.b64encode(gzip.compress(text.encode())).decode(), None),
    "stream": (_streamed, None),
}


def test_a_text_is_found_and_replaced_in_any_wrapping():
    rng = random.Random(3)
    for _ in range(600):
        text = rng.choice([NAME, MAIL, CARD, "李小龙 先生"])
        wraps = [rng.choice(list(WRAPS)), rng.choice(["json", "base64", "gzip", "mime"])][: rng.randint(1, 2)]
        before, after = "Dear " * rng.randrange(20), " and so on." * rng.randrange(3)
        substitution = Substitution([text])
        given, other, expected = (f"{before}{each}{after}" for each in (text, "Someone Else", *substitution.stand_ins))
        for name in wraps:
            given, other = WRAPS[name][0](given), WRAPS[name][0](other)
        assert Search(text.upper()).in_data(given) and not Search(text).in_data(other), (text, wraps)
        scrubbed = substitution.text(given)
        assert not Search(text).in_data(scrubbed) and substitution.text(other) == other, (text, wraps, scrubbed)
        assert Search(substitution.stand_ins[0]).in_data(scrubbed), (text, wraps)
        assert {"gzip", "html"} & {*wraps} or len(scrubbed.encode()) == len(given.encode()), (text, wraps)
        if all(WRAPS[name][1] for name in wraps):
            for name in reversed(wraps):
                scrubbed = WRAPS[name][1](scrubbed)
            assert scrubbed == expected


AGENT = """
import base64, json, os, re, sqlite3, subprocess, sys
import dejarun, openai, requests

def look_up(email):
    return requests.get(os.environ["WORLD_URL"] + "/customer", params={"email": email}).json()

email = re.search(r"[\\w.]+@\\w+\\.\\w+", sys.argv[1])[0].lower()
dejarun.label(user=email)
customer = dejarun.tool(look_up)(email)
prompt = f"{customer['name'].upper()} {customer['card'] % 1} {base64.b64encode(email.encode()).decode()} {len(email)}"
stream = openai.OpenAI().chat.completions.create(model="m", messages=[{"role": "user", "content": prompt}], stream=True)
reply = "".join(chunk.choices[0].delta.content for chunk in stream)
with open("letters.txt", "a") as file:
    file.write(reply)
database = sqlite3.connect("shop.db")
database.execute("create table sent (name, card)").execute("insert into sent values (?, ?)", [reply, customer["card"]])
print(database.execute("select * from sent").fetchall(), subprocess.check_output(["echo", customer["name"]]).decode())
requests.post(os.environ["WORLD_URL"] + "/echo", json={"to": email, "text": open("letters.txt").read()})
"""


@pytest.fixture
def recorded(project, world):
    customer = gzip.compress(json.dumps({"name": NAME, "card": int(CARD)}).encode())
    world.route("/customer", lambda request: Reply(customer, headers={"content-encoding": "gzip"}))
    tokens = ["Dear Z", "oë", " O'H", "ara, your card 41112", "22233334444 is refunded."]
    chunks = [{"id": "c", "model": "m", "choices": [{"index": 0, "delta": {"content": each}}]} for each in tokens]
    world.route("/v1/chat/completions", lambda request: events([*chunks, "[DONE]"]))
    result = project.record(AGENT, f"Write to {MAIL}")
    assert result.code == 0 and NAME in result.stdout, result.stderr
    world.stop()
    return project.tape


@pytest.mark.slow
def test_a_scrubbed_copy_replays_names_its_parent_and_marks_its_steps(project, recorded):
    before, project.tape = recorded.read_bytes(), project.path / "clean.tape"
    result = project.dejarun("scrub", recorded, *(f"--text={text}" for text in (NAME, MAIL, CARD)), "-o", project.tape)
    assert result.code == 0, result.stderr
    replayed = project.replay()
    assert replayed.report["verdict"] == "reproduced", replayed.stderr
    everything = json.dumps(project.show("--all"), ensure_ascii=False) + replayed.stdout
    assert not any(part in everything.lower() for part in ("zoë", "hara", "411122")) and "Reø D'Acte" in everything
    copy = dejarun.open(project.tape)
    assert copy.parent == dejarun.open(recorded).id != copy.id and recorded.read_bytes() == before
    assert copy.decisions[0].step.scrubbed and "text was removed" in project.dejarun("show", project.tape).stdout
    assert project.tape.stat().st_mode & 0o777 == 0o600


def test_nothing_is_written_if_it_cannot_be_done(project, recorded):
    for text, output, cause in [
        ("Nobody", "out.tape", "is not on"),
        ("a", "out.tape", "fewer than 3"),
        (NAME, recorded, "the tape that is being scrubbed"),
        (NAME, "agent.py", "is not a tape"),
    ]:
        result = project.dejarun("scrub", recorded, "--text", text, "-o", output)
        assert result.code == 2 and cause in result.stderr, result.stderr
    assert not list(project.path.glob("*.tape")) and not list(project.path.glob(".*.part"))
    assert "agent.py holds a text" in project.dejarun("scrub", recorded, "--text", "letters", "-o", "out.tape").stderr


@pytest.mark.parametrize("size", [10, 300, 100_000])
@pytest.mark.parametrize("filler", ["plain ", "naïve "])
def test_text_is_found_in_a_body_of_any_length(size, filler):
    body = (filler * size + "ann@example.com").encode()
    assert Search("ann@example.com").in_data({"body": body})
    assert not Search("bob@example.com").in_data([body, body, body.decode()])
