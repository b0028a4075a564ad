import os
import shutil
import signal

import pytest
from support.project import OFFLINE_ENV, Project
from support.world import World

os.environ.update(OFFLINE_ENV)
# Under nohup or `&` these are ignored, and every child would inherit that. A handler is not inherited.
for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def _fail_if_skipped(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"In CI a skip is a failure: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


@pytest.fixture
def world():
    world = World()
    yield world
    world.stop()


@pytest.fixture
def project(tmp_path, world):
    project = Project(tmp_path.resolve(), world)
    yield project
    project.close()


@pytest.fixture
def tls_world(tmp_path, project):
    """A second world, over HTTPS. The project's recordings go to it, and trust it."""
    world = World(tls_folder=tmp_path)
    project.use(world)
    yield world
    world.stop()


@pytest.fixture
def roundtrip(request, project, world):
    """Record a program, call `between`, replay it with no keys and no input, and check that the two runs agree."""
    worlds = [world, *([request.getfixturevalue("tls_world")] if "tls_world" in request.fixturenames else [])]

    def roundtrip(source, *args, env=None, stdin=None, between=None):
        recorded = project.record(source, *args, env=env, stdin=stdin)
        assert recorded.code != 125, recorded.stderr
        if between:
            between()
        hits = [each.hits for each in worlds]
        replayed = project.replay()
        said = f"\n--- recording\n{recorded.stderr}\n--- replay\n{replayed.stderr}"
        assert replayed.code == recorded.code, said
        assert replayed.stdout == recorded.stdout, said
        assert replayed.report["verdict"] == "reproduced", said
        assert [each.hits for each in worlds] == hits, "the replay reached the world"
        return recorded, replayed

    return roundtrip


@pytest.fixture
def redis_server(tmp_path, project):
    """The project's recordings find it in `REDIS_URL`."""
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not on PATH")
    from support.redis_server import RedisServer

    server = RedisServer(tmp_path)
    project.live_env["REDIS_URL"] = server.url
    yield server
    server.stop()


@pytest.fixture(scope="session")
def postgres():
    if not (shutil.which("initdb") and shutil.which("postgres")):
        pytest.skip("PostgreSQL's initdb and postgres are not on PATH")
    from support.postgres import Postgres

    server = Postgres()
    yield server
    server.remove()


@pytest.fixture
def shop(postgres, project, roundtrip):
    """A database that the project's recordings find in `DATABASE_URL`."""
    from support.postgres import Shop

    return Shop(postgres, project, roundtrip)
