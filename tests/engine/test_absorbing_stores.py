"""Every kind of store has its bookkeeping absorbed. Real servers show that no write reaches them."""

import itertools
import shutil

import pytest
from support import socket_servers
from support.plain_model import completion, serve

pytestmark = pytest.mark.servers

CONVERSATION = """
for question in ("Hello", "And then?"):
    earlier = load()
    save(net.chat(f"{earlier} {question}")["content"])
    print(earlier)
"""
REDIS = "import net, os, redis\nr = redis.from_url(os.environ['REDIS_URL'])\n"
PSYCOPG = """
import net, os, psycopg
db = psycopg.connect(os.environ["DATABASE_URL"])
def load():
    return db.execute("select said from history where thread = %s order by id", ("t",)).fetchall()
def save(text):
    db.execute("insert into history(thread, said) values (%s, %s::text)", ("t", text))
    db.commit()
"""
MONGODB = """
import net, os, pymongo
history = pymongo.MongoClient(os.environ["MONGO_URL"]).shop.history
load = lambda: history.count_documents({})
save = lambda text: history.insert_one({"said": text})
"""
MYSQL = """
import net, os, pymysql
db = pymysql.connect(user="app", password=os.environ["APP_PASSWORD"], host="127.0.0.1", port=int(os.environ["PORT"]))
for sql in ("create database if not exists chat", "use chat", "create table if not exists history(said text)"):
    db.cursor().execute(sql)
load = lambda: db.cursor().execute("select * from history")
save = lambda text: (db.cursor().execute("insert into history values (%s)", (text,)), db.commit())
"""


@pytest.fixture(autouse=True)
def model(project, world):
    numbers = itertools.count(1)
    serve(project, world, lambda body: completion(f"It's reply {next(numbers)}."))


def fork(project, *flags):
    return project.replay(*flags, "--live", "model", env=project.live_env)


@pytest.mark.parametrize(
    "load, save, expected",
    [
        (
            "r.lrange('h:t', 0, -1)",
            "r.pipeline().rpush('h:t', text).expire('h:t', 99).execute()",
            '[b"It\'s reply 3."]',
        ),
        ("r.get('h:t')", "r.set('h:t', text)", 'b"It\'s reply 3."'),
        ("r.hgetall('h:t')", "r.hset('h:t', 'last', text)", "{b'last': b\"It's reply 3.\"}"),
        ("r.smembers('h:t')", "r.sadd('h:t', text)", None),
    ],
)
def test_redis(project, redis_server, load, save, expected):
    project.record(f"{REDIS}load = lambda: {load}\nsave = lambda text: {save}\n{CONVERSATION}")
    held = project.python(f"{REDIS}print(r.dump('h:t'))").stdout
    project.write("agent.py", f"{REDIS}load = lambda: {load}\nsave = lambda text: {save}\n{CONVERSATION}")
    done = fork(project)
    assert (done.code, done.stdout.splitlines()[1:]) == ((0, [expected]) if expected else (123, [])), done.stderr
    assert project.python(f"{REDIS}print(r.dump('h:t'))").stdout == held


def test_postgresql(project, shop):
    shop.query("create table history(id serial, thread text, said text)")
    shop.query("insert into history(thread, said) values ('t', 'Old.')")
    project.record(PSYCOPG + CONVERSATION)
    done = fork(project)
    assert done.stdout.splitlines()[1:] == ["[('Old.',), (\"It's reply 3.\",)]"], done.stderr
    assert (len(done.report["absorbed"]), shop.query("select count(*) from history")) == (2, [(3,)])


@pytest.mark.parametrize("is_read_in_one, code", [(False, 0), (True, 123)])
def test_postgresql_in_a_pipeline(project, shop, is_read_in_one, code):
    shop.query("create table history(id serial, thread text, said text)")
    in_a_pipeline = "save = db.pipeline()(save)\n" + "load = db.pipeline()(load)\n" * is_read_in_one
    project.record(PSYCOPG + in_a_pipeline + CONVERSATION)
    done = fork(project)
    assert (done.code, done.stdout.splitlines()[1:]) == (code, ['[("It\'s reply 3.",)]'] * (not code)), done.stderr
    assert shop.query("select count(*) from history") == [(2,)]


@pytest.mark.parametrize("name, program, source", [("MongoDB", "mongod", MONGODB), ("MySQL", "mysqld", MYSQL)])
def test_a_store_on_a_socket(project, name, program, source):
    if not shutil.which(program):
        pytest.skip(f"{program} is not on PATH")
    with getattr(socket_servers, name)() as server:
        project.live_env |= server.env
        assert project.record(source + CONVERSATION).code == 0
        connections = server.connections()
        last = [step["n"] for step in project.show()["steps"] if step["kind"] == "model"][-1]
        ending, reading = fork(project, "--from", last), fork(project)
        assert (ending.code, len(ending.report["absorbed"])) == (0, 1), ending.stderr
        assert reading.code == 123 and "This reads history" in reading.stderr
        assert server.connections() == connections
