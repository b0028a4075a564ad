"""What is on the screen survives Back, a reload, and a link that is pasted into another server."""

import re
import shutil
from urllib.parse import urldefrag

import pytest
from playwright.sync_api import expect
from support.browser import view
from support.chats import import_chat

pytestmark = pytest.mark.browser


def comes_back(page, other_server, check):
    """Runs `check` on the page after each way of coming back to what it shows."""
    page.get_by_role("link", name="Suites").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Suite results")
    page.go_back()
    check()
    page.reload()
    check()
    fragment = urldefrag(page.url).fragment
    page.goto(f"{other_server}#{fragment}")
    check()


def scroll(page, selector, option, top):
    page.locator(selector).evaluate("(element, top) => element.scrollTo(0, top)", top)
    expect(page).to_have_url(re.compile(rf"\b{option}={top}\b"))


def test_the_filters_the_scrolling_and_the_theme_of_the_list(project, page):
    (store := project.path / ".dejarun").mkdir()
    for name, turn in (("kept", "refund()"), ("other", "lookup()")):
        import_chat(store / f"{name}.tape", [turn])
    for n in range(39):
        shutil.copy(store / "kept.tape", store / f"kept-{n}.tape")
    page.goto(first := view(project))
    page.get_by_label("Filter by tool").select_option("refund")
    page.get_by_label("Search").fill("Hello")
    page.get_by_role("button", name="Dark theme").click()
    expect(page.locator(".heading")).to_contain_text("40 runs")
    scroll(page, "main", "page", 700)

    def check():
        expect(page.locator(".heading")).to_contain_text("40 runs")
        expect(page.get_by_label("Search")).to_have_value("Hello")
        expect(page.locator("main")).to_have_js_property("scrollTop", 700)
        expect(page.locator("html")).to_have_css("color-scheme", "dark")

    comes_back(page, second := view(project), check)
    assert first != second
    page.goto(f"{second}#/?tool=lookup&theme=light")  # into the tab that is open
    expect(page.locator("tbody a")).to_have_text(["other"])
    expect(page.locator("html")).to_have_css("color-scheme", "light")
    page.go_back()
    expect(page.locator(".heading")).to_contain_text("40 runs")
    expect(page.locator("html")).to_have_css("color-scheme", "light")


def test_the_level_of_a_comparison_and_the_scrolling_of_steps(project, page):
    for name in "ab":
        import_chat(project.path / f"{name}.tape", ["read()"] * 40, f"{name} line\n" * 200)
    page.goto(view(project, "a.tape", "b.tape"))
    page.get_by_role("combobox").select_option("exact")
    page.get_by_role("listbox").get_by_role("option").nth(3).click()
    expect(page.get_by_role("heading", level=2)).to_contain_text("A: step 4")
    expect(page.locator(".detail [aria-busy=false]")).to_be_visible()
    scroll(page, ".list", "list", 900)
    scroll(page, ".detail", "detail", 300)

    def check(heading="Different steps"):
        expect(page.get_by_role("heading", level=1)).to_contain_text(heading)
        expect(page.get_by_role("heading", level=2)).to_contain_text("tep 4")
        expect(page.locator(".list")).to_have_js_property("scrollTop", 900)
        expect(page.locator(".detail")).to_have_js_property("scrollTop", 300)

    comes_back(page, urldefrag(view(project, "b.tape", "a.tape")).url, check)
    page.get_by_role("link", name="step 4").first.click()
    expect(page.get_by_role("region", name="Result")).to_be_visible()
    page.goto(f"{page.url.partition('?')[0]}?list=900&detail=300")
    page.reload()
    check("Run ")
