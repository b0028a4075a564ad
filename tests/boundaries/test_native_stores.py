"""Embedded stores replay from the tape's copies, after their files have changed or gone."""

import shutil
import tempfile
from pathlib import Path

import pytest

from dejarun._redaction.redactor import Redactor
from dejarun._settings import Settings
from dejarun._tape import reader
from dejarun._tape.records import NATIVE_FILES, Fact
from dejarun._tape.writer import Writer

# Each opens the store in `folder`, and defines `add(text)` and `texts()`.
STORES = {
    "duckdb": """
db = duckdb.connect(folder + "/notes.duckdb")
db.sql("create table if not exists notes(text varchar)")
def add(text): db.execute("insert into notes values (?)", [text])
def texts(): return [text for text, in db.sql("from notes").fetchall()]
""",
    "chromadb": """
notes = chromadb.PersistentClient(folder).get_or_create_collection("notes", embedding_function=None)
def add(text): notes.add(ids=[text], documents=[text], embeddings=[[len(text), 1.0]])
def texts(): return notes.query(query_embeddings=[[1.0, 1.0]], n_results=9)["documents"][0]
""",
    "tantivy": """
index = tantivy.Index(tantivy.SchemaBuilder().add_text_field("text", stored=True).build(), folder)
def add(text):
    writer = index.writer(num_threads=1)
    writer.add_document(tantivy.Document(text=text))
    writer.commit()
    writer.wait_merging_threads()
def texts():
    index.reload()
    searcher = index.searcher()
    return [searcher.doc(at)["text"][0] for _, at in searcher.search(tantivy.Query.all_query()).hits]
""",
}


def program(project, library, rest):
    pytest.importorskip(library)
    return f"import dejarun, os, {library}\nfolder = {str(project.outside)!r}\n{STORES[library]}{rest}"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def reading(path):
    return f"import io\nprint(io.FileIO({str(path)!r}).read())\n"


@pytest.mark.frameworks
@pytest.mark.parametrize("library", STORES)
def test_a_store_replays_after_it_has_changed_and_after_it_has_gone(project, library):
    assert project.python(program(project, library, "add('first')")).code == 0
    rest = (
        "@dejarun.tool\ndef save(text):\n add(text)\n return len(texts())\nprint(texts(), save('new'), sorted(texts()))"
    )
    recorded = project.record(program(project, library, rest))
    assert recorded.stdout == "['first'] 2 ['first', 'new']\n" and "Not captured" not in recorded.stderr
    for _ in ("changed", "gone"):
        before, replayed = contents(project.outside), project.replay()
        assert (replayed.stdout, replayed.report["verdict"]) == (recorded.stdout, "reproduced"), replayed.stderr
        assert contents(project.outside) == before
        shutil.rmtree(project.outside, ignore_errors=True)


@pytest.mark.frameworks
def test_a_tools_result_stands_in_where_the_store_makes_another_unless_the_code_was_edited(project):
    rest = "@dejarun.tool\ndef save():\n add('a')\n return db.sql('select random()').fetchall()\n"
    source = program(project, "duckdb", rest + "print(save(), texts())")
    recorded, replayed = project.record(source), project.replay()
    assert (replayed.stdout, replayed.report["verdict"]) == (recorded.stdout, "drifted"), replayed.stderr
    project.write("agent.py", source.replace("random()", "2"))
    assert project.replay().code == 123


def test_native_code_sees_each_version_of_a_file_that_python_writes(roundtrip):
    recorded, _ = roundtrip("""
        import io, os, shutil
        for n in range(3):
            os.makedirs("out/deep")
            with open("out/deep/n.txt", "w") as file:
                file.write(str(n))
            print(io.FileIO("out/deep/n.txt").read())
            shutil.rmtree("out")
    """)
    assert recorded.stdout == "b'0'\nb'1'\nb'2'\n"


def test_a_fork_stops_where_native_code_would_read_what_the_recording_wrote(project):
    source = """
        import io, pathlib
        pathlib.Path("n.txt").write_text(input() + "\\n")
        print(io.FileIO("n.txt").read())
    """
    assert project.record(source, stdin="old\n").stdout.startswith("b'old")
    fork = project.replay("--set", "1=new")
    assert (fork.code, fork.stdout) == (123, "") and "n.txt" in fork.stderr


