"""The main paths of the viewer, on a store in S3 of which this machine has no copy."""

import re
import shutil

import pytest
from playwright.sync_api import expect
from support.browser import view

pytestmark = [pytest.mark.browser, pytest.mark.servers]


def test_the_list_a_run_a_comparison_and_a_suite(project, seaweed, shop_run, page, tmp_path):
    bad, good = shop_run("careless"), shop_run("careful")
    project.env |= seaweed.new_store()
    for run in (bad, good):
        key = f"{seaweed.prefix}/{run}.tape"
        seaweed.client.upload_file(str(project.path / ".dejarun" / f"{run}.tape"), "tapes", key)
    shutil.rmtree(project.path / ".dejarun")
    page.goto(view(project))
    expect(page.locator(".heading")).to_contain_text("2 runs in s3://tapes/")
    page.get_by_role("link", name=bad).click()
    expect(page.get_by_role("region", name="Arguments")).to_contain_text("$24.99")
    page.go_back()
    for run in (bad, good):
        page.get_by_label(f"Pick {run}").check()
    page.get_by_role("button", name="Compare").click()
    expect(page.get_by_role("heading", level=2)).to_have_text("A: step 5B: step 5")
    page.go_back()

    project.dejarun("replay", good, "--set", "3={}", "--loose")
    seaweed.client.put_object(Bucket="tapes", Key=f"{seaweed.prefix}/stray.tape", Body=b"no tape at all")
    page.get_by_role("button", name="Refresh").click()
    expect(page.get_by_text(f"fork of {good}")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("stray.tape")
    seaweed.client.delete_object(Bucket="tapes", Key=f"{seaweed.prefix}/stray.tape")

    project.write("agent.py", (project.path / "agent.py").read_text().replace("0.25", "0.5"))
    assert project.dejarun("test", good).code == 1
    page.get_by_role("link", name="Suites").click()
    page.get_by_role("link", name=good).click()
    expect(page).to_have_url(re.compile(f"#/run/{good}/2"))
    expect(page.get_by_role("heading", level=2)).to_contain_text("Step 2 ")
