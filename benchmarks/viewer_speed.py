"""How fast the viewer opens a long run and a large result, and how the exported file grows.

    python benchmarks/viewer_speed.py

Opening is timed from the start of `dejarun view` until Chromium, which is already running, shows the step. It is the
median of five. A freeze is the longest task of the page's main thread.
"""

import statistics
import sys
import time

from long_agent import served
from playwright.sync_api import sync_playwright
from support import browser

WATCH = """window.longest = 0; new PerformanceObserver(list => {
    for (const task of list.getEntries()) longest = Math.max(longest, task.duration)
}).observe({type: "longtask"})"""
LARGE = """
import dejarun

@dejarun.tool
def fetch():
    return [{"row": n, "text": f"line {n} " * 8} for n in range(90_000)]

fetch()
"""


def opened(page, address, step: int) -> float:
    page.goto("about:blank")
    started = time.perf_counter()
    page.goto(address())
    page.wait_for_function("n => document.querySelector('.step h2')?.textContent.startsWith(`Step ${n} `)", arg=step)
    return time.perf_counter() - started


def main() -> None:
    with served() as (project, agent), sync_playwright() as playwright:
        page = browser.launch(playwright).new_page(bypass_csp=True)
        page.add_init_script(WATCH)
        tape, file = project.tape, project.path / "run.html"

        def time_both(step: int) -> None:
            for name, address in {
                "served": lambda: browser.view(project, tape, "--step", step),
                "exported": lambda: f"{file.as_uri()}#/step/{step}",
            }.items():
                seconds = statistics.median(opened(page, address, step) for _ in range(5))
                page.wait_for_timeout(300)
                print(f"  {name}, at step {step}: {seconds:.2f} s, longest freeze {page.evaluate('longest')} ms")

        def export() -> str:
            started = time.perf_counter()
            assert project.dejarun("export", tape, "--format", "html", "-o", file).code == 0
            return f"{file.stat().st_size / 1e6:.1f} MB, exported in {time.perf_counter() - started:.1f} s"

        for turns in (250, 500, 1000):
            assert project.dejarun("record", "-o", tape, "--", sys.executable, *agent, "--turns", turns).code == 0
            print(f"{turns} turns: {export()}", flush=True)
        time_both(1)
        time_both(2998)
        assert project.record(LARGE).code == 0
        print(f"a result of 10 MB: {export()}")
        time_both(1)


if __name__ == "__main__":
    main()
