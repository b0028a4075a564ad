"""Runs the fenced examples of every chapter of the manual, in their order, in a copy of `docs_project`.

A shell line must exit with 0, or with the number that its comment starts with. A line that cannot be run is in
`NOT_RUN`, and its dejarun command is parsed. A `text` block is output or a diagram.
"""

import json
import re
import shlex
import shutil
import signal
import textwrap
from collections import Counter
from importlib import import_module
from pathlib import Path
from urllib.request import urlopen

import pytest
from support.project import TIME_LIMIT, Project
from support.s3 import S3
from support.service import Service, rows
from support.world import World

from dejarun import _cli
from dejarun._providers import write_reply

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The second-level headings that start a chapter, and its name here. What comes before any has its page's name.
CHAPTERS = {
    "Tools": "tools", "The viewer": "viewer", "Comparing two runs": "diff", "Blame": "blame",
    "Switching models": "switching", "Resampling": "resample", "A suite on a cluster": "cluster", "The store": "store",
    "Model steps and the timeline": "timeline", "Files and databases": "files", "Child processes": "processes",
    "Native code": "native", "Sockets": "sockets", "gRPC, and models over WebSocket": "grpc",
    "PostgreSQL": "postgresql", "Redis": "redis", "Redaction": "redaction",
    "Auditing, signing, sharing and erasing": "audit",
}  # fmt: skip
TESTED_ELSEWHERE = {
    **{("adapters", language): "test_adapters.py" for language in ("python", "sh", "toml")},
    ("tutorial", "sh"): "test_tutorial.py",
    ("debugging", "json"): "test_debugger.py",
}
NOT_RUN = {
    r"^pip install": "needs a package index; .ci/run installs dejarun, and runs the demo",
    r"^scripts/test|^cd viewer": "builds or tests this repository, as .ci/run does",
    r"^examples/local-model/check": "downloads a model",
    r"\bdask (scheduler|worker)|--cluster": "listens on every interface; test_cluster.py has a cluster on loopback",
    r"--debugpy": "waits for an editor, which test_debugger.py plays",
}
TICKET = "Refund order A1 for Alice Smith, alice@example.org, PIN: 730419"
# What a chapter's commands must print, to show that they did what it says.
SAYS = {
    "README": "2 same",
    "examples": "AttributeError",
    "audit": "Erased",
    "blame": "Step 3 doomed the run",
    "capture": "send_receipt",
    "debugging": "(Pdb)",
    "files": "stock.json",
    "import-and-export": "trials-002.tape",
    "postgresql": "[('kettle', 2)]",
    "production": "LookupError",
    "pytest": "test_declined_refund: drift: tool refund",
    "redaction": "PIN: REDA",
    "redis": "visit 2",
    "tools": "lookup(",
}


def chapters():
    """The text of each, by its name."""
    found = {}
    for page in PAGES:
        first, *rest = re.split(rf"(?m)^## ({'|'.join(map(re.escape, CHAPTERS))})$", page.read_text())
        found["examples" if page.parent.name == "examples" else page.stem] = first
        found |= {CHAPTERS[title]: text for title, text in zip(rest[::2], rest[1::2], strict=True)}
    return found


TEXTS = chapters()


def examples(chapter):
    found = re.findall(r"^ *```(\w*).*\n((?:.*\n)*?) *```$", TEXTS[chapter], re.MULTILINE)
    kept = (each for each in found if each[0] != "text" and (chapter, each[0]) not in TESTED_ELSEWHERE)
    return [(language, textwrap.dedent(block)) for language, block in kept]


def serve_model(world, *amounts):
    """Checks the stock, refunds these amounts and from then on 5, and repeats the result."""
    amounts = iter(amounts)

    @world.route("/v1/chat/completions")
    def _(request):
        messages = request.json()["messages"]
        order = {"order": "".join(re.findall(r"order (\w+)", messages[0]["content"])[:1])}
        value = messages[-1]["content"]
        if len(messages) == 1:
            value = {"tool_calls": [{"name": "check_stock", "arguments": order}]}
        elif len(messages) == 3 and json.loads(value).get("left"):
            value = {"tool_calls": [{"name": "refund", "arguments": order | {"amount": next(amounts, 5)}}]}
        return json.loads(write_reply.reply(request.path, request.body, value)[1][0])


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """The project with a good run in its store, and the tape of a crash that has since been fixed."""
    project = Project(tmp_path_factory.mktemp("docs").resolve(), world := World())
    serve_model(world)
    shutil.copytree(ROOT / "tests/docs_project", project.path, dirs_exist_ok=True)
    fixed = (project.path / "shop/__init__.py").read_text()
    project.write("shop/__init__.py", fixed.replace('return "declined"', "raise LookupError(order)"))
    assert project.record("agent.py", "Refund order B2").code == 1
    project.write("shop/__init__.py", fixed)
    project.write("crash.tape", project.tape.read_bytes())
    command = ("python", "agent.py", TICKET)
    assert project.dejarun("record", "--label=user=4821", "--", *command, env=project.live_env).code == 0
    (good,) = project.path.glob(".dejarun/*.tape")
    for name in ("tapes/a1.tape", "before.tape", "after.tape"):
        project.write(name, good.read_bytes())
    interactions = [
        {
            "request": {"method": "POST", "uri": world.url + sent.path, "headers": {}, "body": sent.body.decode()},
            "response": {"status": {"code": 200}, "headers": {}, "body": {"string": json.dumps(world.answer(sent))}},
        }
        for sent in world.requests[-3:]
    ]
    project.write("tests/cassettes/refund.yaml", json.dumps({"version": 1, "interactions": interactions}))
    world.stop(), project.close()
    return project.path


