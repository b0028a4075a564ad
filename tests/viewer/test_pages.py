"""Each view, driven in Chromium."""

import base64
import io
import json
import re
import shlex
import threading
import time

from PIL import Image
from playwright.sync_api import expect
from support.browser import view
from support.world import Reply

SELECT = """(element, text) => {
    const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
    while (walker.nextNode() && !walker.currentNode.data.includes(text));
    const at = walker.currentNode.data.indexOf(text);
    getSelection().setBaseAndExtent(walker.currentNode, at, walker.currentNode, at + text.length);
}"""


def pane(page, name):
    return page.get_by_role("region", name=name, exact=True)


def shows_step(page, n):
    expect(page.get_by_role("heading", level=2)).to_contain_text(f"Step {n} ")


def test_a_run_opens_on_its_error_and_a_step_fills_every_pane(project, shop_run, page, audit):
    page.goto(view(project, shop_run("careless")))
    shows_step(page, 6)
    expect(page.locator(".notice.bad")).to_contain_text("could not convert string to float")
    expect(pane(page, "Arguments")).to_contain_text("$24.99")
    page.keyboard.press("k")
    shows_step(page, 5)
    assert page.url.endswith("/5")
    expect(pane(page, "What the model saw")).to_contain_text("4 messages. Since step 2: 1 new")
    expect(page.locator(".message.new")).to_contain_text("kettle")
    expect(pane(page, "Model")).to_contain_text(re.compile("shop-2026-01.*400 in, 20 out.*temperature0.25"))
    expect(pane(page, "Source").locator("[aria-current=true]")).to_contain_text("urllib.request.urlopen")
    page.get_by_text("Raw bytes").click()
    expect(page.locator(".raw")).to_contain_text('{"model": "shop", "temperature": 0.25')
    audit()
    page.reload()
    shows_step(page, 5)
    page.get_by_role("listbox").press("Home")
    shows_step(page, 1)
    page.locator(".bar[data-n='3']").click()
    shows_step(page, 3)
    page.keyboard.press("s")
    expect(pane(page, "How it ended")).to_contain_text("It failed")
    audit()


def test_selected_text_leads_to_the_step_that_brought_it_in(project, shop_run, page):
    url = view(project, shop_run("careless"))
    for start, name, text, n in [
        (6, "Arguments", "$24.99", 4),
        (5, "What the model saw", "wholesale margin", 1),
        (3, "Arguments", "T-1", 2),
        (5, "What the model saw", '"item": "kettle"', 4),
    ]:
        page.goto(f"{url}/{start}")
        shows_step(page, start)
        pane(page, name).evaluate(SELECT, text)
        page.get_by_role("button", name="Where did this come from?").click()
        shows_step(page, n)
        expect(page.locator(".notice.found")).to_contain_text(text)


def test_the_commands_of_a_step_work_and_a_fork_shows_what_was_edited(project, shop_run, page, audit):
    parent = shop_run("careless")
    page.goto(view(project, parent, "--step", "5"))
    shows_step(page, 5)
    stop, fork, edit = (shlex.split(text) for text in pane(page, "Go on from here").locator("code").all_inner_texts())
    assert "step 5 of 6" in project.run(*stop, stdin="continue\nquit\n").stderr
    assert "fork" in project.run(*fork, env=project.live_env).stderr
    project.write("answer.txt", json.dumps({"tool_calls": [{"name": "refund", "arguments": {"amount": "9.99"}}]}))
    project.run(*edit, "-o", "stopped.tape", env=project.live_env)
    assert project.run(*edit, "--allow", "tool:refund", "-o", "fork.tape", env=project.live_env).code == 0

    page.goto(view(project, "stopped.tape"))
    expect(page.locator(".notice.bad")).to_contain_text("Replay diverged")
    page.goto(view(project, "fork.tape"))
    shows_step(page, 5)
    expect(page.get_by_role("option").locator(".tag")).to_have_text([*["taped"] * 4, "edited", *["live"] * 3])
    expect(page.locator(".parent")).to_contain_text(parent)
    page.get_by_role("link", name="Compare with it").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Different decisions")
    expect(page.get_by_role("option", selected=True).get_by_role("img")).to_have_accessible_name(
        "First changed decision"
    )
    expect(pane(page, "Reply").locator("del")).to_have_text("$24")
    expect(pane(page, "Reply").locator("ins")).to_have_text("9")
    audit()
    page.keyboard.press("e")
    expect(pane(page, "Error")).to_contain_text("ValueError")


def test_the_store_is_searched_filtered_and_compared(project, shop_run, page, audit):
    bad, good = shop_run("careless"), shop_run("careful")
    page.goto(view(project))
    links = page.locator("tbody a")
    expect(links).to_have_count(2)
    audit()
    project.write(".dejarun/stray.tape", "not a tape")
    page.goto(f"{page.url}#/run/stray")
    expect(page.get_by_role("alert")).to_contain_text("stray.tape")
    page.go_back()
    page.get_by_label("Search").fill("IS REFUNDED")
    expect(links).to_have_text([good])
    page.get_by_label("Search").fill("")
    page.get_by_label("Filter by tool").select_option("refund")
    page.get_by_label("Failed only").check()
    expect(links).to_have_text([bad])
    page.get_by_label("Labels").fill("case=careful")
    expect(page.get_by_text("No run matches.")).to_be_visible()
    page.get_by_label("Labels").fill("")
    page.get_by_label("Failed only").uncheck()
    for run in (bad, good):
        page.get_by_label(f"Pick {run}").check()
    page.get_by_role("button", name="Compare").click()
    expect(pane(page, "Prompt").locator("ins")).to_have_text("careful")


