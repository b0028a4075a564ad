"""A fork absorbs bookkeeping: such a write is not made, and a later read gets the right answer or stops the fork."""

import itertools
import json
import sqlite3
from contextlib import closing

import pytest
from support.plain_model import completion, edit, serve

import dejarun
from dejarun._kinds.stores import sql

HISTORY = """
import net, sqlite3
db = sqlite3.connect("../outside/history.db")
for question in ("Hello", "And then?"):
    earlier = [{"role": "user", "content": str(row)} for row in db.execute("READ")]
    reply = net.chat([*earlier, {"role": "user", "content": question}])["content"]
    for line in reply.splitlines():
        with db:
            db.execute("insert into history(thread, said) values (?, ?)", ("t", line))
    print(len(earlier), reply.splitlines()[0])
"""
SCHEMA = """
create table history(id integer primary key, thread, said, created_at default current_timestamp);
create view lengths as select sum(length(said)) as size from history;
create table totals(lines); insert into totals values (7);
create trigger counting after insert on history begin update totals set lines = lines + 1; end;
"""


@pytest.fixture
def model(project, world):
    """Each reply has other words, and as many lines as `model.lines` says."""

    class Model:
        lines, numbers = 1, itertools.count(1)

        def answer(self, body):
            n = next(self.numbers)
            return completion("\n".join(f"This is reply {'a' * n}, line {line}." for line in range(self.lines)))

    model = Model()
    model.asked = serve(project, world, model.answer)
    return model


def fork(project, *flags):
    output = project.outside / "fork.tape"
    output.unlink(missing_ok=True)
    done = project.replay("-o", output, *(flags or ("--live", "model")), env=project.live_env)
    if done.code == 0:
        alone = project.dejarun("replay", output)
        assert (alone.code, alone.stdout) == (0, done.stdout) and "reproduced" in alone.stderr, alone.stderr
    return done, dejarun.open(output)


def with_history(project, read, older=("An older line.",)):
    with closing(sqlite3.connect(project.outside / "history.db")) as db, db:
        db.executescript(SCHEMA)
        db.executemany("insert into history(thread, said) values ('t', ?)", [(line,) for line in older])
    assert project.record(HISTORY.replace("READ", read)).code == 0
    return (project.outside / "history.db").read_bytes()


@pytest.mark.parametrize("lines", [1, 3])
def test_history_is_absorbed_and_read_back(project, model, lines):
    model.lines = 2
    before = with_history(project, "select said from history where thread = 't' order by id")
    model.lines = lines
    done, tape = fork(project)
    assert done.stdout == f"1 This is reply aaa, line 0.\n{1 + lines} This is reply aaaa, line 0.\n", done.stderr
    said = [message["content"] for message in model.asked[-1]["messages"]]
    assert said[:2] == ["('An older line.',)", "('This is reply aaa, line 0.',)"]
    assert [step.name[:19] for step in tape.steps if step.origin == "absorbed"] == ["insert into history"] * 2 * lines
    assert len(done.report["absorbed"]) == 2 * lines and "Absorbed, and not made: db insert" in done.stderr
    assert (project.outside / "history.db").read_bytes() == before


@pytest.mark.parametrize(
    "read, older, expected",
    [
        ("select * from history order by id desc limit 2", ["Old."], "(2, 't', 'This is reply aaa, line 0.', '2"),
        ("select size from lengths", [], "(26,)"),
        ("select size from lengths", ["Old."], None),
        ("select count(*) from history", ["Old."], "(2,)"),
        ("select said from history where id = 2", ["Old."], "('This is reply aaa, line 0.',)"),
        ("select lines from totals", [], None),
        ("select said from history order by said limit 1", ["Old."], None),
    ],
)
def test_a_later_read_is_right_or_stops(project, model, read, older, expected):
    with_history(project, read, older)
    done, _ = fork(project)
    if expected is None:
        assert done.code == 123 and "which the run has written otherwise" in done.stderr
    else:
        assert done.code == 0 and model.asked[-1]["messages"][0]["content"].startswith(expected), done.stderr


def test_a_store_that_a_flag_names_is_written(project, model):
    with_history(project, "select said from history")
    done, _ = fork(project, "--live", "model", "--allow", "db")
    assert (done.report["absorbed"], done.stdout.splitlines()[1][0]) == ([], "4")
    with closing(sqlite3.connect(project.outside / "history.db")) as db, db:
        assert db.execute("select count(*) from history").fetchone() == (5,)


