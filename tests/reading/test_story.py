"""`show` puts a run's story on the first screen, and says where a crash came from."""

import re

from support.plain_model import completion, serve

import dejarun
from dejarun._analysis.timeline.failures import fatal_step

AGENT = """
import net, sqlite3, urllib.error
db = sqlite3.connect(":memory:")
db.execute("create table log(n)")
for n in range(200):
    db.execute("insert into log values (?)" if n % 2 else "select ?", (n,))
try:
    net.post("/status/503", {})
except urllib.error.HTTPError:
    pass
def refund():
    return net.post("/status/404", {})
net.chat("Refund A1.", "refund")
try:
    refund()
except Exception as error:
    raise LookupError("no such order") from error
"""


def test_bookkeeping_is_folded_and_a_crash_is_traced(project, world):
    serve(project, world, lambda body: completion(refund={}))
    assert project.record(AGENT).code == 1
    text = project.dejarun("show", project.tape).stdout
    assert "1 to 201: 201 db steps, 101 writes" in text and len(text.splitlines()) < 30
    assert re.findall(r"(?m)^ (\d+) +(\w+)", text.partition("What was done")[0]) == [
        ("202", "http"),
        ("203", "model"),
        ("204", "tool"),
        ("205", "http"),
    ]
    assert "> agent.py:16 in <module>" in text
    assert fatal_step(dejarun.open(project.tape)).n == 204
    assert [step["n"] for step in project.show("--only", "model,tool")["steps"]] == [203, 204]
    assert (
        project.dejarun("show", project.tape, "--all").stdout.partition("What was done")[0].count("insert into log")
        == 100
    )
    refused = project.dejarun("show", project.tape, "--only", "modle")
    assert refused.code != 0 and "'modle' is no kind of step" in refused.stderr
    assert project.replay().report["verdict"] == "reproduced"


def test_a_crash_on_a_bad_status_is_at_that_call_and_not_at_the_clean_up(project, world):
    project.record("""
        import contextlib, os, urllib.request
        def get(status):
            urllib.request.urlopen(f"{os.environ['WORLD_URL']}/status/{status}").read()
        with contextlib.suppress(OSError):
            get(404)
        try:
            get(404)
        finally:
            get(200)
    """)
    assert fatal_step(dejarun.open(project.tape)).n == 2
