"""Suites in Chromium, against what `dejarun test` printed."""

import re
import shutil
from urllib.parse import urldefrag

import pytest
from playwright.sync_api import expect
from support.browser import view
from support.plain_model import completion, serve

pytestmark = pytest.mark.browser

AGENT = """
import net
def refund():
    return "paid"
messages = [{"role": "user", "content": "Refund it."}]
if (reply := net.chat(messages, "refund", model="big"))["tool_calls"]:
    net.chat([*messages, reply, {"role": "tool", "tool_call_id": "c0", "content": refund()}], model="big")
"""


@pytest.fixture
def suite(project, world):
    """Runs `dejarun test` on one tape. The model `lazy` refunds nothing, and each model has its own words."""

    def answer(body):
        model = body["model"]
        is_refunding = body["tools"] and model != "lazy"
        reply = completion(refund={}) if is_refunding else completion(f"That is all from the {model} model for today.")
        return reply | {"model": model, "usage": {"prompt_tokens": 1000, "completion_tokens": 100}}

    serve(project, world, answer)
    project.record(AGENT)
    (project.path / "tapes").mkdir()
    shutil.copy(project.tape, project.path / "tapes")
    return lambda *flags: project.dejarun("test", "tapes", *flags, env=project.live_env)


def banner_as_printed(page, printed):
    """The banner, once each of its sentences has been found in the command's output."""
    banner = page.get_by_role("region", name="Verdict")
    expect(banner).to_be_visible()
    headline, *conclusions = banner.locator("p").all_inner_texts()
    for sentence in (headline.partition(". ")[2], *conclusions):
        assert sentence and sentence in " ".join(printed.stdout.split())
    assert ("good" in banner.get_attribute("class")) == (printed.code == 0)
    return banner


def test_an_unfinished_suite_is_not_green_and_a_missing_one_is_not_another(project, suite, page):
    printed = suite("--model", "small", "--baseline", "--trials", "3", "--max-calls", "4")
    assert printed.code == 1
    page.goto(f"{(url := view(project))}#/suites")
    expect(banner_as_printed(page, printed)).to_contain_text(re.compile("unfinished.*runs left to make"))
    expect(page.locator(".notice.good")).to_have_count(0)
    page.goto(f"{url}#/suites/0123456789")
    expect(page.get_by_role("alert")).to_contain_text("no results of the suite 0123456789")
    expect(page.get_by_role("region", name="Verdict")).to_have_count(0)
    printed = suite()
    page.goto(f"{url}#/suites")
    page.get_by_label("Suite").select_option(page.locator("option", has_text="strict").get_attribute("value"))
    expect(page.get_by_role("region", name="Verdict")).to_contain_text("The suite passed")
    banner_as_printed(page, printed)


def test_an_example_opens_at_the_level_of_its_suite_also_in_a_new_server(project, suite, page):
    printed = suite("--model", "small", "--level", "exact")
    page.goto(f"{view(project)}#/suites")
    expect(banner_as_printed(page, printed)).to_contain_text("1 tape at the exact level: 1 changed")
    page.get_by_role("link", name="Compare with the new run").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Different steps")
    page.goto(f"{view(project)}#{urldefrag(page.url).fragment}")
    expect(page.get_by_role("heading", level=1)).to_have_text("Different steps")
    page.get_by_role("link", name=re.compile(r"^\d{8}-")).last.click()
    expect(page.locator(".parent code")).to_have_text("--live model --model small")


def test_several_candidates_have_the_table_of_the_terminal(project, suite, page, audit):
    project.write(
        "pyproject.toml", '[tool.dejarun.prices]\nbig = {input = 10, output = 100}\n"*" = {input = 1, output = 10}'
    )
    printed = suite("--model", "small", "--model", "lazy", "--baseline")
    page.goto(f"{view(project)}#/suites")
    banner_as_printed(page, printed)
    rows = [row.locator("td").all_inner_texts() for row in page.locator("tbody tr").all()]
    assert [(row[0], row[1].split()[0], row[3], row[5]) for row in rows] == [
        ("(baseline)", "100%", "$0.040", ""),
        ("small", "100%", "$0.0040 (-90%)", "none"),
        ("lazy", "0%", "$0.0020 (-95%)", "1 tape: now skips refund"),
    ]
    for row in rows:
        assert " ".join(" ".join(row[:5]).split()) in " ".join(printed.stdout.split())
    audit()