def test_a_store_in_shared_memory_is_state_too(project):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        (store := Path(file.name)).write_text("approve")
        recorded = project.record(reading(store) + f"io.FileIO({file.name!r}, 'w').write(b'used')")
        store.write_text("deny")
        assert (project.replay().stdout, recorded.stdout, store.read_text()) == ("b'approve'\n", "b'approve'\n", "deny")


def test_a_new_read_is_a_divergence_though_its_error_is_swallowed(project):
    (limit := project.outside / "limit").write_text("approve")
    project.record("import io")
    project.write("agent.py", f"import contextlib, io\nwith contextlib.suppress(OSError): io.FileIO({str(limit)!r})")
    replayed = project.replay()
    assert replayed.code == 123 and f"Refused: an attempt to read {limit}" in replayed.stderr


def test_an_edit_of_a_project_file_that_native_code_reads_is_not_a_match(project):
    project.write("limit.txt", "approve")
    project.record(reading("limit.txt"))
    project.write("limit.txt", "deny")
    replayed = project.replay()
    assert replayed.report["verdict"] == "drifted" and "limit.txt has changed" in replayed.stderr


def test_a_file_beyond_the_cap_is_reported_and_never_passes_for_reproduced(project):
    (large := project.outside / "large").write_bytes(b"x" * 2000)
    recorded = project.record(reading(large), env={"DEJARUN_MAX_NATIVE_MB": "0.001"})
    assert "does not fit within `max_native_mb`" in recorded.stderr
    assert project.replay().report["verdict"] == "drifted"
    large.write_bytes(b"y")
    assert project.replay().code == 123


def test_a_tape_that_was_not_watched_replays_from_the_disk_and_says_so(project):
    (limit := project.outside / "limit").write_text("approve")
    recorded = project.record(reading(limit), env={"DEJARUN_MAX_NATIVE_MB": "0"})
    replayed = project.replay()
    assert (replayed.stdout, replayed.report["verdict"]) == (recorded.stdout, "drifted")
    assert f"native code read {limit} from the disk" in replayed.stderr


def test_a_copy_holds_no_key(project):
    key = project.keys["OPENAI_API_KEY"].encode()
    (store := project.outside / "store").write_bytes(b"\0\x07" + key + b"\x07end")
    recorded = project.record(f"import io\nprint(io.FileIO({str(store)!r}).read()[-3:])")
    [copy] = reader.read(project.tape).facts[NATIVE_FILES].values()
    [(_, data)] = copy["content"]
    assert key not in data and b"REDACTED" in data and "holds a secret" in recorded.stderr
    assert project.replay().stdout == "b'end'\n"


def test_a_requests_tape_holds_no_copy(project):
    (limit := project.outside / "limit").write_text("every customer's data")
    project.write("agent.py", f"import io\ndef handle(): return len(io.FileIO({str(limit)!r}).read())\nhandle()")
    done = project.dejarun("record", "--each", "agent:handle", "--", "python", "agent.py")
    [tape] = (project.path / ".dejarun").rglob("*.tape")
    assert done.code == 0 and NATIVE_FILES not in reader.read(tape).facts
    assert "native code read" in project.dejarun("replay", tape).stderr


def test_no_path_on_a_tape_leads_out_of_the_replays_folder(project):
    (limit := project.outside / "limit").write_text("kept")
    project.record(reading(limit) + f"io.FileIO({str(project.path / 'out' / 'limit')!r}, 'w')")
    file = {"era": 0, "kind": "file", "size": 1, "modified": 0, "mode": 0o644, "content": [[0, b"!"]]}
    entries = [
        file | {"path": "../" * 20 + f"{project.outside}/new"},
        {"era": 0, "kind": "link", "path": "out", "target": str(project.outside)},
        file | {"path": "out/other"},
    ]
    recording = reader.read(project.tape)
    writer = Writer.create(project.tape, recording.header, Redactor(Settings()))
    for record in [*(Fact(NATIVE_FILES, str(n), entry) for n, entry in enumerate(entries)), *recording.records]:
        writer.append(record._replace(request=recording.request(record)) if hasattr(record, "request") else record)
    writer.close()
    assert project.replay().stdout == "b'kept'\n"
    assert contents(project.outside) == {limit: b"kept"}
