"""Real clients with no adapter, against real servers. A replay gets the same output and opens no connection."""

import base64
import re
import shutil

import pytest
from support import socket_servers
from support.service import UVICORN, Service, assert_all_replay, rows, users_on

from dejarun._tape.reader import read

pytestmark = [pytest.mark.servers, pytest.mark.xdist_group("sockets")]


def _server(name, program=None):
    if program and not shutil.which(program):
        pytest.skip(f"{program} is not on PATH")
    with getattr(socket_servers, name)() as server:
        yield server


@pytest.fixture(scope="module")
def mongodb():
    yield from _server("MongoDB", "mongod")


@pytest.fixture(scope="module")
def mysql():
    yield from _server("MySQL", "mysqld")


@pytest.fixture
def replica_set():
    yield from _server("ReplicaSet", "mongod")


@pytest.fixture
def mail():
    yield from _server("Mail")


@pytest.fixture
def chat():
    yield from _server("Chat")


@pytest.fixture
def replays(project, roundtrip):
    """Record and replay a program. Gives its output, and the names of its socket steps."""

    def replays(server, source):
        before = []
        recorded, replayed = roundtrip(source, env=server.env, between=lambda: before.append(server.connections()))
        assert server.connections() == before[0] > 0, "the replay reached the server"
        assert (project.uncaptured(), replayed.report["drift"]) == ([], [])
        assert "Warning" not in replayed.stderr and "Traceback" not in replayed.stderr, replayed.stderr
        stored = repr(read(project.tape).records)
        assert server.password not in stored
        assert base64.b64encode(f"\0app\0{server.password}".encode()).decode() not in stored
        assert {*re.findall(r"\b[pv]=([\w+/]{27,}=)", stored)} <= {"A" * 43 + "="}, "a proof of SCRAM is stored"
        return recorded.stdout, [step["name"] for step in project.show()["steps"] if step["kind"] == "socket"]

    return replays


def edit(project, old, new):
    source = (project.path / "agent.py").read_text()
    assert old in source
    project.write("agent.py", source.replace(old, new))


def in_both_styles(source, loop):
    """`source` is written for asyncio, and defines `main`. With no `loop` it is made a blocking program."""
    if loop:
        return f"{source}\nimport {loop}\n{loop}.run(main())"
    return re.sub(r"await |async |Async", "", source) + "\nmain()"


MONGO = """
import os, pymongo, urllib.parse
async def main():
    async with pymongo.AsyncMongoClient({}) as client:
        items = client.shop.items
        await items.drop()
        made = await items.insert_many([dict(name=name) for name in ("kettle", "mug", "pot")])
        print(made.inserted_ids, await items.find({{}}, batch_size=2).to_list())
        try:
            await items.insert_one(dict(_id=made.inserted_ids[0]))
        except pymongo.errors.DuplicateKeyError as error:
            print(error.code)
        print(await items.count_documents(dict(name="mug")))
"""
URL = "os.environ['MONGO_URL']"
MONGO_TLS = f"{URL}, tls=True, tlsCAFile=os.environ['CA'], compressors='zlib'"
MONGO_UNIX = (
    "f\"{os.environ['FOLDER']}/mongodb-{os.environ['PORT']}.sock\".replace('/', '%2F').join(['mongodb://', '/'])"
)
MONGO_UNIX += ", username='app', password=os.environ['APP_PASSWORD'], authMechanism='SCRAM-SHA-1'"


@pytest.mark.parametrize(
    ("loop", "options"),
    [("", MONGO_TLS), ("", MONGO_UNIX), ("asyncio", URL), ("uvloop", MONGO_TLS)],
    ids=["tls", "unix", "asyncio", "uvloop tls"],
)
def test_pymongo(mongodb, replays, loop, options):
    output, steps = replays(mongodb, in_both_styles(MONGO.format(options), loop))
    assert "kettle" in output and output.endswith("11000\n1\n")
    verbs = ("drop", "insert", "find", "getMore", "insert", "aggregate")
    assert steps == [f"mongodb {verb} shop.items" for verb in verbs]


@pytest.mark.parametrize("loop", ["", "asyncio"])
def test_a_changed_write_is_shown_and_is_sent_only_where_a_fork_allows_it(project, mongodb, replays, loop):
    replays(mongodb, in_both_styles(MONGO.format(URL), loop))
    edit(project, '"pot"', '"pan"')
    connections = mongodb.connections()
    for flags, said in [((), "$.send.documents[2].name"), (("--live", "model"), "That write was not made")]:
        replayed = project.replay(*flags, env=project.live_env | mongodb.env)
        assert replayed.code == 123 and said in replayed.stderr, replayed.stderr
    assert mongodb.connections() == connections
    mongodb.client.shop.items.drop()
    forked = project.replay("--allow", "db", env=mongodb.env)
    assert forked.code == 0 and mongodb.client.shop.items.distinct("name") == ["kettle", "mug", "pan"], forked.stderr


