"""Two runs side by side, in Chromium."""

import pytest
from playwright.sync_api import expect
from support.browser import view
from support.chats import import_chat
from support.comparisons import printed_first_pair

pytestmark = pytest.mark.browser


def test_it_opens_on_the_pair_that_diff_prints_and_lists_changes_apart_from_wording(project, page, audit):
    import_chat(project.path / "a.tape", ["How may I help you today?", "lookup()", "refund(5)", "It is all paid back."])
    turns = ["What can I do for you?", "Which order do you mean?", "lookup()", "refund(50)", "You have your money now."]
    import_chat(project.path / "b.tape", turns)
    report = project.dejarun("diff", "a.tape", "b.tape").stdout
    assert printed_first_pair(report) == (2, 2) and "2 changes" in report
    page.goto(view(project, "a.tape", "b.tape"))
    expect(page.get_by_role("heading", level=2)).to_have_text("A: step 2B: step 2")
    expect(page.get_by_role("option", selected=True).locator(".n")).to_have_text(["2", "2"])
    changes = page.get_by_role("region", name="Changes")
    expect(changes.locator(".real a")).to_have_text(["A 2 · B 2", "A 4 · B 5"])
    changes.get_by_text("Wording only, which is no change: 2 steps").click()
    expect(changes.locator(".worded a")).to_have_text(["A 1 · B 1", "A 6 · B 7"])
    audit()
    changes.get_by_role("link", name="A 4 · B 5").click()
    expect(page.locator(".detail .notice.bad")).to_have_text('B calls refund with id: "5" -> "50"')


def test_no_change_is_hidden_however_long_the_text(project, page):
    def ledger(state, last):
        return "".join(f"Line {n} of the ledger is {state}.\n" for n in range(1500)) + f"The total is {last}"

    import_chat(project.path / "a.tape", ["read()"], ledger("open", "alpha"))
    import_chat(project.path / "b.tape", ["read()"], ledger("shut", "omega"))
    page.goto(view(project, "a.tape", "b.tape", "--step", "2"))
    result = page.get_by_role("region", name="Result")
    result.get_by_role("button", name="Show more of both texts").click()
    expect(result.locator("del").last).to_have_text("alpha")
    expect(result.locator("ins").last).to_have_text("omega")
    expect(result.locator("ins")).to_have_count(1501)
