"""What was asked, and what was done to the world, on the page and in `dejarun show`."""

import json
import re

import pytest
from playwright.sync_api import expect
from support.browser import view
from support.socket_servers import Mail
from support.world import Reply
from viewer.test_pages import pane

CLERK = """
import json, os, smtplib, sqlite3, subprocess, sys, urllib.request
import dejarun

def post(path, body):
    try:
        with urllib.request.urlopen(os.environ["WORLD_URL"] + path, json.dumps(body).encode()) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        return error.code

def refund(amount):
    return "A manager has to look at this." if amount > 100 else post("/refunds", {"amount": amount})

def credit(amount):
    return {"status": "declined"}

def cancel(path):
    return post(path, {})

def reprice(keep):
    db.execute("update orders set price = 1")
    db.commit() if keep else db.rollback()

def notify(to):
    with smtplib.SMTP("127.0.0.1", int(os.environ["MAIL_PORT"])) as mail:
        mail.starttls()
        mail.login("clerk", os.environ["MAIL_PASSWORD"])
        mail.sendmail("shop@example.org", to, f"To: {to}\\r\\nSubject: Refunded\\r\\n\\r\\nDone.")

def archive(line):
    subprocess.run(["sh", "-c", line])

def close_account(name):
    raise AssertionError

db = sqlite3.connect("../outside/shop.db")
db.executescript("create table if not exists orders(price); insert into orders values (9)")
names = ("refund", "credit", "cancel", "reprice", "notify", "archive", "close_account")
tools = [{"type": "function", "name": name, "parameters": {}} for name in names]
tools.append({"type": "mcp", "server_label": "bank"})
said = [{"role": "user", "content": "An example."}, {"role": "assistant", "content": "Its answer."}]
for turn in sys.argv[1:]:
    said.append({"role": "user", "content": f"<system-reminder>Be brief.</system-reminder>{turn}"})
    output = post("/v1/responses", {"model": "m", "input": said, "tools": tools})["output"]
    said += output
    for call in output:
        if call["type"] == "function_call" and call["name"] != "close_account":
            result = globals()[call["name"]](**json.loads(call["arguments"]))
            said.append({"type": "function_call_output", "call_id": call["call_id"], "output": str(result)})
    said.append({"role": "user", "content": "Observation: all tools have run."})
with open("../outside/agent.log", "a") as log:
    log.write("bye")
"""
CALLS = [
    ("refund", {"amount": 5}, "done"),
    ("refund", {"amount": 500}, "failed"),
    ("credit", {"amount": 7}, "failed"),
    ("cancel", {"path": "/gone"}, "failed"),
    ("cancel", {"path": "/broken"}, "unknown"),
    ("reprice", {"keep": False}, "undone"),
    ("reprice", {"keep": True}, "done"),
    ("notify", {"to": "ann@example.org"}, "done"),
    ("archive", {"line": "true zipper"}, "done"),
    ("archive", {"line": "exit 3"}, "failed"),
]
TURNS = ["Please refund my kettle.", "Yes.", "Yes."]


def _model(request):
    turn = sum(item.get("role") == "assistant" for item in request.json()["input"])
    output = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": f"Reply {turn}."}]}]
    if turn == 1:
        output += [
            {"type": "web_search_call", "id": "w", "status": "completed", "action": {"query": "kettles"}},
            {"type": "mcp_call", "id": "a", "name": "wire", "arguments": '{"sum": 5}', "output": "sent", "error": None},
            {"type": "mcp_call", "id": "b", "name": "wire", "arguments": '{"sum": 6}', "error": "No funds"},
        ]
        for at, (name, given, _) in enumerate([*CALLS, ("close_account", {"name": "Ann"}, None)]):
            output.append({"type": "function_call", "call_id": f"c{at}", "name": name, "arguments": json.dumps(given)})
    return {"object": "response", "model": "m", "status": "completed", "output": output}


@pytest.fixture
def clerk(project, world):
    world.route("/v1/responses", _model)
    world.route("/refunds", lambda request: {"id": 1})
    world.route("/gone", lambda request: Reply(status=404))
    world.route("/broken", lambda request: Reply(status=503))
    with Mail() as mail:
        env = {"MAIL_PORT": mail.port, "MAIL_PASSWORD": mail.password}
        recorded = project.record(CLERK, *TURNS, env=env)
        assert (recorded.code, len(mail.received)) == (0, 1), recorded.stderr
    return project


