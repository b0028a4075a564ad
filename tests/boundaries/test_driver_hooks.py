"""An edit to what a driver is given never passes for a match, though a replay takes its rows from the tape."""

import pytest

PSYCOPG = """
import os, psycopg, psycopg_pool
from psycopg.types.json import set_json_loads

class Price(psycopg.adapt.Loader):
    def load(self, data):
        return float(bytes(data)) * 2

def check(db):
    db.execute("select 1")

psycopg.adapters.register_loader("numeric", Price)
settings = {"options": "-c search_path=public"}
with psycopg_pool.ConnectionPool(os.environ["DATABASE_URL"], kwargs=settings, check=check) as pool:
    with pool.connection() as db:
        pass
        print(db.execute("select price from item").fetchone())
"""
PSYCOPG2 = """
import os, psycopg2, psycopg2.extras
from psycopg2.extensions import new_type, register_type

register_type(new_type((1700,), "PRICE", lambda text, cursor: float(text) * 2))
db = psycopg2.connect(os.environ["DATABASE_URL"], options="-c search_path=public")
pass
(cursor := db.cursor()).execute("select price from item")
print(cursor.fetchone())
"""
ASYNCPG = """
import asyncio, asyncpg, os

def price(text):
    return float(text) * 2

async def init(db):
    await db.set_type_codec("numeric", schema="pg_catalog", encoder=str, decoder=price)

async def check(db):
    await db.execute("select 1")

async def main():
    url, settings = os.environ["DATABASE_URL"], {"search_path": "public"}
    async with asyncpg.create_pool(url, init=init, setup=check, server_settings=settings) as pool:
        pass
        print(await pool.fetchval("select price from item"))

asyncio.run(main())
"""
SQLALCHEMY = """
import os, sqlalchemy

engine = sqlalchemy.create_engine(os.environ["DATABASE_URL"].replace("postgresql:", "postgresql+psycopg:"))

@sqlalchemy.event.listens_for(engine, "checkout")
def check(db, *_):
    db.execute("select 1")

with engine.connect() as db:
    pass
    print(db.execute(sqlalchemy.text("select price from item")).first())
"""
LOADER, HOOK, SETTING = (
    ("* 2", "* 3", "was edited"),
    ("select 1", "set role none", "was edited"),
    ("public", "pg_temp", "other settings"),
)
CASES = {
    "psycopg": (
        PSYCOPG,
        [LOADER, HOOK, SETTING, ("pass", "set_json_loads(str)", "new"), (", check=check", "", "left")],
    ),
    "psycopg2": (PSYCOPG2, [LOADER, SETTING, ("pass", "psycopg2.extras.register_uuid()", "new")]),
    "asyncpg": (ASYNCPG, [LOADER, HOOK, SETTING, ("decoder=price", "decoder=float", "new")]),
    "sqlalchemy": (SQLALCHEMY, [HOOK]),
}


def check_edits(project, source, edits):
    assert project.record(source).code == 0
    project.write("agent.py", source.replace("pass", "len('a harmless edit')"))
    assert project.replay().report["verdict"] == "reproduced"
    for old, new, words in edits:
        project.write("agent.py", source.replace(old, new))
        result = project.replay()
        assert words in str(result.report["drift"]), (new, result.stderr)


@pytest.mark.parametrize("driver", CASES)
def test_an_edit_to_a_loader_a_hook_or_a_setting_is_drift(shop, project, driver):
    check_edits(project, *CASES[driver])


def test_another_decoder_of_json_for_redis_is_drift(project, redis_server):
    source = """
        import json, os, redis
        r = redis.from_url(os.environ["REDIS_URL"])
        r.json(decoder=json.JSONDecoder(parse_float=float))
        pass
        r.get("k")
    """
    check_edits(project, source, [("=float", "=str", "new")])


def test_an_edit_to_a_hook_from_before_a_block_is_drift(shop, project):
    setting_up, _, _ = PSYCOPG.partition("settings =")
    source = (
        setting_up + "def run():\n    psycopg.connect(os.environ['DATABASE_URL']).execute('select price from item')\n"
    )
    project.write("job.py", source)
    assert project.python("import dejarun, job\nwith dejarun.record('a.tape'):\n    job.run()").code == 0
    replay = "import dejarun, job\nwith dejarun.replay('a.tape') as run:\n    job.run()\nprint(run.report['drift'])"
    for new, said in (
        (source.replace("select 1", "select 2"), "[]"),
        (source.replace("* 2", "* 3"), "Price in job.py"),
        (source.replace("psycopg.adapters.register_loader", "slice"), "<hooks> in job.py"),
    ):
        project.write("job.py", new)
        assert said in project.python(replay).stdout
