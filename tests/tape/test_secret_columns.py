"""Values that only the name of their column, key or field shows to be secrets."""

import re
import shutil

import pytest
from support import socket_servers

from dejarun._tape import reader

P = "Tr0ub4dor-and-horses"


@pytest.mark.parametrize(
    ("sql", "parameters"),
    [
        ("update t set name = ?, password = ? where id = ?", ["kept", P, 1]),
        ('update t set "api_key"=$2 where name = $1', ["kept", P]),
        ("select '?' from t where t.name = %s and t.`password` = crypt(%s, salt)", ["kept", P]),
        ("select 1 from t where :a = u.api_key and name = :b", {"a": P, "b": "kept"}),
        ("select 1 from t where access_token in (%(a)s::text) or name = %(b)s", {"a": P, "b": "kept"}),
        ("insert into s.t (name, client_secret) values (lower(?), ?), (?, ?)", ["kept", P, "kept", P + "2"]),
        (f"INSERT INTO t (name, /* , */ Password) VALUES ('kept', '{P}')", None),
        (f"alter role kept with password '{P}'", None),
        (f"create user 'kept' identified by '{P}'", None),
        ("COPY t (name, api_key) FROM STDIN", {"data": f"kept\t{P}\n"}),
        ("COPY t FROM STDIN", {"rows": [["kept", P]], "columns": ["name", "password"]}),
    ],
)
def test_a_statement(redactor, sql, parameters):
    request = {"op": "execute", "sql": sql, "parameters": parameters}
    hidden = redactor.data(request)
    assert P not in repr(hidden) and repr(hidden).count("kept") == repr(request).count("kept")
    assert len(repr(hidden)) == len(repr(request)) and redactor.data(hidden) == hidden


def test_what_is_no_secret_stays(redactor):
    row = ["pbkdf2_sha256$600000$c2FsdA$aGFzaDEyMw==", "Order7b9c2d1e0f3a4b", "the", None]
    result = {"columns": ["password", "sort_key", "token", "api_key"], "rows": [row]}
    assert redactor.data(result) == result


def holds_none(project):
    tape = repr(reader.read(project.tape).records)
    assert re.findall(f".{{0,200}}{P[:9]}.{{0,40}}", tape) == [] and "acme" in tape


def test_sqlite(project, roundtrip):
    recorded, _ = roundtrip(f"""
        import sqlite3
        db, p = sqlite3.connect(":memory:"), {P!r}
        db.execute("create table t (name, api_key, password)")
        db.executemany("insert into t (name, api_key) values (?, ?)", [("acme", p + "1"), ("b", p + "2")])
        db.execute(f"insert into t (name, api_key, password) values ('a name to cut', 'x', '{{p}}3')")
        db.execute("update t set name = 'c', password = api_key || 'x'")
        rows = db.execute("select name, upper(api_key) as api_key from t")
        print(len(rows.fetchone()[1]), len(rows.fetchall()))
    """)
    holds_none(project)
    assert recorded.stdout == "21 2\n" and P.upper() not in repr(reader.read(project.tape).records)


@pytest.mark.parametrize("setting", ["db.text_factory = bytes", "sqlite3.register_converter('word', bytes.decode)"])
def test_sqlite_cells_that_the_program_decodes(project, roundtrip, setting):
    recorded, _ = roundtrip(f"""
        import sqlite3
        db = sqlite3.connect(":memory:", detect_types=sqlite3.PARSE_DECLTYPES)
        {setting}
        db.execute("create table t (name, password word)")
        db.execute("insert into t select 'acme', cast(x'{P.encode().hex()}' as text)")
        print([len(row[1]) for row in db.execute("select * from t")])
    """)
    holds_none(project)
    assert recorded.stdout == "[20]\n"


SQL = """
    cursor.execute("create temporary table t (n int, name text, api_key text)")
    cursor.execute("insert into t (n, name, api_key) values (%s, %s, %s)", [1, "acme", P + "1"])
    cursor.executemany("insert into t (name, api_key) values (%s, %s)", [["b", P + "2"], [None, P + "3"]])
    cursor.execute("select n, name, reverse(api_key) as password from t")
    print([len(row[2]) for row in cursor.fetchall()])
"""
POSTGRES = {
    "psycopg": f"""
with psycopg.connect(URL) as db, db.cursor() as cursor:{SQL}
    with cursor.copy("copy t (name, api_key) from stdin") as copy:
        copy.write_row(["c", P + "4"])
    with cursor.copy("copy (select name, reverse(api_key) as password from t) to stdout") as copy:
        print(len(list(copy.rows())))
""",
    "psycopg2": f"""
with psycopg2.connect(URL) as db, db.cursor() as cursor:{SQL}
    cursor.copy_from(io.StringIO(f"c\\t{{P}}4\\n"), "t", columns=("name", "api_key"))
""",
    "asyncpg": """
async def main():
    db = await asyncpg.connect(URL)
    await db.execute("create temporary table t (name text, api_key text)")
    await db.execute("insert into t (name, api_key) values ($1, $2)", "acme", P + "1")
    await db.executemany("insert into t (name, api_key) values ($1, $2)", [("b", P + "2")])
    await db.copy_records_to_table("t", records=[("c", P + "3")], columns=["name", "api_key"])
    print(len(await db.fetchval("select reverse(api_key) as password from t")))
    async with db.transaction():
        rows = db.cursor("select 1, reverse(api_key) as password from t where api_key <> $1", P + "9")
        print([len(row[1]) async for row in rows])
    await db.close()
asyncio.run(main())
""",
}


@pytest.mark.parametrize("driver", POSTGRES)
def test_postgresql(project, shop, driver):
    shop.run(f"import asyncio, io, os, {driver}\nP, URL = {P!r}, os.environ['DATABASE_URL']{POSTGRES[driver]}")
    holds_none(project)
    assert P[::-1] not in repr(reader.read(project.tape).records)


@pytest.mark.servers
def test_mysql(project, roundtrip):
    if not shutil.which("mysqld"):
        pytest.skip("mysqld is not on PATH")
    with socket_servers.MySQL() as server:
        server.query("create database till")
        for driver, options, cursor in (("pymysql", "", ""), ("mysql.connector", "use_pure=True", "prepared=True")):
            where = "host='127.0.0.1', port=int(os.environ['PORT']), database='till'"
            connect = f"{driver}.connect(user='app', password=os.environ['APP_PASSWORD'], {where}, {options})"
            source = f"import os, {driver}\nP = {P!r}\nwith {connect} as db, db.cursor({cursor}) as cursor:{SQL}"
            assert roundtrip(source, env=server.env)[0].stdout == "[21, 21, 21]\n"
            holds_none(project)
            assert P[::-1] not in repr(reader.read(project.tape).records)


def test_redis(project, redis_server, roundtrip):
    fill = "for n in '123': db.set(f'user:{n}:api_key', P + n), db.hset(f'u{n}', 'password', P + n * 2)"
    start = f"import os, redis\ndb, P = redis.from_url(os.environ['REDIS_URL']), {P!r}\n"
    assert project.python(start + fill).code == 0
    use = """
db.set("api_key:7", P + "a", ex=9), db.hset("u", mapping={"name": "acme", "password": P + "b"})
print(len(db.get("user:1:api_key")), len(db.mget("x", "user:2:api_key")[1]), len(db.hget("u1", "password")))
print(len(db.hgetall("u2")[b"password"]), len(db.pipeline().get("x").hmget("u3", "password").execute()[1][0]))
"""
    assert roundtrip(start + use)[0].stdout == "21 21 22\n22 22\n"
    holds_none(project)
