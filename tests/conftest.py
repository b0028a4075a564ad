import os
import shutil
import signal

import pytest
from support import tiers
from support.project import OFFLINE_ENV, Project
from support.world import World

os.environ.update(OFFLINE_ENV)
# Under nohup or `&` these are ignored, and every child would inherit that. A handler is not inherited.
for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help=f"leave out the tests marked {', '.join(tiers.MARKERS)}")


def _is_left_out(path, config):
    return config.getoption("quick") and path.match("test_*.py") and not tiers.is_quick_file(path)


def pytest_configure(config):
    for argument in config.args:
        path = (config.invocation_params.dir / argument.partition("::")[0]).resolve()
        if path.is_file() and path.is_relative_to(tiers.TESTS) and _is_left_out(path, config):
            raise pytest.UsageError(f"{path.name} has no quick tests. Run: scripts/test --all {argument}")


def pytest_ignore_collect(collection_path, config):
    return _is_left_out(collection_path, config) or None


@pytest.hookimpl(tryfirst=True)  # before `-m` and xdist read the markers
def pytest_collection_modifyitems(items, config):
    ours, marked = [item for item in items if item.path.is_relative_to(tiers.TESTS)], set()
    for item, markers in zip(ours, tiers.markers_for(ours), strict=True):
        for name in markers:
            item.add_marker(name)
            marked.add(item)
        if server := next((name for name in tiers.SHARED_SERVERS if name in item.fixturenames), None):
            item.add_marker(pytest.mark.xdist_group("seaweed" if server == "s3" else server))
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=list(marked))
        items[:] = [item for item in items if item not in marked]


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
    """Record a program, call `between`, replay it with no keys and no input, and check that the two runs agree.

    The program must exit with `code`, since a crash replays as well as anything else.
    """
    worlds = [world, *([request.getfixturevalue("tls_world")] if "tls_world" in request.fixturenames else [])]

    def roundtrip(source, *args, env=None, stdin=None, between=None, code=0):
        recorded = project.record(source, *args, env=env, stdin=stdin)
        assert recorded.code == code, recorded.stderr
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
def seaweed(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's weed is not on PATH")
    from support.s3 import S3

    yield (server := S3("seaweed", tmp_path_factory.mktemp("seaweed")))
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
