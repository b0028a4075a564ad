"""Edits, forks, failed connections, blocks, and what is reported."""

import pytest

from dejarun._tape.reader import read

# Each defines `ask(sql, *values)`, which gives rows, in `with session() as ask`: a transaction that is rolled back.
SYNC = """
import contextlib, os, sys, {driver}
@contextlib.contextmanager
def session():
    db = {driver}.connect(os.environ["DATABASE_URL"])
    def ask(sql, *values):
        (cursor := db.cursor()).execute(sql, values or None)
        return cursor.description and cursor.fetchall()
    yield ask
    db.rollback()
    db.close()
"""
ASYNCPG = """
import asyncio, asyncpg, contextlib, os, sys
@contextlib.contextmanager
def session():
    with asyncio.Runner() as runner:
        db = runner.run(asyncpg.connect(os.environ["DATABASE_URL"]))
        runner.run(db.execute("begin"))
        def ask(sql, *values):
            if sql.startswith("set"):
                return runner.run(db.execute(sql))
            return [tuple(row) for row in runner.run(db.fetch(sql.replace("%s", "$1"), *values))]
        yield ask
        runner.run(db.execute("rollback"))
        runner.run(db.close())
"""
DRIVERS = {"psycopg": SYNC.format(driver="psycopg"), "psycopg2": SYNC.format(driver="psycopg2"), "asyncpg": ASYNCPG}
each_driver = pytest.mark.parametrize("driver", DRIVERS)


@each_driver
def test_edits_and_forks(shop, project, driver):
    source = DRIVERS[driver] + (
        "with session() as ask:\n"
        "    ask('set timezone to 9')\n"
        "    print(ask('select name from item where id = %s', 1))\n"
        "    print(ask('delete from item where id = %s returning name', 2), ask('show timezone'))\n"
    )
    assert "mug" in project.record(source).stdout
    step = next(each["n"] for each in project.show()["steps"] if each["name"].startswith("select name"))
    shop.query("update item set name = upper(name)")

    assert "[('jug',)]" in project.replay("--set", f'{step}=[["jug"]]').stdout
    refused = project.replay("--live", "db")
    assert refused.code == 123 and "database's password" in refused.stderr, refused.stderr
    # The connection is opened on the tape. Its setting and its transaction must reach the server too.
    late = project.replay("--live", "db", "--from", step + 1, env={"DATABASE_URL": shop.url})
    assert late.stdout == "[('kettle',)]\n[('MUG',)] [('<+09>-09',)]\n", late.stderr
    assert shop.query("select name from item where id = 2") == [("MUG",)]

    project.write("agent.py", source.replace("%s', 1)", "%s', 3)"))
    edited = project.replay()
    assert edited.code == 123 and "select name from item" in edited.stderr
    allowed = project.replay("--allow", "db", env={"DATABASE_URL": shop.url})
    assert allowed.stdout.startswith("[('POT',)]\n[('mug',)]") and not allowed.report["drift"], allowed.stderr

    source = DRIVERS[driver].replace("rollback", "commit") + (
        "with session() as ask:\n    ask('delete from item where id = %s', 99)\n"
    )
    project.record(source)
    project.write("agent.py", source.replace("99", "2"))
    assert project.replay("--allow", "db", env={"DATABASE_URL": shop.url}).code == 0
    assert shop.query("select name from item where id = 2") == []


@pytest.mark.parametrize(
    "source",
    [
        """
        from psycopg_pool import ConnectionPool
        with ConnectionPool(URL, min_size=1, configure=lambda db: (db.execute(SETTING), db.commit())) as pool:
            for sql in QUERIES:
                with pool.connection() as db:
                    print(tuple(db.execute(sql).fetchone()))
        """,
        """
        from sqlalchemy import event, text
        from sqlalchemy.ext.asyncio import create_async_engine
        engine = create_async_engine(URL.replace("postgresql", "postgresql+asyncpg"))
        event.listen(engine.sync_engine, "connect", lambda db, _: db.run_async(lambda db: db.execute(SETTING)))
        async def main():
            for sql in QUERIES:
                async with engine.connect() as db:
                    print((await db.execute(text(sql))).one())
            await engine.dispose()
        asyncio.run(main())
        """,
    ],
    ids=["psycopg_pool", "sqlalchemy"],
)
def test_a_pool_goes_live_with_its_hooks_and_the_fork_replays(shop, project, source):
    start = """
        import asyncio, os
        URL, SETTING = os.environ["DATABASE_URL"], "set application_name to 'shop'"
        QUERIES = ["select min(name), current_setting('application_name') from item"] * 2
    """
    assert project.record(start + source).stdout == "('kettle', 'shop')\n" * 2
    shop.query("update item set name = upper(name)")
    fork = project.tape.with_name("fork.tape")
    live = project.replay("--live", "db", "-o", fork, env={"DATABASE_URL": shop.url})
    assert live.stdout == "('KETTLE', 'shop')\n" * 2, live.stderr
    project.tape = fork
    again = project.replay()
    assert (again.code, again.stdout) == (0, live.stdout), again.stderr


