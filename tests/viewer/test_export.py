import json
from hashlib import sha256

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from playwright.sync_api import expect

from dejarun._viewer.withholding import PROMPT


def export(project, tape, *flags):
    result = project.dejarun("export", tape, "--format", "html", "-o", "run.html", *flags)
    assert result.code == 0, result.stderr
    return project.path / "run.html"


def test_the_file_opens_offline_on_a_summary(project, shop_run, page, audit):
    run = shop_run("careful, please")
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    project.write("key.pem", Ed25519PrivateKey.generate().private_bytes(*form))
    signer = project.dejarun("sign", run, "--key", "key.pem").stdout.split("signer")[1].split()[0]
    digest = sha256((project.path / f".dejarun/{run}.tape").read_bytes()).hexdigest()
    page.context.set_offline(True)
    page.goto(export(project, run).as_uri())
    for title, text in {
        "What was asked": "careful, please",
        "What was done to the world": 'refund(amount="24.99")',
        "Which model": "shop-2026-01, in 3 calls",
        "How it ended": "Your kettle is refunded.",
        "What was not captured": "noticed nothing",
        "The record": f"{digest}Signer{signer}",
    }.items():
        expect(page.get_by_role("region", name=title)).to_contain_text(text)
    audit()
    page.get_by_role("link", name="Step 8").click()
    page.get_by_role("button", name="3 earlier messages").click()
    expect(page.get_by_role("region", name="What the model saw")).to_contain_text("Zanzibar")
    page.get_by_text("Raw bytes").click()
    sent = json.loads(project.dejarun("show", run, "--step", "8", "--json").stdout)["steps"][0]["request"]["body"]
    expect(page.locator(".raw .text").nth(1)).to_have_text(json.dumps(sent))


def test_withheld_prompts_and_source_are_not_in_the_file(project, shop_run, page):
    run, private = shop_run("careful"), ("Zanzibar", "wholesale", "urlopen")
    whole = export(project, run).read_text()
    assert all(word in whole for word in private)
    file = export(project, run, "--withhold")
    assert not any(word in file.read_text() for word in private)
    page.goto(f"{file.as_uri()}#/step/2")
    expect(page.locator(".message.system")).to_contain_text(PROMPT)
    expect(page.get_by_role("region", name="Source")).to_have_count(0)
    expect(page.locator(".message.user")).to_contain_text("careful")
    assert project.dejarun("export", run, "--format", "jsonl", "--withhold").code == 2


def test_the_file_grows_in_line_with_the_turns(project):
    """With two conversations in turn, whose system prompts change on every call."""
    sizes = []
    for turns in (0, 30, 60):
        recorded = project.record(
            """
            import json, os, sys, urllib.request
            talks = [[], []]
            for turn in range(int(sys.argv[1])):
                talk = talks[turn % 2]
                talk.append({"role": "user", "content": os.urandom(500).hex()})
                messages = [{"role": "system", "content": f"Turn {turn}"}, *talk]
                body = json.dumps({"model": "m", "messages": messages}).encode()
                reply = urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body)
                talk.append(json.load(reply)["choices"][0]["message"])
            """,
            str(turns),
        )
        assert recorded.code == 0, recorded.stderr
        sizes.append(export(project, project.tape).stat().st_size)
    assert 1.8 < (sizes[2] - sizes[0]) / (sizes[1] - sizes[0]) < 2.1