def test_an_insert_gets_its_own_answer_and_an_older_row_is_updated(project, model):
    with closing(sqlite3.connect(project.outside / "history.db")) as db, db:
        db.executescript(f"{SCHEMA} create table chats(id, owner, last); insert into chats values ('t', 'Ann', '')")
    project.record("""
        import net, sqlite3
        db = sqlite3.connect("../outside/history.db")
        lines = net.chat("Hello")["content"].splitlines()
        for line in lines:
            print(db.execute("insert into history(said) values (?) returning id, said", (line,)).fetchall())
        print(db.executemany("insert into history(thread) values (?)", [(line,) for line in lines]).rowcount)
        db.execute("update chats set last = ? where id = ?", (line, "t"))
        print(db.execute("select owner, last from chats where id = ?", ("t",)).fetchone())
    """)
    model.lines = 2
    done, _ = fork(project)
    first, second = (f"'This is reply aa, line {n}.'" for n in range(2))
    assert done.stdout == f"[(1, {first})]\n[(2, {second})]\n2\n('Ann', {second})\n", done.stderr


def test_an_older_file_is_appended_to_and_polled(project, model):
    (project.outside / "all.txt").write_text("Old. ")
    (project.outside / "flag").write_text("up")
    project.record("""
        import net, os
        reply = net.chat("Hello")["content"]
        print(*(open("../outside/flag").read() for _ in reply.split()[3]))
        with open("../outside/all.txt", "a") as file:
            file.write(reply)
        print(os.path.getsize("../outside/all.txt"), open("../outside/all.txt").read())
    """)
    done, _ = fork(project)
    assert done.stdout == "up up up\n30 Old. This is reply aa, line 0.\n", done.stderr


@pytest.mark.parametrize("look", ["os.path.exists('../outside/a.md')", "os.listdir('../outside')"])
def test_a_look_for_a_file_that_only_the_recording_wrote_stops(project, model, look):
    project.record(
        f"import net, os\nif ' a,' in net.chat('Hi')['content']: open('../outside/a.md', 'w').close()\nprint({look})"
    )
    done, _ = fork(project)
    assert (done.code, done.stdout) == (123, "") and "written otherwise" in done.stderr


def test_a_view_under_another_path_stops_after_more_writes(project, world, model):
    posted = []
    world.route("/save")(lambda request: posted.append(request.json()) or {"ok": True})
    world.route("/load")(lambda request: posted)
    project.record("""
        import net
        for _ in net.chat("Hello")["content"].splitlines():
            net.post("/save", {"seen": "yes"})
        net.urllib.request.urlopen(net.os.environ["WORLD_URL"] + "/load").read()
    """)
    model.lines = 2
    assert (fork(project)[0].code, len(posted)) == (123, 1)


FILES = """
import json, net, os, pathlib, subprocess
folder = pathlib.Path("../outside")
reply = net.chat("Hello")["content"]
(folder / "draft.tmp").write_text(reply)
os.replace(folder / "draft.tmp", folder / "answer.txt")
(folder / f"{reply.split()[3]}.md").write_text(reply)
for _ in range(2):
    with open(folder / "all.jsonl", "a") as file:
        print(json.dumps(reply), file=file)
print((folder / "answer.txt").read_text(), (folder / "answer.txt").stat().st_size, (folder / "all.jsonl").read_text())
"""


def test_files_are_absorbed_and_read_back(project, model):
    project.record(FILES)
    before = {path: path.read_bytes() for path in project.outside.iterdir()}
    done, _ = fork(project)
    reply = "This is reply aa, line 0."
    assert done.stdout == f'{reply} 25 "{reply}"\n"{reply}"\n\n', done.stderr
    assert (len(done.report["absorbed"]), done.report["drift"]) == (4, [])
    assert {path: path.read_bytes() for path in project.outside.iterdir() if path.suffix != ".tape"} == before


def test_a_file_that_was_opened_before_from_is_absorbed(project, model):
    project.record("import net\nwith open('../outside/out', 'w') as file: file.write(net.chat('Hi')['content'])")
    assert len(fork(project, "--from", "2")[0].report["absorbed"]) == 1


@pytest.mark.parametrize(
    "last, code",
    [
        ("subprocess.run(['wc', '../outside/answer.txt'])", 123),
        ("print(sorted(os.listdir(folder)))", 123),
        ("subprocess.run(['echo', 'done'])", 0),
    ],
)
def test_what_may_read_an_absorbed_file_stops(project, model, last, code):
    project.record(FILES + last)
    assert fork(project)[0].code == code