def test_a_value_that_cannot_be_stored_costs_the_tape_and_not_the_rows(shop, project):
    recorded = project.record("""
        import os, psycopg2, threading
        from psycopg2.extensions import new_type, register_type
        register_type(new_type((23,), "locks", lambda *_: threading.Lock()))
        (cursor := psycopg2.connect(os.environ["DATABASE_URL"]).cursor()).execute("select id from item")
        print(len(cursor.fetchall()))
    """)
    assert recorded.stdout == "3\n" and "cannot be stored" in recorded.stderr, recorded.stderr


def test_failed_connections_replay_and_keep_no_password(postgres, project, roundtrip):
    password = "not-the-0ne-7f3a9c"
    dsn = f"host=127.0.0.1 port={postgres.port} user=app password={password}"
    source = """
        import asyncio, asyncpg, os, psycopg, psycopg2, sqlalchemy
        DSN = os.environ["SHOP"]
        engine = sqlalchemy.create_engine("postgresql+psycopg2://", creator=lambda: psycopg2.connect(DSN))
        for connect, expected in [
            (lambda: psycopg.connect(DSN), psycopg.OperationalError),
            (lambda: psycopg2.connect(DSN), psycopg2.OperationalError),
            (lambda: asyncio.run(asyncpg.connect()), asyncpg.InvalidPasswordError),
            (engine.connect, sqlalchemy.exc.OperationalError),
        ]:
            try:
                connect()
            except expected as error:
                print(error)
    """
    env = {"SHOP": dsn, "PGHOST": "127.0.0.1", "PGPORT": postgres.port, "PGUSER": "app", "PGPASSWORD": password + "2"}
    recorded, _ = roundtrip(source, env=env)
    assert recorded.stdout.count("password authentication failed") == 4, recorded.stderr
    assert password not in repr(read(project.tape).records)


@pytest.mark.parametrize(
    "source",
    [
        "import psycopg; db = psycopg.connect(URL, autocommit=True); db.execute('listen a'); "
        "psycopg.connect(URL, autocommit=True).execute('notify a'); next(db.notifies())",
        "import psycopg2; psycopg2.connect(URL).poll()",
        "import asyncpg\nasync def main(): await (await asyncpg.connect(URL)).add_listener('a', print)\nrun(main())",
    ],
    ids=list(DRIVERS),
)
def test_notifications_are_reported(shop, project, source):
    recorded = project.record(f"import os\nfrom asyncio import run\nURL = os.environ['DATABASE_URL']\n{source}")
    assert recorded.code == 0 and "PostgreSQL's notifications" in recorded.stderr, recorded.stderr
    replayed = project.replay()
    assert replayed.code == 123 and "PostgreSQL's notifications" in replayed.stderr


@each_driver
def test_a_replayed_block_never_reaches_the_server(shop, project, driver):
    """No kernel fence stands behind a block, and its connection is a real one."""
    source = DRIVERS[driver] + (
        "import dejarun\n"
        "with dejarun.record('first.tape'): pass\n"
        "with session() as ask:\n"
        "    for block in (dejarun.record('block.tape'), dejarun.replay('block.tape'), contextlib.nullcontext()):\n"
        "        with block: print(ask(\"select nextval('item_id_seq')\"))\n"
    )
    result = project.python(source)
    assert result.stdout == "[(4,)]\n[(4,)]\n[(5,)]\n", result.stderr


def test_a_psycopg2_connection_from_before_the_first_block_is_stopped(shop, project):
    result = project.python("""
        import dejarun, os, psycopg2
        db = psycopg2.connect(os.environ["DATABASE_URL"])
        for block in (dejarun.record, dejarun.replay):
            with block("block.tape"):
                db.cursor().execute("select nextval('item_id_seq')")
    """)
    assert result.code != 0 and "a psycopg2 connection from before the block" in result.stderr
    assert shop.query("select last_value from item_id_seq") == [(4,)]
