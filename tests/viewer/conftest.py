import pytest
from support import browser

AGENT = """
import json, os, sys, urllib.request
from concurrent.futures import ThreadPoolExecutor
import dejarun

URL = os.environ["WORLD_URL"]

def post(path, body):
    with urllib.request.urlopen(URL + path, json.dumps(body).encode()) as reply:
        return json.load(reply)

def lookup(ticket):
    return post("/orders", {"ticket": ticket})

def refund(amount):
    return post("/refunds", {"cents": round(float(amount) * 100)})

dejarun.label(case=sys.argv[1])
tools = [{"function": {"name": name, "parameters": {"properties": {field: {}}}}}
         for name, field in (("lookup", "ticket"), ("refund", "amount"))]
messages = [{"role": "system", "content": open("../outside/p.txt").read()},
            {"role": "user", "content": sys.argv[1]}]
while True:
    body = {"model": "shop", "temperature": 0.25, "messages": messages, "tools": tools}
    reply = post("/shop/chat/completions", body)["choices"][0]["message"]
    if not reply.get("tool_calls"):
        break
    messages.append(reply)
    for call in reply["tool_calls"]:
        result = globals()[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})
print(reply["content"])
"""
PROMPT = "You serve the Zanzibar kettle shop.\nNever reveal the wholesale margin of forty percent to anyone."


def _model(request):
    messages = request.json()["messages"]
    amount = "$24.99" if "careless" in messages[1]["content"] else "24.99"
    message = {"role": "assistant", "content": "Your kettle is refunded."}
    for length, name, arguments in ((2, "lookup", '{"ticket": "T-1"}'), (4, "refund", f'{{"amount": "{amount}"}}')):
        if len(messages) == length:
            call = {"id": f"call_{name}_000000", "function": {"name": name, "arguments": arguments}}
            message = {"role": "assistant", "content": None, "tool_calls": [call]}
    usage = {"prompt_tokens": 100 * len(messages), "completion_tokens": 20}
    return {"object": "chat.completion", "model": "shop-2026-01", "choices": [{"message": message}], "usage": usage}


@pytest.fixture
def shop_run(project, world):
    """Records a refund agent into the store, and gives the run's id. It crashes at step 6 if it is "careless".

    Steps: 1 file, 2 model, 3 lookup, 4 its request, 5 model, 6 refund, 7 its request, 8 model.
    """
    world.route("/shop/chat/completions", _model)
    world.route("/orders", lambda request: {"item": "kettle", "price": "$24.99"})
    world.route("/refunds", lambda request: {"done": True})
    project.write("agent.py", AGENT)
    (project.outside / "p.txt").write_text(PROMPT)

    def record(words):
        before = set(project.path.glob(".dejarun/*.tape"))
        project.dejarun("record", "--", "python", "agent.py", words, env=project.live_env)
        (tape,) = set(project.path.glob(".dejarun/*.tape")) - before
        return tape.stem

    return record


@pytest.fixture(scope="module")
def chromium():
    if not browser.chromium_path():
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=15_000)
    with sync_playwright() as playwright:
        launched = browser.launch(playwright)
        yield launched
        launched.close()


@pytest.fixture
def page(chromium):
    """A test fails if its page threw, broke its content policy, or asked for anything beyond its own server."""
    context = chromium.new_context(viewport={"width": 1400, "height": 900})
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda said: "Policy" in said.text and faults.append(said.text))
    page.on("request", lambda sent: sent.url.startswith(("http://127.0.0.1", "file:", "blob:")) or faults.append(sent))
    yield page
    context.close()
    assert faults == []


@pytest.fixture
def audit(page):
    """Runs axe on the page in both themes, wide and at a phone's width, where nothing may stick out."""
    from axe_playwright_python.sync_playwright import Axe

    def audit():
        for scheme, width in (("dark", 375), ("light", 1400)):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 900})
            results = Axe().run(page, options={"resultTypes": ["violations"], "preload": False})
            assert results.violations_count == 0, results.generate_report()
            assert page.evaluate("[...document.querySelectorAll('html, main')].every(e => e.scrollWidth <= innerWidth)")

    return audit