class Reader:
    """Follows one page. `stand_ins` maps the page's addresses and names to the test's own."""

    def __init__(self, request, project, world):
        self.request, self.fixture, self.project, self.world = request, request.getfixturevalue, project, world
        self.env, self.said, self.service = dict(project.live_env), "", None
        self.stand_ins = {"http://127.0.0.1:8080": world.url, "http://localhost:4318": world.url}

    def run(self, line, code=0):
        result = self.project.run("bash", "-o", "pipefail", "-c", line, env=self.env, stdin="continue\n")
        self.said += result.stdout + result.stderr
        assert result.code == code, f"{line}\n{result.stdout}\n{result.stderr}"

    def sh(self, block):
        for line in filter(None, block.splitlines()):
            if any(re.search(pattern, line) for pattern in NOT_RUN):
                continue
            words = line
            for theirs, ours in self.stand_ins.items():
                line, words = line.replace(theirs, ours), words.replace(theirs, "")
            assert not re.search(r"://|localhost|\d+\.\d+\.\d+\.\d+", words), f"no stand-in for the address in: {line}"
            if line.startswith("export "):
                self.env |= dict(word.split("=", 1) for word in shlex.split(line, comments=True)[1:])
            elif line.startswith("dejarun view"):
                self.view(line)
            elif "-- uvicorn" in line:
                self.serve(*shlex.split(line.removesuffix("&"), comments=True), "--port", "{port}")
            else:
                self.run(line, int(code[1]) if (code := re.search(r" # (\d+)\b", line)) else 0)

    def view(self, line):
        viewer = self.project.start(*shlex.split(line, comments=True), env=self.env)
        url = viewer.stdout.readline().decode()
        assert url, viewer.stderr.read()
        with urlopen(url) as page:
            assert page.status == 200
        viewer.send_signal(signal.SIGINT)
        assert viewer.wait(TIME_LIMIT) == 0

    def serve(self, *command):
        self.service = Service(self.project, command, each=None, env=self.env)
        self.stand_ins["localhost:8000"] = f"127.0.0.1:{self.service.port}"
        if "app:app" not in command:  # its page has no client
            known = len(rows(self.project, "--failed"))
            assert self.service.post("/", ticket="T-4821: refund order B2")[0] == 500
            self.service.wait_for(lambda: len(rows(self.project, "--failed")) > known)
            self.service.stop()
            self.stand_ins["20260314-091502-k3f9a2xq"] = rows(self.project, "--failed")[-1]["id"]

    def toml(self, block):
        self.project.write("pyproject.toml", block)
        self.run("dejarun record -- python agent.py && dejarun replay last && dejarun gc")
        self.run("dejarun show last && dejarun show last --step 1")

    def python(self, block):
        if named := re.match(r"# (\w+\.py)\n", block):
            self.project.write(named[1], block)
        elif "def test_" in block:
            tests = self.project.path / "tests/test_shop.py"
            if "tapes/crash.tape" in block:
                self.run("mv ../crash.tape tests/tapes")
            if "tapes/refund.tape" in block:
                self.record_a_request("tests/tapes/refund.tape")
            self.project.write(tests, (tests.read_text() if tests.exists() else "") + block)
            self.run("pytest --dejarun=record tests && pytest tests")
        elif "dejarun.install(" in block:
            self.project.write("main.py", block + "from shop.api import app\n")
            self.serve("uvicorn", "main:app", "--port", "{port}")
        else:
            start = "import dejarun\nfrom shop import handle\nticket = 'Refund order A1'\n"
            self.project.write("example.py", start + block)
            self.run("python example.py")

    def record(self, source, *args):
        assert self.project.record(source, *args).code == 0
        self.project.write("run.tape", self.project.tape.read_bytes())

    def record_a_request(self, name):
        service = Service(self.project, ("uvicorn", "shop.api:app", "--port", "{port}"), each="shop.api:app")
        assert service.post("/", ticket="Refund order A1")[0] == 200
        service.stop()
        self.project.write(name, Path(rows(self.project)[-1]["path"]).read_bytes())

    def prepare_examples(self):
        shutil.copytree(ROOT / "examples", self.project.path / "examples")
        self.stand_ins["postgresql://localhost/shop"] = self.fixture("shop").url
        self.stand_ins["redis://localhost"] = self.fixture("redis_server").url

    def prepare_audit(self):
        self.run("mkdir -p tests && cp -r tapes tests/tapes")

    def prepare_forks(self):
        self.record("agent.py", "Refund order A1")
        serve_model(self.world, 500)
        self.run("dejarun record -- python agent.py")

    prepare_blame = prepare_forks

    def prepare_import_and_export(self):
        chat = [{"role": "user", "content": "Refund it."}, {"role": "assistant", "content": "Done."}]
        self.project.write("trials.json", json.dumps([{"messages": chat}] * 2))
        self.world.route("/v1/traces", lambda request: {"spans": len(request.json()["resourceSpans"])})

    def prepare_postgresql(self):
        self.stand_ins["postgresql://app:password@localhost/shop"] = self.fixture("shop").url
        self.record("""
            import os, psycopg
            with psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as db:
                for _ in range(4):
                    print(db.execute("select name, id from item").fetchall())
        """)

    def prepare_production(self):
        self.run("""sed -i 's/return "declined"/raise LookupError(order)/' shop/__init__.py""")

    def prepare_pytest(self):
        self.env |= {"PYTHONPATH": ".", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "PYTEST_PLUGINS": "dejarun._pytest_plugin"}
        self.run("git init -q && rm -r before.tape after.tape tapes && mv crash.tape ..")

    def prepare_redis(self):
        self.stand_ins["redis://:password@localhost"] = self.fixture("redis_server").url
        self.record("import os, redis\nprint('visit', redis.from_url(os.environ['REDIS_URL']).incr('visits'))")

    def prepare_store(self):
        self.request.addfinalizer((s3 := S3("moto", self.project.outside)).stop)
        self.env |= s3.new_store()
        self.stand_ins["s3://acme-tapes/shop"] = self.env.pop("DEJARUN_STORE")