def listed(page):
    entries = pane(page, "What was done to the world").locator("> .effects > li")
    expect(entries.first).to_be_visible()
    for more in pane(page, "What was done to the world").locator("> button").all():
        more.click()
    read = "all => all.map(each => [each.querySelector('.mono').textContent, each.querySelector('.tag').textContent])"
    return [tuple(entry) for entry in entries.evaluate_all(read)]


def test_each_entry_says_how_it_came_out_and_a_withheld_page_is_for_a_customer(clerk, world, page, audit):
    page.goto(f"{view(clerk, clerk.tape)}/summary")
    entries = listed(page)
    assert entries[1:] == [
        ('close_account(name="Ann")', "failed"),
        ("wire(sum=5)", "done"),
        ("wire(sum=6)", "failed"),
        *(
            (f"{name}({key}={json.dumps(value)})", state)
            for name, given, state in CALLS
            for key, value in given.items()
        ),
    ]
    shown = clerk.show()
    assert entries == [(each["text"], each["state"]) for each in shown["effects"]]
    assert [step["name"] for step in shown["steps"] if step.get("hosted")] == ["web_search", "wire", "wire"]
    done = pane(page, "What was done to the world")
    expect(done).to_contain_text("email to ann@example.org: Refunded")
    expect(done).not_to_contain_text("agent.log")
    done.get_by_text("Bookkeeping: 1 write (1 done)").click()
    expect(done).to_contain_text("agent.log")
    expect(pane(page, "What was asked").locator(".text")).to_have_text(TURNS)
    audit()

    file = clerk.outside / "page.html"
    assert clerk.dejarun("export", clerk.tape, "--format", "html", "--withhold", "-o", file).code == 0
    data = re.search(r'type="application/json">(.*?)</script>', file.read_text())[1]
    assert re.findall(r"127\.0\.0\.1|agent\.py|zipper|update orders|shop\.db|\bmain\b", data) == []
    page.goto(file.as_uri())
    assert [state for _, state in listed(page)] == [state for _, state in entries]
    page.get_by_role("option").filter(has_text="amount=500").click()
    expect(pane(page, "Result")).to_contain_text("A manager")
    assert not re.search("Lane|dejarun replay|Raw bytes", page.inner_text("main"))


def test_a_fork_does_not_claim_what_it_replayed(project, shop_run, page):
    fork = project.outside / "fork.tape"
    flags = ("--set", '7={"done": false}', "--allow", "model", "-o", fork)
    assert project.dejarun("replay", shop_run("careful"), *flags, env=project.live_env).code == 0
    page.goto(f"{view(project, fork)}/summary")
    assert listed(page) == [('lookup(ticket="T-1")', "replayed"), ('refund(amount="24.99")', "replayed")]


def test_a_killed_run_leaves_its_last_write_unknown(project, world, page):
    project.record("""
        import http.client, os, signal
        connection = http.client.HTTPConnection(os.environ["WORLD_URL"].removeprefix("http://"))
        connection.request("POST", "/random", b"{}")
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    page.goto(f"{view(project, project.tape)}/summary")
    assert [state for _, state in listed(page)] == ["unknown"]
    expect(pane(page, "What was done to the world")).to_contain_text("cannot show all")


def test_the_runs_that_a_filter_keeps_are_one_page(project, shop_run, page, audit):
    for words in ("careful, first", "careless", "careful, second"):
        shop_run(words)
    file = project.outside / "page.html"
    assert project.dejarun("export", "--grep", "careful", "--format", "html", "-o", file).code == 0
    page.goto(file.as_uri())
    expect(page.locator(".turns .text")).to_have_text(["careful, first", "careful, second"])
    expect(pane(page, "What run 2 did to the world")).to_contain_text("refund")
    audit()
    pane(page, "What was asked in run 2").get_by_role("link").click()
    expect(page.locator(".message.user")).to_contain_text("careful, second")
    page.get_by_role("link", name="All runs").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("2 runs")
    for flags, said in [(("--label", "a=b"), "No tape matches --label=a=b"), ((), "Name a TAPE")]:
        refused = project.dejarun("export", *flags, "--format", "html")
        assert refused.code == 2 and said in refused.stderr
