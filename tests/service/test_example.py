"""The example service under load, on real PostgreSQL and Redis servers."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.postgres import Postgres
from support.service import UVICORN, Service, assert_all_replay, rows, users_on

import dejarun

EXAMPLE = Path(__file__).parents[2] / "examples" / "service" / "app.py"


def test_every_failure_among_2000_requests_replays_with_all_servers_stopped(project, world, postgres, redis_server):
    shutil.copy(EXAMPLE, project.path)
    database = Postgres()  # one of its own, to be stopped
    try:
        flags = ("--keep", "failures", "--sample", "0.005")
        service = Service(project, UVICORN, *flags, env={"DATABASE_URL": database.url()})
        with ThreadPoolExecutor(100) as pool:
            statuses = list(pool.map(lambda n: service.post("/refunds", order=n)[0], range(1, 2001)))
        log = service.stop()
        assert statuses == [200 if n % 100 else 500 for n in range(1, 2001)], log
        assert database.query("select count(*) from refunds") == [(1980,)]
    finally:
        database.remove()
    redis_server.stop(), world.stop()
    assert "not captured" not in log and "requests: 2000, " in log and "lost" not in log

    found = rows(project)
    assert len(found) == 2000 and all(row["tokens"]["input"] == 22 and row["tools"] for row in found)
    assert [row["exception"] for row in found if row["failed"] and row["path"]] == ["AttributeError"] * 20
    tapes = [row["path"] for row in found if row["path"]]
    assert len(set().union(*map(users_on, tapes))) == len(tapes) and all(len(users_on(tape)) == 1 for tape in tapes)
    assert len({len(dejarun.open(tape).steps) for tape in tapes}) == 1  # on a new connection or on an old one
    project.move()
    assert_all_replay(project, [row["path"] for row in rows(project) if row["path"]])