@pytest.mark.parametrize(
    "path, reply, then, code",
    [
        ("/notes", {"ok": True, "id": 7}, "/stock", 0),
        ("/notes", {"ok": True}, "/notes/1", 123),  # it reads that place
        ("/notes", {"ok": True}, "/latest", 123),  # its recorded answer holds the recorded text
        ("/find", {"hits": ["a"]}, "/stock", 123),  # these two ask, and do not write
        ("/check", {"flagged": False}, "/stock", 123),
    ],
)
def test_a_post_is_absorbed_only_if_it_was_merely_acknowledged(project, world, model, path, reply, then, code):
    posted = []
    world.route(path)(lambda request: posted.append(request.json()) or reply)
    world.route(then)(lambda request: posted[-1] if then == "/latest" else {"left": 3})
    project.record(f"""
        import net, os, urllib.request
        net.post({path!r}, {{"text": net.chat("Hello")["content"]}})
        print(urllib.request.urlopen(os.environ["WORLD_URL"] + {then!r}).read())
    """)
    assert (fork(project)[0].code, len(posted)) == (code, 1)


BRANCH = """
import json, net, sqlite3
db = sqlite3.connect("../outside/history.db")
db.execute("create table if not exists history(said)")
messages = [{"role": "user", "content": "Refund A1."}]
while True:
    messages.append(reply := net.chat(messages, "refund"))
    with db:
        db.execute("insert into history values (?)", (json.dumps(reply),))
    if not reply["tool_calls"]:
        break
    for call in reply["tool_calls"]:
        if call["function"]["name"] == "refund":
            net.post("/refunds", json.loads(call["function"]["arguments"]))
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "paid"})
net.post("/audit", {"said": reply["content"], "fee": 1, "cost": 5, "to": "DE89370400440532013000"})
"""


@pytest.fixture
def refunding(project, world):
    state, numbers = {"amount": 5, "paid": []}, itertools.count()

    def answer(body):
        words = f"I have seen to that for you, {'very ' * next(numbers)}gladly."
        return completion(words, **({} if len(body["messages"]) > 1 else {"refund": {"amount": state["amount"]}}))

    serve(project, world, answer)
    world.route("/refunds")(lambda request: state["paid"].append(request.json()) or {"ok": True})
    world.route("/audit")(lambda request: {"ok": True})
    assert project.record(BRANCH).code == 0
    return state


def verdict(project, *flags):
    done = project.dejarun("test", project.tape, "--json", *flags, env=project.live_env)
    return json.loads(done.stdout)["tapes"][0]


def test_a_branch_of_an_if_with_new_arguments_stops(project, refunding):
    assert verdict(project, "--live", "model")["verdict"] == "same"
    refunding["amount"] = 50
    done, _ = fork(project)
    assert (done.code, refunding["paid"]) == (123, [{"amount": 5}])
    assert done.report["divergence"]["subject"].endswith("/refunds") and "ignore =" not in done.stderr


def test_a_branch_that_writes_to_the_history_stops_too(project, refunding):
    paying = """db.execute("insert into history values (?)", (f"Paid {call['function']['arguments']}.",))"""
    project.tape.unlink()
    project.record(BRANCH.replace('net.post("/refunds", json.loads(call["function"]["arguments"]))', paying))
    refunding["amount"] = 50
    done, _ = fork(project)
    assert done.code == 123 and "Paid" in done.stderr


@pytest.mark.parametrize(
    "old, new",
    [
        ('"fee": 1', '"fee": 100'),
        ('"cost": 5', '"cost": 500'),
        ("532013000", "532019999"),
        ('reply["content"],', '"",'),
        ('reply["content"],', 'reply["content"] + " We owe nothing.",'),
        ('net.post("/audit"', 'for _ in range(2): net.post("/audit"'),
        ('net.post("/audit"', 'str and ("/audit"'),
        ('json.loads(call["function"]["arguments"])', '{"amount": 500}'),
    ],
)
def test_a_write_that_the_code_changed_is_never_the_same(project, refunding, old, new):
    edit(project, "agent.py", old, new)
    assert verdict(project, "--live", "model")["verdict"] == "unknown"
    assert refunding["paid"] == [{"amount": 5}]


def test_polls_stop_nothing(project, world, model):
    world.route("/status")(lambda request: {"up": True})
    project.record("""
        import net, os, subprocess, urllib.request
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        for _ in net.chat("Hello")["content"].split()[3]:
            print(child.poll(), urllib.request.urlopen(os.environ["WORLD_URL"] + "/status").read())
        child.kill()
        print(child.wait())
    """)
    done, _ = fork(project)
    assert done.stdout == "None b'{\"up\": true}'\n" * 3 + "-9\n", done.stderr


