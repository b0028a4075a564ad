import shutil
import sqlite3
import textwrap
from contextlib import closing

import pytest

from dejarun._tape import reader

PRELUDE = "import sqlite3, sys\nDB = sys.argv[1]\n"


@pytest.fixture
def database(project):
    path = project.outside / "shop.db"
    with closing(sqlite3.connect(path)) as db:
        db.executescript("""
            create table item (id integer primary key, name text unique, spot point, data blob);
            insert into item values (1, 'kettle', '1;2', x'00ff'), (2, 'mug', null, null), (3, 'pot', '3;4', null);
        """)
    return path


@pytest.fixture
def on_database(project, database, roundtrip):
    """Round-trips a program; its database is gone for the replay, and must stay so."""

    def run(source, *, as_unrecorded=False):
        source = PRELUDE + textwrap.dedent(source)
        if as_unrecorded:
            plain = project.python(source, shutil.copy(database, project.outside / "copy.db"))

        def remove():
            shutil.rmtree(project.outside)
            project.outside.mkdir()
            project.move()

        recorded, _ = roundtrip(source, database, between=remove)
        assert recorded.code == 0, recorded.stderr
        assert list(project.outside.iterdir()) == []
        assert not as_unrecorded or recorded.stdout == plain.stdout
        return recorded.stdout

    return run


def test_cursors_transactions_and_errors(on_database):
    source = """
        db = sqlite3.dbapi2.connect(DB)
        c = db.execute("select id, name, data from item")
        print(type(db), type(c), c.description, c.fetchone(), c.fetchmany(), list(c), c.fetchall(), c.fetchone())
        c.execute("insert into item (name) values (:name)", {"name": "pan"})
        print(c.lastrowid, c.rowcount, c.description, c.fetchall(), db.in_transaction, db.total_changes)
        db.rollback()
        with db:
            print(c.executemany("insert into item (name) values (?)", ((n,) for n in "ab")).rowcount)
        print(c.execute("delete from item where id > 3 returning id").fetchall(), c.rowcount)
        db.executescript("create table other (x); insert into other values (1.5);")
        print(db.in_transaction, db.execute("pragma table_info(other)").fetchall(), list(db.iterdump()))
        for sql, values in [("insert into item (name) values ('mug')", ()), ("oops", ()), ("select ?", [object()])]:
            try:
                with db:
                    db.execute(sql, values)
            except sqlite3.Error as error:
                print(repr(error), vars(error), db.in_transaction)
        copy = sqlite3.connect(":memory:")
        db.backup(copy)
        print(copy.execute("select * from other").fetchall(), len(copy.serialize()))
        db.close()
        for call in (c.fetchone, db.commit, db.cursor, lambda: sqlite3.connect(DB + "/no/such")):
            try:
                call()
            except sqlite3.Error as error:
                print(repr(error))
    """
    assert "SQLITE_CONSTRAINT_UNIQUE" in on_database(source, as_unrecorded=True)


def test_factories_converters_and_functions(on_database):
    source = """
        class Point:
            def __init__(self, text): self.text = text
            def __repr__(self): return f"Point({self.text})"
        class Logged(sqlite3.Cursor):
            def execute(self, *args):
                print("running"); return super().execute(*args)
        class Mine(sqlite3.Connection):
            def cursor(self): return super().cursor(Logged)
        sqlite3.register_converter("point", Point)
        sqlite3.register_adapter(Point, lambda point: point.text)
        db = sqlite3.connect(DB, detect_types=sqlite3.PARSE_DECLTYPES | sqlite3.PARSE_COLNAMES, factory=Mine)
        db.create_function("twice", 1, lambda n: n * 2)
        db.row_factory = sqlite3.Row
        row = db.cursor().execute('select *, twice(id), ? as "p [point]" from item', [Point("5;6")]).fetchone()
        print(type(row), dict(row), row["NAME"], isinstance(db, sqlite3.Connection))
        db.row_factory = lambda cursor, row: {d[0]: v for d, v in zip(cursor.description, row)}
        db.text_factory = bytes
        print(db.execute("select name, spot from item").fetchall())
    """
    assert "'p': Point(b'5;6')" in on_database(source, as_unrecorded=True)