@pytest.mark.parametrize("chapter", list(filter(examples, TEXTS)))
def test_a_page_works_as_it_says(chapter, template, project, world, request):
    shutil.copytree(template, project.path, dirs_exist_ok=True)
    if chapter != "examples":  # which are real agents, and get the world's own model
        serve_model(world)
    reader = Reader(request, project, world)
    if prepare := getattr(reader, f"prepare_{chapter}".replace("-", "_"), None):
        prepare()
    for language, block in examples(chapter):
        assert language in ("sh", "toml", "python"), f"nothing runs this block:\n{block}"
        getattr(reader, language)(block)
    assert SAYS.get(chapter, "") in reader.said


def test_every_link_and_every_chapter_is_there():
    def anchors(page):
        titles = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text()))
        slugs = Counter(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)
        return {slug + f"-{n}" * bool(n) for slug, count in slugs.items() for n in range(count)}

    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == [] and {*SAYS, *CHAPTERS.values()} <= TEXTS.keys()
    assert [name for name in SAYS if not examples(name)] == []


def test_the_lines_that_are_not_run_exist_and_parse(monkeypatch):
    lines = [line for name in TEXTS for kind, block in examples(name) if kind == "sh" for line in block.splitlines()]
    for name in _cli.COMMANDS:
        monkeypatch.setattr(import_module(f"dejarun._cli.commands.{name}"), "run", lambda args: 0)
    for pattern in NOT_RUN:
        matching = [line for line in lines if re.search(pattern, line)]
        assert matching, pattern
        for command in re.findall(r"(?:^|&& )dejarun (.*)", "\n".join(matching), re.MULTILINE):
            assert _cli.main(shlex.split(command, comments=True)) == 0


@pytest.mark.parametrize("name", _cli.COMMANDS)
def test_the_flags_in_prose_are_real_and_the_reference_has_them_all(name, capsys):
    def flags(pages):
        spans = (span for page in pages for span in re.findall(rf"`dejarun {name} ([^`]*)`", page.read_text()))
        return {flag for span in spans for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", span.partition(" -- ")[0])}

    with pytest.raises(SystemExit):
        _cli.main([name, "--help"])
    options = [
        set(re.findall(r"--?[a-z][\w-]*", line))
        for line in re.findall(r"^  (-.*?)(?:  |$)", capsys.readouterr().out, re.M)
    ]
    changes = set(re.findall(r"`(--[a-z]+)", (ROOT / "docs/forks.md").read_text()))
    assert flags(PAGES) <= set().union(*options)
    assert [each for each in options if each.isdisjoint(flags([ROOT / "docs/reference.md"]) | changes | {"-h"})] == []
