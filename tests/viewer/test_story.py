"""A run's page tells its story first, and agrees with `dejarun show`."""

import re

from playwright.sync_api import expect
from support.browser import view
from viewer.test_pages import SELECT, pane, shows_step

BOOKKEEPER = """
import json, os, sqlite3, subprocess, sys, threading, urllib.request
import dejarun

def post(path, body):
    with urllib.request.urlopen(os.environ["WORLD_URL"] + path, json.dumps(body).encode()) as reply:
        return json.load(reply)

def ask(text):
    post("/m/chat/completions", {"model": "m", "messages": [{"role": "user", "content": text}]})

@dejarun.tool
def lookup(order):
    return post("/orders", {"order": order})

def total(price):
    return int(price)

db = sqlite3.connect(":memory:", isolation_level=None)
db.execute("create table log(n)")
for n in range(60):
    db.execute("insert into log values (?)", [f"row-{n}"])
try:
    db.execute("select absent from log")
except sqlite3.Error:
    pass
ask("Where is it?")
lookup("A")
ask("And now?")
for n in range(5):
    db.execute("insert into log values (0)")
if sys.argv[1:]:
    total(lookup("B")["price"])
"""


def _routes(world):
    reply = {"object": "chat.completion", "model": "m", "choices": [{"message": {"content": "Soon."}}]}
    world.route("/m/chat/completions", lambda request: reply)
    world.route("/orders", lambda request: {"price": "$5"})


def test_folds_are_those_of_show_and_open_when_something_leads_into_them(project, world, page, audit):
    _routes(world)
    project.record(BOOKKEEPER)
    printed = re.findall(r"⋯ +(.*)", project.dejarun("show", project.tape).stdout)
    assert printed == ["1 to 62: 62 db steps, 61 writes, 1 failed", "67 to 71: 5 db steps, 5 writes"]
    page.goto(url := view(project, project.tape))
    options, chosen = page.get_by_role("option"), page.get_by_role("option", selected=True)
    expect(page.get_by_role("heading", level=2)).to_have_text("Summary")
    expect(page.locator(".fold")).to_have_text(printed)
    expect(options).to_have_count(6)
    audit()
    page.get_by_text(printed[1]).click()
    expect(options).to_have_count(11)
    page.keyboard.press("Enter")
    expect(options).to_have_count(6)
    page.keyboard.press("k")
    shows_step(page, 66)
    page.keyboard.press("e")
    shows_step(page, 62)
    expect(chosen).to_contain_text("no such column")
    page.goto(f"{url}/69")
    expect(chosen).to_contain_text("69")


def test_a_crash_opens_on_its_cause_with_the_line_that_raised(project, world, page, audit):
    _routes(world)
    project.record(BOOKKEEPER, "crash")
    page.goto(view(project, project.tape))
    shows_step(page, 73)
    expect(page.locator(".notice.bad")).to_contain_text("invalid literal for int()")
    printed = project.dejarun("show", project.tape).stdout.partition("Where it crashed")[2]
    frames = pane(page, "Where it crashed").get_by_role("listitem")
    expect(frames).to_contain_text(re.findall(r"agent.py:\d+ in \S+", printed))
    expect(frames.last).to_contain_text("in total raised here")
    expect(frames.last.locator("[aria-current=true]")).to_contain_text("return int(price)")
    audit()


def test_a_diverged_fork_opens_where_it_diverged(project, world, page):
    _routes(world)
    source = BOOKKEEPER.replace('    return post("/orders"', '    db.execute("select 1")\n    return post("/orders"')
    project.record(source)
    project.write("agent.py", source.replace('{"order": order}', '{"order": order, "rush": True}'))
    fork = project.outside / "fork.tape"
    assert project.replay("--set", "63=Later.", "-o", fork).report["verdict"] == "diverged"
    page.goto(view(project, fork))
    shows_step(page, 64)
    expect(page.get_by_role("heading", level=2)).to_contain_text("lookup")
    expect(page.locator(".notice.bad.mono")).to_contain_text("diverged")


def test_an_origin_is_a_whole_value_in_content(project, world, page):
    (project.outside / "notes.txt").write_text("x" * 68)
    world.route("/near", lambda request: {"order": "ORD-12", "amounts": [2500, 500.25, 168]})
    world.route("/exact", lambda request: {"order": "ORD-1", "amount": 500.0, "weight": 68, "boxes": 200})
    project.record("""
        import os, urllib.request, dejarun
        @dejarun.tool
        def ship(order, amount, weight, boxes): pass
        open("../outside/notes.txt").read()
        for path in ("/near", "/exact"):
            urllib.request.urlopen(os.environ["WORLD_URL"] + path).read()
        ship("ORD-1", 500, 68, 200)
    """)
    url = view(project, project.tape)
    for text in ("ORD-1", "500", "68", "200"):
        page.goto(f"{url}/4")
        shows_step(page, 4)
        pane(page, "Arguments").evaluate(SELECT, text)
        page.get_by_role("button", name="Where did this come from?").click()
        shows_step(page, 3)
        expect(page.locator(".notice.found")).to_contain_text(text)


def test_calls_in_a_row_beside_a_server_do_not_overlap(project, world, page):
    project.record("""
        import os, subprocess, urllib.request
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(1) as pool:
            server = pool.submit(subprocess.Popen, ["cat"], stdin=subprocess.PIPE).result()
        for _ in range(3):
            urllib.request.urlopen(os.environ["WORLD_URL"] + "/random").read()
        server.communicate()
    """)
    page.goto(view(project, project.tape, "--step", "3"))
    expect(pane(page, "This step")).to_contain_text("Began")
    expect(page.get_by_role("option")).to_have_count(4)
    assert not re.search("overlapped|finished", page.inner_text("main"))
    assert "●" not in project.dejarun("show", project.tape).stdout
