"""The list of runs, a fork's heading and the commands on offer, in Chromium and against the terminal."""

import json

import pytest
from playwright.sync_api import expect
from support.browser import view
from support.chats import import_chat
from support.plain_model import completion, serve

import dejarun

pytestmark = pytest.mark.browser

# Its tool has no function of its own, so each call is a step that is known only from the conversation.
SERVICE = """
import dejarun, net

def handle(customer):
    dejarun.label(customer=customer, tier="gold")
    messages = [{"role": "user", "content": customer}]
    for _ in range(2):
        messages += [net.chat(messages, "lookup"), {"role": "tool", "tool_call_id": "c0", "content": "found"}]
    net.chat(messages)
    if customer == "Acme Corp":
        dejarun.flag("too slow")

if __name__ == "__main__":
    for customer in ("Acme Corp", "Acme"):
        handle(customer)
"""


def test_the_list_says_what_ls_and_show_say(project, world, page):
    serve(project, world, lambda body: completion(lookup={}) if body["tools"] else completion("All is well now."))
    project.write("app.py", SERVICE)
    command = ("record", "--each", "app:handle", "--keep", "failures", "--", "python", "app.py")
    assert project.dejarun(*command, env=project.live_env).code == 0
    page.goto(view(project))
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(2)
    kept = next((project.path / ".dejarun").glob("*.tape")).stem
    project.dejarun("replay", kept, "--set", "2=Nothing to look up.", "--loose")
    import_chat(project.path / ".dejarun" / "chat.tape", ["lookup()"])
    page.get_by_role("button", name="Refresh").click()
    expect(rows).to_have_count(4)

    listed, table = json.loads(project.dejarun("ls", "--json").stdout), project.dejarun("ls").stdout.splitlines()
    for run, line, row in zip(listed, table[1:], reversed(rows.all()), strict=True):
        _, about, outcome, _, _, steps, *_ = row.locator("td").all_inner_texts()
        assert about.startswith(run["id"]) and f"  {outcome}  " in line and steps == str(run["steps"])
        if run["path"]:
            assert run["steps"] == len(json.loads(project.dejarun("show", run["id"], "--json").stdout)["steps"])
    expect(rows.filter(has_text="only a summary was kept").locator("td").nth(5)).to_have_text("6")
    expect(rows.filter(has=page.get_by_role("link", name=kept))).to_contain_text("flagged: too slow")
    for mark in (f"fork of {kept}", "imported from chat.json"):
        expect(rows.filter(has_text=mark)).to_have_count(1)
        assert f"({mark})" in "".join(table)

    for text, count in (("customer=Acme Corp", 2), ("customer=Acme", 1), ('tier=gold customer="Acme Corp"', 2)):
        page.get_by_label("Labels").fill(text)
        expect(rows).to_have_count(count)
    page.get_by_label("Labels").fill("Acme")
    expect(page.get_by_role("alert")).to_contain_text("name=value")


def test_a_damaged_tape_is_named_even_if_it_is_the_only_one(project, page):
    (project.path / ".dejarun").mkdir()
    import_chat(path := project.path / ".dejarun" / "torn.tape", ["lookup()"])
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    page.goto(view(project))
    problem = page.get_by_role("alert").get_by_role("listitem")
    expect(problem).to_contain_text("torn.tape")
    expect(page.get_by_text("No runs yet")).to_have_count(0)
    said = project.dejarun("ls").stderr
    assert problem.inner_text() in said and "Make one" not in said


def test_a_fork_is_headed_with_its_flags_as_typed(project, shop_run, page):
    run = shop_run("careful")
    project.write("order.json", '{"item": "pot"}')
    project.dejarun("replay", run, "--set", "3=@order.json", "--loose", "-o", "fork.tape")
    page.goto(view(project, "fork.tape"))
    expect(page.locator(".parent code")).to_have_text("--set 3=@order.json --loose")
    assert "--set 3=@order.json --loose" in project.dejarun("show", "fork.tape").stdout
    secrets = ("--set", '3={"password": "hunter2-hunter2"}', "--env", "SHOP_TOKEN=open-sesame-1234")
    project.dejarun("replay", run, *secrets, "--loose", "-o", "secret.tape")
    changes = json.dumps(dejarun.open(project.path / "secret.tape").header["changes"])
    assert "SHOP_TOKEN=" in changes and "hunter2" not in changes and "sesame" not in changes


def test_an_import_that_cannot_replay_has_no_commands_and_replay_says_why(project, page):
    import_chat(project.tape, ["lookup()"])
    page.goto(view(project, project.tape, "--step", "1"))
    expect(page.get_by_role("region", name="This step")).to_be_visible()
    expect(page.get_by_text("dejarun replay")).to_have_count(0)
    project.write("agent.py", "print('ran')")
    for flags in (["--from", "1"], ["--set", "1=yes", "--allow", "model"], ["--break", "1"]):
        result = project.replay(*flags, "--", "python", "agent.py")
        assert (result.code, result.stdout) == (125, "") and "cannot be replayed" in result.stderr