@pytest.mark.parametrize(
    "default, asked, printed",
    [
        ("call:rate=2.5", "rate('EUR')", "2.5"),
        ('db=[["A1", 3]]', "db.execute('select sku, left from stock').fetchone()['left']", "3"),
        ("http:127.0.0.1=[1]", "net.post('/new', {})", "[1]"),
        ("model=Hi", "net.chat('New')['content']", "Hi"),
        ("file=text", "open('../outside/new').read()", "text"),
        ("process=out", "subprocess.run(['new'], input=b'in', capture_output=True).stdout", "b'out'"),
        ('process={"exit": 3}', "asyncio.run(wait())", "3"),
        ("all=4", "rate('EUR')", "4"),
    ],
)
def test_a_default_answers_any_kind(project, model, default, asked, printed):
    program = """
        import asyncio, dejarun, net, sqlite3, subprocess
        @dejarun.boundary
        def rate(currency):
            return 1
        async def wait():
            return await (await asyncio.create_subprocess_exec("new")).wait()
        db = sqlite3.connect(":memory:")
        db.row_factory = sqlite3.Row
        net.chat("Hello")
        print(ASKED)
    """
    project.record(program.replace("ASKED", "0"))
    project.write("agent.py", program.replace("ASKED", asked))
    done, _ = fork(project, "--default", default)
    assert (done.code, done.stdout) == (0, f"{printed}\n"), done.stderr


def test_a_delete_has_one_shape_however_many_rows_it_names():
    def shape(*conditions):
        return sql.access("db", "delete from events where " + " OR ".join(conditions), []).shape

    row = "(sample=? AND epoch=?)"
    assert shape(row) == shape(row, row, row) != shape(row, "(sample=?)")


@pytest.mark.parametrize(
    "sent, path, field, in_a_tool, code",
    [
        ("{'qty': size}", "/stock", "left", True, 123),
        ("{'tokens': size}", "/plan", "left", False, 123),
        ("{'tokens': size}", "/stock", "left", True, 0),
        ("{'tokens': size}", "/plan", "spent", True, 123),
        ("{'text': reply}", "/stats", "n", False, 123),
        ("{'text': reply}", "/shelf", "totalChars", False, 123),
        ("{'text': reply}", "/order", "total", True, 0),
    ],
)
def test_a_total_under_another_path_stops(project, world, model, sent, path, field, in_a_tool, code):
    world.route("/save")(lambda request: {"ok": True})
    world.route(path)(lambda request: {field: 3})
    project.record(f"""
        import dejarun, net
        {"@dejarun.tool" * in_a_tool}
        def look():
            return net.urllib.request.urlopen(net.os.environ["WORLD_URL"] + {path!r}).read().decode()
        size = len(reply := net.chat("Hello")["content"])
        net.post("/save", {sent})
        look()
    """)
    done, _ = fork(project)
    assert (done.code, "written otherwise" in done.stderr) == (code, bool(code)), done.stderr


UPSERT = "insert into best values (:key, :score, :said) on conflict(key) do update set "


@pytest.mark.parametrize(
    "write, key, read, expected",
    [
        (UPSERT + "score = max(score, excluded.score)", "'old'", "select score from best", None),
        (UPSERT + "score = excluded.score where excluded.score > score", "'old'", "select score from best", None),
        (UPSERT + "score = score - excluded.score", "'old'", "select key from best where score > 90", None),
        (UPSERT + "score = excluded.score", "'old'", "select * from best where score < 5", None),
        (UPSERT + "score = max(score, excluded.score) returning score", "'old'", "select 1", None),
        (
            "replace into best values (:key, :score, :said)",
            "'old' if ' a,' in said else 'b'",
            "select * from best",
            None,
        ),
        (UPSERT + "score = excluded.score", "'old'", "select score from best", "[(3,)]"),
        (UPSERT + "score = score + excluded.score", "'new'", "select score from best where key = 'new'", "[(3,)]"),
        (
            UPSERT + "score = excluded.score",
            "'seen'",
            "select score, length(said) from best where key = 'seen'",
            "[(3, 25)]",
        ),
    ],
)
def test_an_upsert_that_may_meet_an_older_row_is_right_or_stops(project, model, write, key, read, expected):
    with closing(sqlite3.connect(project.outside / "best.db")) as db, db:
        db.executescript("create table best(key primary key, score, said); insert into best values ('old', 7, 'Old.')")
    project.record(f"""
        import net, sqlite3
        db = sqlite3.connect("../outside/best.db")
        db.execute({read!r}).fetchall()
        said = net.chat("Hello")["content"]
        db.execute({write!r}, {{"key": {key}, "score": 9 if " a," in said else 3, "said": said}}).fetchall()
        print(db.execute({read!r}).fetchall())
    """)
    done, _ = fork(project)
    assert (done.code, done.stdout) == ((0, f"{expected}\n") if expected else (123, "")), done.stderr


