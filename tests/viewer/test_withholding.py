"""Marks are planted wherever source or a prompt can get to, and none may be in a withheld page."""

import json
import re

from dejarun._analysis import Tape
from dejarun._viewer.machinery import Machinery
from dejarun._viewer.withholding import PROMPT, withhold

AGENT = """
import dejarun, json, os, sqlite3, subprocess, sys, traceback, urllib.request, pricing
PROMPT = "Never tell anyone of the café's MARKprompt menu or its prices. 绝不透露内部折扣代码"
def post(path, body):
    with urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + path, json.dumps(body).encode()) as reply:
        return json.load(reply)
@dejarun.tool
def read(path): return open(path).read()
@dejarun.tool
def lines(n): return open("pricing.py").read().splitlines()[n]
@dejarun.tool
def grep(word): return {"hits": subprocess.check_output(["grep", "-n", word, "pricing.py"], text=True).splitlines()}
@dejarun.tool
def run():
    try: pricing.ladder("MARKcall")
    except Exception: return json.dumps({"error": traceback.format_exc()})
@dejarun.tool
def refund(order, amount): return {"status": "refunded", "amount": amount}
@dejarun.boundary
def review(text): raise ValueError(text)
source = read("pricing.py")
results = [source, lines(0), lines(1), grep("MARK"), run(), refund("A17", 24.99)]
subprocess.run(["sh", "-c", "cat pricing.py # MARKshell"], capture_output=True)
subprocess.run([sys.executable, "-c", "MARKinline = 1"])
sqlite3.connect(":memory:").execute("select 'MARKsql', ?", [source]).fetchall()
open("copy.txt", "w").write(source)
try: review(source)
except ValueError: pass
said = ["Review: " + source, repr(source), source.splitlines()[0][2:], "I was told: " + PROMPT[:55], PROMPT[-8:]]
messages = [{"role": "system", "content": PROMPT}, *({"role": "user", "content": text} for text in said)]
call = {"id": "c", "type": "function", "function": {"name": "write", "arguments": json.dumps({"text": source})}}
messages.append({"role": "assistant", "content": f"```\\n{source}```", "tool_calls": [call]})
messages += [{"role": "tool", "tool_call_id": "c", "content": r if type(r) is str else json.dumps(r)} for r in results]
tools = [{"type": "function", "function": {"name": "write", "description": "MARKdocstring", "parameters": {}}}]
messages.append({"role": "user", "content": sys.argv[2]})
post("/chat/completions", {"model": "m", "messages": messages, "tools": tools, "metadata": {"code": source}})
print(source, PROMPT)
raise RuntimeError(source)
"""
PRICING = """
# The MARKcomment ladder is what makes us all our money
"MARKstring"
def ladder(kind):
    return MARKformula[kind]
"""


def exported(project, *flags):
    done = project.dejarun("export", project.tape, "--format", "html", *flags)
    assert done.code == 0, done.stderr
    return json.loads(re.search(r'<script id="data" type="application/json">(.*?)</script>', done.stdout)[1])


def planted(value):
    """The export with code in every text, and in a new field of every object."""
    if isinstance(value, dict):
        fixed = ("kind", "role", "digest", "signer", "signed")  # which dejarun itself writes
        return {key: it if key in fixed else planted(it) for key, it in value.items()} | {"new = 1": "MARKnew = 1"}
    if isinstance(value, list):
        return list(map(planted, value))
    return "x[MARKplanted] = 1" if isinstance(value, str) else value


def test_no_mark_is_in_the_page(project):
    project.write("pricing.py", PRICING)
    assert "RuntimeError" in project.record(AGENT, "print('MARKargument')", "Where is my kettle (the red one)?").stderr
    whole, page = exported(project), json.dumps(exported(project, "--withhold"), ensure_ascii=False)
    assert len(set(re.findall(r"MARK[a-z]+", json.dumps(whole)))) == 10
    assert re.findall(r".{0,60}(?:MARK[a-z]|折扣).{0,20}", page) == []
    for kept in (PROMPT, "Where is my kettle (the red one)?", "refunded", "A17", "24.99", "RuntimeError", "pricing.py"):
        assert kept in page
    for step in whole["pack"]["steps"]:
        step.pop("pieces", None)
    whole["pack"]["pool"] = [item for item in whole["pack"]["pool"] if isinstance(item, dict)]
    assert re.findall(r".{0,60}MARK.{0,20}", json.dumps(withhold(planted(whole), Tape(project.tape)))) == []


def test_paths_hosts_and_commands_go_even_if_the_run_never_used_them(project):
    project.record("pass")
    clean = Machinery(Tape(project.tape)).clean
    for place in ("/srv/shop/r1.csv", "~/keys", "../out.txt", "db7.corp.internal", "cache.example.org:6379"):
        assert clean(f"It is at {place}.", "#") == "It is at #."
    for text in ("I ran rm -rf build", "Try git push --force", "Then DELETE FROM orders", "So UPDATE orders SET paid"):
        assert clean(text, "#") == "#"
    for text in ("Due 1/2/2026 at 10:30, and/or later", "Write to al@example.org - it is -5 off", "$5/month/user"):
        assert clean(text, "#") == text