def test_a_forks_writes_are_not_taken_for_retries_of_the_recorded_ones(project, replica_set, roundtrip):
    source = """
        import os, pymongo
        client = pymongo.MongoClient(os.environ["MONGO_URL"])
        sell = lambda name, **options: client.shop.sales.insert_one(dict(_id=name), **options)
        sell("old pot")
        with client.start_session() as session, session.start_transaction():
            sell("kettle", session=session), sell("old mug", session=session)
    """
    roundtrip(source, env=replica_set.env)
    edit(project, "old", "new")
    forked = project.replay("--allow", "db", env=replica_set.env)
    assert forked.code == 0, forked.stderr
    assert replica_set.client.shop.sales.distinct("_id") == ["kettle", "new mug", "new pot", "old mug", "old pot"]


MYSQL = """
import os, ssl, {driver}
login = dict(user="app", password=os.environ["APP_PASSWORD"], {where})
async def main():
    async with await {driver}.connect(**login) as db, {cursor} as cursor:
        for sql in ("drop database if exists shop", "create database shop", "create table shop.item (name text)"):
            await cursor.execute(sql)
        await cursor.execute("insert into shop.item values (%s)", ["kettle"])
        await db.commit()
        await cursor.execute("select name, uuid(), null, repeat('x', 70000) from shop.item")
        print(await cursor.fetchall())
"""
TCP = "host='127.0.0.1', port=int(os.environ['PORT'])"


@pytest.mark.parametrize(
    ("driver", "loop", "where"),
    [
        ("pymysql", "", f"{TCP}, ssl_ca=os.environ['CA']"),
        ("pymysql", "", "unix_socket=os.environ['FOLDER'] + '/mysql.sock'"),
        ("mysql.connector", "", f"{TCP}, use_pure=True"),
        ("aiomysql", "asyncio", TCP),
        ("aiomysql", "uvloop", f"{TCP}, ssl=ssl.create_default_context(cafile=os.environ['CA'])"),
    ],
    ids=["pymysql tls", "pymysql unix", "connector", "aiomysql", "aiomysql uvloop tls"],
)
def test_mysql(project, mysql, replays, driver, loop, where):
    mysql.query("flush privileges")  # the first login after this is the long kind, with the server's public key
    output, steps = replays(mysql, in_both_styles(MYSQL.format(driver=driver, where=where, cursor="db.cursor()"), loop))
    assert "kettle" in output
    assert steps[-3:] == ["mysql INSERT shop.item", "mysql COMMIT", "mysql SELECT shop.item"]
    assert project.show()["steps"][-1]["response"]["rows"][0][0] == "kettle"


SALE = """
import os, pymysql
where = dict(host=os.environ["DB"], port=int(os.environ["PORT"]))
db = pymysql.connect(user="app", password=os.environ["APP_PASSWORD"], **where)
db.cursor().execute("use till")
db.cursor().execute("insert into sale values ('kettle')")
db.cursor().execute("insert into sale values ('mug')")
db.commit()
"""


def test_a_fork_commits_its_live_writes_and_logs_in_only_as_the_caller_says(project, mysql, roundtrip):
    mysql.query("create database till")
    mysql.query("create table till.sale (name text)")
    roundtrip(SALE, env=mysql.env | {"DB": "localhost"})
    edit(project, "mug", "pot")
    stopped = project.replay("--allow", "db", env={"DB": "localhost"})
    assert stopped.code == 125 and "needs its password" in stopped.stderr, stopped.stderr
    stopped = project.replay("--allow", "db", env=mysql.env | {"NO_PROXY": None})
    assert stopped.code == 125 and "only the tape names that host" in stopped.stderr, stopped.stderr
    forked = project.replay("--allow", "db", "-o", "fork.tape", env=mysql.env | {"DB": "localhost"})
    assert forked.code == 0, forked.stderr
    again = project.dejarun("replay", "fork.tape")
    assert again.code == 0, again.stderr
    assert mysql.query("select name from till.sale") == [("kettle",), ("mug",), ("pot",)]


SMTPLIB = """
import os, smtplib, ssl
with smtplib.SMTP("localhost", int(os.environ["PORT"])) as mail:
    mail.starttls(context=ssl.create_default_context(cafile=os.environ["CA"]))
    mail.login("app", os.environ["APP_PASSWORD"])
    print(mail.sendmail("shop@example.com", "ada@example.com", "Subject: Order\\r\\n\\r\\nIt has shipped."))
"""
AIOSMTPLIB = """
import asyncio, os, aiosmtplib
print(asyncio.run(aiosmtplib.send(
    "Subject: Order\\r\\n\\r\\nIt has shipped.", sender="shop@example.com", recipients="ada@example.com",
    hostname="localhost", port=int(os.environ["PORT"]), username="app", password=os.environ["APP_PASSWORD"],
    cert_bundle=os.environ["CA"],
)))
"""