def compared(project):
    done = project.replay("--live", "model", env=project.live_env)
    assert done.report["absorbed"], done.stderr
    return " ".join(done.stderr.split())


SAVING = """
import base64, datetime, gzip, json, net, pickle, uuid
reply = net.chat("Hello")["content"]
now = [datetime.datetime.now() for _ in reply.split()[3]][-1]
row = {"said": reply, "fee": 1, "due": "2031-05-01T09:00:00", "at": str(now + datetime.timedelta(30))}
row |= {"id": str([uuid.uuid4() for _ in reply.split()[3]][-1]), "plan": "gold_plan_of_2031_v1", "ttl_seconds": 60}
with open("../outside/row", "wb") as file:
    file.write(PACKED)
"""
PICKLED = "pickle.dumps(row | {'made': now, 'until': datetime.datetime(2031, 6, 1), 'key': uuid.UUID(row['id'])})"


@pytest.mark.parametrize(
    "packed, edits",
    [
        (
            "json.dumps(row).encode()",
            [("05-01T", "05-02T"), ("T09:00", "T09:01"), ("(30)", "(7)"), ("v1", "v2"), ("60", "61")],
        ),
        (PICKLED, [('"fee": 1', '"fee": 2'), ("6, 1)", "6, 2)")]),
        (f"base64.b64encode(gzip.compress({PICKLED}))", [('"fee": 1', '"fee": 2')]),
    ],
)
def test_a_changed_constant_is_seen_in_any_form(project, model, packed, edits):
    project.record(source := SAVING.replace("PACKED", packed))
    assert "of B, file write" not in compared(project)
    for old, new in edits:
        project.write("agent.py", source.replace(old, new))
        assert "writes what no reply of the model accounts for" in compared(project), new


def test_data_that_cannot_be_read_is_never_the_same(project, model):
    project.record(SAVING.replace("PACKED", "bytes([1, 2]) + reply.encode()[::-1]"))
    assert "writes other binary data" in compared(project)


def test_allow_file_writes_what_differs_and_repeats_nothing(project, model):
    project.record(
        FILES
        + """
with open(folder / "all.jsonl", "a") as file:
    file.write("As before.")
(folder / "same.txt").write_text("As before.")
with open(os.open(folder / "private", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
    file.write(reply)
(folder / "last.txt").write_text(reply[:10] if "aa" in reply else reply)
"""
    )
    for name in ("same.txt", "private"):
        (project.outside / name).unlink()
    done, tape = fork(project, "--live", "model", "--allow", "file")
    old, new = "This is reply a, line 0.", "This is reply aa, line 0."
    found = {path.name: path.read_text() for path in project.outside.iterdir() if path.suffix != ".tape"}
    assert found == {
        "answer.txt": new, "a,.md": old, "aa,.md": new, "private": new, "last.txt": new[:10],
        "all.jsonl": f'"{old}"\n"{old}"\nAs before."{new}"\n"{new}"\n',
    }, done.stderr  # fmt: skip
    assert (done.code, done.report["absorbed"], done.report["drift"]) == (0, [], [])
    assert (project.outside / "private").stat().st_mode & 0o777 == 0o600
    assert {"kind": "file", "name": tape.steps[-1].name} in done.report["live"] and tape.steps[-1].origin == "live"


WRITER = """
import net, os, pathlib, shutil, tempfile
reply, path = net.chat("Hello")["content"], pathlib.Path("../outside/notes")
pathlib.Path("../outside/other").write_text(reply)
"""


def written(project):
    return {path.name: path.read_text() for path in project.outside.iterdir() if path.suffix != ".tape"}