def test_an_unfinished_read_still_holds_its_lock(on_database):
    source = """
        reader, writer = sqlite3.connect(DB), sqlite3.connect(DB, timeout=0, isolation_level=None)
        rows = reader.execute("select id from item")
        next(rows)
        try:
            writer.execute("delete from item")
        except sqlite3.OperationalError as error:
            print(error)
    """
    assert on_database(source) == "database is locked\n"


def test_memory_databases_and_threads(on_database):
    assert on_database("""
        from concurrent.futures import ThreadPoolExecutor
        def job(n):
            return sqlite3.connect(":memory:").execute("select random(), datetime('now')").fetchone()
        with ThreadPoolExecutor(3) as pool:
            print(list(pool.map(job, range(6))))
    """)


LIBRARIES = {
    "sqlalchemy": """
        import sqlalchemy as sa
        from sqlalchemy.orm import Session
        engine = sa.create_engine(f"sqlite:///{DB}")
        item = sa.Table("item", sa.MetaData(), autoload_with=engine)
        with Session(engine) as session, session.begin():
            print(session.execute(item.insert().values(name="pan")).inserted_primary_key)
            print(session.scalars(sa.select(item.c.name)).all())
    """,
    "pandas": """
        import pandas
        db = sqlite3.connect(DB)
        frame = pandas.read_sql("select id, name from item", db)
        frame.to_sql("again", db); frame.to_csv(DB + ".csv")
        print(pandas.read_csv(DB + ".csv"))
    """,
    "aiosqlite": """
        import aiosqlite, asyncio
        async def main():
            async with aiosqlite.connect(DB) as db:
                db.row_factory = aiosqlite.Row
                await db.execute("insert into item (name) values ('pan')"); await db.commit()
                async with db.execute("select name from item") as rows:
                    print([row["name"] async for row in rows], db.total_changes)
        asyncio.run(main())
    """,
    "langgraph": """
        import operator
        from typing import Annotated, TypedDict
        from langgraph.checkpoint.sqlite import SqliteSaver
        from langgraph.graph import StateGraph
        class State(TypedDict):
            seen: Annotated[list, operator.add]
        graph = StateGraph(State).add_node("add", lambda state: {"seen": ["kettle"]}).set_entry_point("add")
        with SqliteSaver.from_conn_string(DB) as saver:
            app, config = graph.compile(checkpointer=saver), {"configurable": {"thread_id": "1"}}
            print(app.invoke({"seen": []}, config), app.invoke({"seen": []}, config), app.get_state(config).config)
    """,
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_under_a_library(on_database, library):
    assert "kettle" in on_database(LIBRARIES[library])


@pytest.mark.parametrize(("old", "new"), [("[1]", "[2]"), ("delete from", "select * from"), ("db.commit()", "")])
def test_another_statement_diverges(project, on_database, old, new):
    on_database("""
        db = sqlite3.connect(DB)
        db.execute("pragma journal_mode = wal")
        db.execute("delete from item where id = ?", [1])
        db.commit()
    """)
    assert [step["name"] for step in project.show()["steps"]] == ["delete from item where id = ?", "commit"]
    script = project.path / "agent.py"
    script.write_text(script.read_text().replace(old, new))
    assert project.replay().code == 123


def test_a_generator_may_fill_one_buffer_for_every_row(roundtrip):
    recorded, _ = roundtrip("""
        import collections, sqlite3
        def rows(row, buffer):
            for buffer[0] in b"ab":
                row["n"] += 1
                yield row
        db, buffer = sqlite3.connect(":memory:"), bytearray(1)
        db.execute("create table t (n, data)")
        db.executemany("insert into t values (:n, :data)", rows({"n": 0, "data": buffer}, buffer))
        db.executemany("insert into t values (:n, :data)", rows(collections.Counter(), buffer))
        print(db.execute("select * from t").fetchall())
    """)
    assert recorded.stdout == "[(1, b'a'), (2, b'b'), (1, 0), (2, 0)]\n"


def test_a_fork_copies_the_real_database(project, database):
    source = PRELUDE + "db, copy = sqlite3.connect(DB), sqlite3.connect(':memory:')\n"
    project.record(source, database)
    project.write("agent.py", source + "db.backup(copy)\nprint(copy.execute('select count(*) from item').fetchone())")
    forked = project.replay("--allow", "db")
    assert forked.stdout == "(3,)\n", forked.stderr


def test_closing_a_database_that_a_fork_has_read_is_not_native_code(project, database):
    with closing(sqlite3.connect(database)) as db:
        db.execute("pragma journal_mode = wal")  # so that the last connection removes files as it closes
    source = PRELUDE + textwrap.dedent("""
        import contextlib, gc
        with contextlib.closing(sqlite3.connect(DB)) as db:
            print(db.execute("select id from item").fetchall()[0])
        print(sqlite3.connect(DB).execute("select id from item").fetchall()[1])
        gc.collect()
        """)
    project.record(source, database)
    project.write("agent.py", source.replace("select id", "select id, name"))
    forked = project.replay("--allow", "db:read")
    assert (forked.stdout, forked.report["drift"]) == ("(1, 'kettle')\n(2, 'mug')\n", []), forked.stderr


def test_long_results_are_taped_many_rows_at_a_time(project, on_database):
    on_database(
        """
        sqlite3.register_converter("point", lambda raw: raw.split(b";"))
        MANY = "with recursive c(n) as (select 1 union all select n + 1 from c where n < 5000) select {} from c"
        for options, factory in [({}, None), ({"detect_types": sqlite3.PARSE_COLNAMES}, sqlite3.Row)]:
            db = sqlite3.connect(DB, **options)
            db.row_factory = factory
            other, seen = db.execute(MANY.format("-n")), []
            for row in db.execute(MANY.format("n, n || ';2' as 'p [point]'")):
                seen += [tuple(row), other.fetchone()[0]]
                if row[0] % 1500 == 0:
                    print(len(other.fetchmany(2)), db.execute("select count(*) from item").fetchone()[0])
                if row[0] == 4900:
                    break
            print(type(row), seen[-2:], len(seen), len(other.fetchall()))
        try:
            for row in db.execute(MANY.format("iif(n < 300, n, json('{'))")):
                pass
        except sqlite3.OperationalError as error:
            print(error, row[0] > 290)
        """,
        as_unrecorded=True,
    )
    assert project.tape.stat().st_size < 100_000
    again = project.outside / "again.tape"
    assert project.replay("-o", again).code == 0
    assert project.dejarun("diff", project.tape, again, "--level", "exact").code == 0


def test_fetches_of_any_size_cross_the_pages_of_a_long_result(project, on_database):
    on_database(
        """
        MANY = "with recursive c(n) as (select 1 union all select n + 1 from c where n < 8192) select {} from c"
        db = sqlite3.connect(DB)
        print(sum(n for n, in db.execute(MANY.format("n")).fetchall()))
        rows = db.execute(MANY.format("n, 'row ' || n"))
        for size in (2048, 1, 2500):
            print(len(got := rows.fetchmany(size)), got[0], got[-1], [rows.fetchone() for _ in range(100)][-1])
        db.text_factory = bytes
        print(next(rows), len(rows.fetchall()), rows.fetchone(), list(rows))
        rows = db.execute(MANY.format("iif(n < 5000, n, json('{'))"))
        try:
            rows.fetchall()
        except sqlite3.OperationalError as error:
            print(error, rows.fetchall())
        """,
        as_unrecorded=True,
    )
    pages = [each.value for each in reader.read(project.tape).records if getattr(each, "op", "") == "rows"]
    assert max(len(page["rows"]) for page in pages if page) <= 2048


def test_a_secret_column_stays_hidden_deep_in_a_result(project, database):
    with closing(sqlite3.connect(database)) as db, db:
        db.execute("create table users(name, password)")
        db.executemany("insert into users values ('Ann', ?)", [(f"s3cr3t!{n:04}",) for n in range(300)])
    source = PRELUDE + "print(sum(1 for _ in sqlite3.connect(DB).execute('select * from users')))"
    assert project.record(source, database).stdout == "300\n"
    shown = project.dejarun("show", project.tape, "--json").stdout
    assert shown.count("Ann") >= 300 and "s3cr3t" not in shown


def test_the_rows_after_one_that_a_factory_refuses_are_still_to_come(roundtrip):
    recorded, _ = roundtrip("""
        import sqlite3
        db = sqlite3.connect(":memory:")
        db.row_factory = lambda cursor, row: 6 // row[0]
        rows = db.execute("values (1), (0), (2), (3)")
        try:
            rows.fetchall()
        except ZeroDivisionError:
            print(rows.fetchall())
    """)
    assert recorded.stdout == "[3, 2]\n"