@pytest.mark.parametrize("source", [SMTPLIB, AIOSMTPLIB], ids=["smtplib", "aiosmtplib"])
def test_a_mail_is_sent_once_and_a_changed_one_only_if_allowed(project, mail, replays, source):
    _, steps = replays(mail, source)
    assert [step.split()[1].upper() for step in steps] == ["MAIL", "RCPT", "DATA", "MESSAGE"]
    edit(project, "has shipped", "is late")
    stopped = project.replay(env=mail.env)
    assert stopped.code == 123 and "is late" in stopped.stderr, stopped.stderr
    absorbed = project.replay("--live", "model", env=project.live_env | mail.env).report["absorbed"]
    assert [each["name"] for each in absorbed] == ["smtp message"] and len(mail.received) == 1
    forked = project.replay("--allow", "socket:localhost", env=mail.env)
    assert forked.code == 0 and len(mail.received) == 2 and "is late" in mail.received[1], forked.stderr


CHAT = """
import os, ssl, websocket, websockets.asyncio.client, websockets.sync.client, contextlib
url, tls = f"wss://localhost:{{os.environ['PORT']}}/chat", ssl.create_default_context(cafile=os.environ["CA"])
key = dict(Authorization="Bearer " + os.environ["APP_PASSWORD"])
async def main():
    async with {} as chat:
        print(await chat.recv())
        for message in ('{{"type": "ask"}}', "thanks " * 20000):
            await chat.send(message)
            print(await chat.recv(), await chat.recv())
"""


@pytest.mark.parametrize(
    ("loop", "connect"),
    [
        ("", "websockets.sync.client.connect(url, ssl=tls, additional_headers=key)"),
        ("", "contextlib.closing(websocket.create_connection(url, sslopt=dict(context=tls), header=key))"),
        ("asyncio", "websockets.asyncio.client.connect(url, ssl=tls, additional_headers=key)"),
        ("uvloop", "websockets.asyncio.client.connect(url, ssl=tls, additional_headers=key)"),
    ],
    ids=["websockets sync", "websocket-client", "websockets", "websockets uvloop"],
)
def test_websockets(project, chat, replays, loop, connect):
    output, steps = replays(chat, in_both_styles(CHAT.format(connect), loop))
    assert "THANKS" in output and steps == ["websocket open /chat", "websocket ask", "websocket text"]
    edit(project, '"ask"', '"tell"')
    replayed = project.replay()
    assert replayed.code == 123 and "$.send.type" in replayed.stderr and len(chat.received) == 2, replayed.stderr


APP = """
import asyncio, json, os
{}
async def app(scope, receive, send):
    if scope["type"] == "lifespan":
        await receive()
        await start()
        await send(dict(type="lifespan.startup.complete"))
        await receive()
        return await send(dict(type="lifespan.shutdown.complete"))
    user = json.loads((await receive())["body"])["user"]
    found = await asyncio.gather(*(look(f"{{user}} {{n}}") for n in range(2)))
    await send(dict(type="http.response.start", status=200, headers=[]))
    await send(dict(type="http.response.body", body=repr(found).encode()))
"""
POOLS = {
    "pymongo": """
import pymongo
client = pymongo.MongoClient(os.environ["MONGO_URL"], maxPoolSize=3)
async def start():
    client.admin.command("ping")
def visit(user):
    client.shop.visits.insert_one(dict(user=user))
    return client.shop.visits.find_one(dict(user=user))
async def look(user):
    return await asyncio.to_thread(visit, user)
""",
    "pymongo async": """
import pymongo
client = pymongo.AsyncMongoClient(os.environ["MONGO_URL"], maxPoolSize=3)
async def start():
    pass
async def look(user):
    await client.shop.visits.insert_one(dict(user=user))
    return await client.shop.visits.find_one(dict(user=user))
""",
    "aiomysql": f"""
import aiomysql
async def start():
    global pool
    pool = await aiomysql.create_pool(1, 3, user="app", password=os.environ["APP_PASSWORD"], autocommit=True, {TCP})
async def look(user):
    async with pool.acquire() as db, db.cursor() as cursor:
        await cursor.execute("select %s, uuid(), sleep(0.002)", [user])
        return await cursor.fetchone()
""",
    "sqlalchemy pymysql": """
from sqlalchemy import create_engine, text
url = f"mysql+pymysql://app:{os.environ['APP_PASSWORD']}@127.0.0.1:{os.environ['PORT']}/mysql"
engine = create_engine(url, pool_size=2, max_overflow=1, pool_pre_ping=True)
async def start():
    pass
def visit(user):
    with engine.begin() as db:
        return db.execute(text("select :user, uuid(), sleep(0.002)"), dict(user=user)).one()
async def look(user):
    return await asyncio.to_thread(visit, user)
""",
}


@pytest.mark.parametrize("pool", POOLS)
def test_each_request_that_shared_a_pool_replays_alone(request, project, pool):
    server = request.getfixturevalue("mongodb" if "mongo" in pool else "mysql")
    project.write("app.py", APP.format(POOLS[pool]))
    service = Service(project, UVICORN, env=server.env)
    answers = service.post_all(["/"] * 4) + service.post_all(["/"])
    log = service.stop()
    assert [status for status, _ in answers] == [200] * 5, log
    tapes = [row["path"] for row in rows(project)]
    assert [len(users_on(tape)) for tape in tapes] == [1] * 5, log
    connections = server.connections()
    assert_all_replay(project, tapes)
    assert server.connections() == connections