def test_a_suite_is_shown_by_group(project, shop_run, page, audit):
    runs = [shop_run("careful"), shop_run("careful again")]
    project.write("agent.py", (project.path / "agent.py").read_text().replace("0.25", "0.5"))
    assert project.dejarun("test").code == 1
    page.goto(view(project))
    page.get_by_role("link", name="Suites").click()
    expect(page.get_by_role("heading", level=2)).to_contain_text("changed 2 tapes")
    audit()
    page.get_by_role("link", name=runs[0]).click()
    shows_step(page, 2)


def test_overlap_retries_notes_and_a_stream_that_plays(project, world, page):
    second_ended = threading.Event()

    def pieces():
        for word in ("alpha ", "beta ", "gamma ", "delta ", "omega"):
            time.sleep(0.15)
            chunk = {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {"content": word}}]}
            yield f"data: {json.dumps(chunk)}\n\n".encode()

    world.route("/slow", lambda request: [second_ended.wait(30)])
    world.route("/release", lambda request: [second_ended.set()])
    world.route("/s/chat/completions", lambda request: Reply(pieces(), headers={"content-type": "text/event-stream"}))
    project.record("""
        import asyncio, os, httpx, dejarun
        async def main():
            async with httpx.AsyncClient(base_url=os.environ["WORLD_URL"]) as web:
                await web.post("/s/chat/completions", json={"messages": [{"role": "user", "content": "hi"}]})
                async def other():
                    await asyncio.sleep(0.05)
                    await web.get("/random")
                    await web.get("/release")
                await asyncio.gather(web.get("/slow"), other())
                for _ in range(2):
                    await web.get("/flaky?fail=1")
                dejarun.note("verdict", score=7)
        asyncio.run(main())
    """)
    page.goto(view(project, project.tape, "--step", "3"))
    expect(pane(page, "This step")).to_contain_text("1st of 3 that overlapped")
    expect(page.get_by_role("option").filter(has_text="flaky").last).to_contain_text("retry of 5")
    page.get_by_role("option").last.click()
    expect(pane(page, "Note")).to_contain_text("score")
    page.evaluate("""() => new MutationObserver(() => (window.seen ??= []).push(
        document.querySelector(".message.assistant .text")?.textContent
    )).observe(document.body, {subtree: true, childList: true, characterData: true})""")
    page.get_by_role("button", name="Play").click()
    shows_step(page, 1)
    shows_step(page, 7)  # those between are folded
    seen = list(dict.fromkeys(filter(None, page.evaluate("seen"))))
    assert len(seen) > 2 and seen[-1] == "alpha beta gamma delta omega" and all(map(seen[-1].startswith, seen))


def test_all_on_a_tape_stays_text_and_large_results_come_in_pages(project, page, tmp_path):
    markup = "</script><!--<script>alert(1)</script><img src=http://127.0.0.1:1/x onerror=alert(2)>\x1b[2J\u202e"
    Image.new("RGB", (40, 30), "red").save(png := io.BytesIO(), "png")
    images = [f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}", "https://example.invalid/a.png"]
    asked = [{"type": "text", "text": markup}, *({"type": "image_url", "image_url": {"url": url}} for url in images)]
    call = {"id": "c", "type": "function", "function": {"name": markup, "arguments": json.dumps({markup: markup})}}
    chat = [
        {"role": "user", "content": asked},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "filler " * 150_000 + "the very end"},
        {"role": "assistant", "content": markup},
    ]
    project.write("chat.json", json.dumps(chat))
    assert project.dejarun("import", "chat.json", "-o", project.tape).code == 0
    assert project.dejarun("export", project.tape, "--format", "html", "-o", tmp_path / "run.html").code == 0
    for url in (view(project, project.tape), f"file://{tmp_path}/run.html#/step"):
        page.goto(f"{url}/1")
        expect(pane(page, "What the model saw")).to_contain_text("onerror=alert(2)>\\u001b[2J\\u202e")
        expect(page.locator("img")).to_have_js_property("naturalWidth", 40)
        page.keyboard.press("j")
        page.get_by_role("button", name="Show all 1,050,012 characters").click()
        page.get_by_role("button", name="Last").click()
        expect(pane(page, "Result")).to_contain_text("the very end")
        assert len(page.inner_text("body")) < 30_000
        with page.expect_download() as download:
            page.get_by_role("button", name="Save all").click()
        assert download.value.path().read_text() == chat[2]["content"]


def test_an_incomplete_tape_opens_and_a_missing_step_says_so(project, shop_run, page):
    tape = project.path / ".dejarun" / f"{shop_run('careful')}.tape"
    tape.write_bytes(tape.read_bytes()[: -tape.stat().st_size // 4])
    page.goto(url := view(project, tape))
    expect(page.locator(".heading")).to_contain_text("incomplete")
    page.goto(f"{url}/summary")
    expect(pane(page, "What was not captured")).to_contain_text("stopped before the run ended")
    page.goto(f"{url}/99")
    expect(page.get_by_role("alert")).to_contain_text("no step 99")
