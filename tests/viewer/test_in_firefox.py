"""The main paths of the viewer, in Firefox."""

import shutil

import pytest
from selenium.common import StaleElementReferenceException
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait
from support import firefox
from support.browser import view

pytestmark = pytest.mark.browser


@pytest.fixture
def driver(tmp_path):
    if not (firefox.firefox_path() and shutil.which("geckodriver")):
        pytest.skip("Firefox and geckodriver are not both on PATH")
    with firefox.launch(tmp_path) as launched:
        yield launched


def test_the_list_a_run_a_comparison_a_suite_and_an_export(project, shop_run, driver):
    wait = WebDriverWait(driver, 30, 0.05, [StaleElementReferenceException])

    def find(selector, text=""):
        def matching(driver):
            return next((each for each in driver.find_elements(By.CSS_SELECTOR, selector) if text in each.text), None)

        return wait.until(matching, f"no {selector} has {text!r}")

    bad, good = shop_run("careless"), shop_run("careful")
    project.write("agent.py", (project.path / "agent.py").read_text().replace("0.25", "0.5"))
    assert project.dejarun("test", good).code == 1
    driver.get(view(project))
    find("[aria-label=Labels]").send_keys("case=careless")
    find("[role=status]", "1 run in")
    find("button", "Dark theme").click()
    find("tbody a", bad).click()
    find("[aria-label=Arguments]", "$24.99")
    find("body").send_keys("k")
    find("[aria-label='What the model saw']", "kettle")
    driver.execute_script("document.querySelector('.detail').scrollTo(0, 60)")
    wait.until(lambda driver: "detail=60" in driver.current_url)
    driver.refresh()
    wait.until(lambda driver: find(".detail").get_property("scrollTop") == 60)
    driver.back()
    find("[role=status]", "1 run in")
    assert find("html").value_of_css_property("color-scheme") == "dark"

    find("nav a", "Runs").click()
    for run in (bad, good):
        find(f"[aria-label='Pick {run}']").click()
    find("button.primary:enabled").click()
    find("[aria-label=Reply] del", "$")
    Select(find("select")).select_by_visible_text("outcome")
    driver.refresh()
    find("h1", "Different outcome")

    find("nav a", "Suites").click()
    find("[aria-label=Verdict]", "The suite failed. 1 tape at the decision level: 1 changed")

    assert project.dejarun("export", bad, "--format", "html", "-o", "run.html").code == 0
    driver.get((project.path / "run.html").as_uri())
    find("[aria-label='How it ended']", "ValueError")