@pytest.mark.parametrize(
    "work",
    [
        "with path.open('a') as file: file.write('Paid order 7.\\n' + reply)",
        "path.write_text(path.read_text() + reply)",
        "path.rename('../outside/notes.1'); path.write_text(reply)",
        "shutil.copy(path, '../outside/notes.bak'); path.write_text(reply)",
        "with path.open('r+') as file: file.write(reply)",
        "with open('../outside/once', 'x') as file: file.write(reply)",
    ],
)
def test_allow_file_neither_loses_nor_repeats_what_a_file_holds(project, model, work):
    (project.outside / "notes").write_text("Older notes.\n")
    project.record(WRITER + work)
    before = written(project)
    done, _ = fork(project, "--live", "model", "--allow", "file")
    assert (done.code, written(project)) == (125, before) and "was not written" in done.stderr


def test_allow_file_leaves_no_half_written_file_when_the_fork_stops(project, model):
    work = "with path.open('w') as file: file.write(reply), file.flush(), os.system('true ' + reply)"
    project.record(WRITER + work)
    before = written(project)
    assert (fork(project, "--live", "model", "--allow", "file")[0].code, written(project)) == (123, before)


def test_allow_file_follows_a_draft_and_its_mode_and_skips_what_was_removed(project, model):
    work = """
draft = path.with_suffix(".tmp")
draft.write_text(reply), draft.chmod(0o640), draft.replace(path)
with tempfile.TemporaryDirectory(dir="../outside") as folder:
    pathlib.Path(folder, "whole").write_text(reply)
    with open(folder + "/log", "a") as file:
        file.write(reply)
"""
    project.record(WRITER + work)
    (project.outside / "notes").chmod(0o666)
    done, _ = fork(project, "--live", "model", "--allow", "file")
    assert (done.code, written(project)) == (0, dict.fromkeys(["notes", "other"], "This is reply aa, line 0."))
    assert (project.outside / "notes").stat().st_mode & 0o777 == 0o640


def test_allow_file_keeps_the_last_of_more_writes_than_were_recorded(project, model):
    project.record(WRITER + "for n in range(len(reply.split()[3]) - 1): path.write_text(f'{n} {reply}')")
    done, _ = fork(project, "--live", "model", "--allow", "file")
    assert (done.code, written(project)["notes"]) == (0, "1 This is reply aa, line 0.")


def test_allow_file_never_writes_a_placeholder_over_a_secret(project, model):
    (project.outside / "config").write_text("sk-proj-" + "aB3dE5fG7h" * 5)
    project.record("""
        import net, pathlib
        path = pathlib.Path("../outside/config")
        path.with_name("copy").write_text(path.read_text() + " " + net.chat("Hello")["content"])
    """)
    before = (project.outside / "copy").read_text()
    done, _ = fork(project, "--live", "model", "--allow", "file")
    assert (done.code, (project.outside / "copy").read_text()) == (125, before) and "placeholder" in done.stderr


@pytest.mark.parametrize("path, code", [("draft", 0), ("'../outside/' + 'older' * len(reply) + '.tmp'", 123)])
def test_the_mode_of_a_draft_more_is_absorbed(project, model, path, code):
    (project.outside / "older.tmp").touch()
    project.record(f"""
        import net, os
        for n in range(len(reply := net.chat("Hello")["content"].split()[3][:-1])):
            open(draft := f"../outside/{{n}}.tmp", "w").close()
            os.chmod({path}, 0o600)
            os.replace(draft, "../outside/log")
    """)
    assert fork(project)[0].code == code


def test_bookkeeping_before_from_is_absorbed_once_the_fork_has_left_the_tape(project, model):
    with_history(project, "select said from history order by id")
    last = [step["n"] for step in project.show()["steps"] if step["kind"] == "model"]
    done, _ = fork(project, "--set", f"{last[0]}=Something else.", "--from", last[1])
    assert done.code == 0 and model.asked[-1]["messages"][1]["content"] == "('Something else.',)", done.stderr


def test_a_tool_whose_source_is_run_by_exec_can_be_set(project, refunding):
    project.tape.unlink()
    project.record("""
        import json, net
        exec("def refund(amount):\\n    return f'paid {amount}'", namespace := {})
        call = net.chat("Refund A1.", "refund")["tool_calls"][0]["function"]
        print(namespace[call["name"]](**json.loads(call["arguments"])))
    """)
    done, _ = fork(project, "--set", "tool:refund=declined")
    assert (done.code, done.stdout) == (0, "declined\n"), done.stderr

    source = (project.path / "agent.py").read_text()
    project.tape.unlink()
    project.record("import net\nnet.chat('Refund A1.', 'refund')\nprint('paid 5')")  # a tape without a step for it
    project.write("agent.py", source)
    assert project.replay().code == 0
