"""Tapes reach S3 whatever happens on the way, and never replace one another."""

import os
import shutil
import signal
import sys

from support.project import DEJARUN
from support.service import GUNICORN, Service, rows
from support.world import Reply

APP = """
def app(environ, start_response):
    start_response(environ["PATH_INFO"][1:] + " Done", [])
    return [b"done"]
"""


def spooled(project):
    return sorted(path.name for path in project.path.glob(".dejarun/s3*/*.tape"))


def uploaded(s3):
    return sorted(name for name in s3.objects() if name.endswith(".tape"))


def test_an_outage_and_a_restart_lose_nothing(project, seaweed):
    project.env |= seaweed.new_store()
    project.write("app.py", APP)

    def start():
        return Service(project, (*GUNICORN, "--workers", "2"), "--keep", "failures")

    def send(service):
        assert [status for status, _ in service.post_all(["/200", "/500"] * 5)] == [200, 500] * 5

    send(service := start())
    service.wait_for(lambda: len(uploaded(seaweed)) == 5)
    seaweed.relay.mode = "deaf"
    send(service)
    service.wait_for(lambda: "nothing is lost" in service.log)
    seaweed.relay.mode = "down"
    send(service)
    assert len(spooled(project)) >= 10 and service.log.count("nothing is lost") == 1
    os.killpg(service.process.pid, signal.SIGKILL)

    send(service := start())
    seaweed.relay.mode = "up"
    service.wait_for(lambda: len(uploaded(seaweed)) == 20)
    send(service)
    service.stop()
    assert spooled(project) == [] and len(uploaded(seaweed)) == 25

    shutil.rmtree(project.path / ".dejarun")  # as on another machine
    found = rows(project)
    assert (len(found), sum(row["failed"] and row["path"].startswith("s3://") for row in found)) == (50, 25)
    assert project.dejarun("replay", rows(project, "--failed")[7]["path"]).code == 0


def test_install_uploads_from_a_process_of_its_own(project, seaweed):
    project.env |= seaweed.new_store()
    source = "import dejarun\ndejarun.install(each='agent:handle')\ndef handle(): pass\nhandle()"
    result = project.python(source)  # it returns when the uploader has closed their standard error
    assert result.code == 0 and len(uploaded(seaweed)) == 1 and spooled(project) == [], result.stderr


def test_without_credentials_or_a_bucket_a_tape_waits(project, seaweed):
    project.env |= seaweed.new_store()
    for env, cause in [
        ({"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}, "no credentials"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "refuses these credentials"),
    ]:
        result = project.dejarun("record", "--", sys.executable, "-c", "print('ran')", env=env)
        assert (result.code, result.stdout) == (0, "ran\n") and cause in result.stderr, result.stderr
        listed = project.dejarun("ls", env=env)
        assert listed.code == 2 and cause in listed.stderr
    assert "no such bucket" in project.dejarun("ls", env={"DEJARUN_STORE": "s3://absent"}).stderr
    assert len(spooled(project)) == len(rows(project)) == len(uploaded(seaweed)) == 2 and spooled(project) == []


def test_eight_racing_writers_overwrite_nothing(project, moto):
    project.env |= moto.new_store()
    spools, contents = [], []
    for n in range(8):  # each has a tape of its own, and one whose name all the others use too
        project.record(f"print({n})")
        spools.append(spool := project.outside / str(n) / f"s3%tapes%{moto.prefix.replace('/', '%')}")
        spool.mkdir(parents=True)
        contents.append(project.tape.read_bytes())
        for name in ("contested.tape", f"own-{n}.tape"):
            shutil.copy(project.tape, spool / name)
    writers = [project.start(*DEJARUN, "ls", env={"DEJARUN_SPOOL": spool.parent}) for spool in spools]
    said = [writer.communicate()[1].decode() for writer in writers]
    objects = moto.objects()
    assert [objects[f"own-{n}.tape"] for n in range(8)] == contents
    winner = contents.index(objects["contested.tape"])
    for n, spool in enumerate(spools):
        assert (spool / "contested.tape").exists() == ("another tape of that name" in said[n]) == (n != winner)
    assert len(rows(project)) == 9


def test_a_tape_that_is_refused_holds_up_no_other(project, world):
    def bucket(request):
        if request.method == "GET":
            return Reply("<ListBucketResult></ListBucketResult>")
        if len(request.body) > 50_000:
            return Reply("<Error><Code>EntityTooLarge</Code></Error>", 400)
        return Reply(headers={"ETag": '"1"'})

    project.write("agent.py", "import os, sys\nos.urandom(int(sys.argv[1]))\n")
    (spool := project.path / ".dejarun/s3%tapes%shop").mkdir(parents=True)
    for name, size in (("1-large", 100_000), ("2-small", 8)):
        assert project.dejarun("record", "-o", spool / f"{name}.tape", "--", "python", "agent.py", size).code == 0
        world.route(f"/tapes/shop/{name}.tape")(bucket)
    world.route("/tapes")(bucket)
    env = {"DEJARUN_STORE": "s3://tapes/shop", "AWS_ENDPOINT_URL": world.url, "AWS_REGION": "us-east-1"}
    listed = project.dejarun("ls", env=env | {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "0" * 20})
    assert spooled(project) == ["1-large.tape"] and "1-large.tape is not uploaded" in listed.stderr


def test_erase_names_a_bucket_that_keeps_old_versions(project, moto):
    project.env |= moto.new_store()
    moto.client.put_bucket_versioning(Bucket="tapes", VersioningConfiguration={"Status": "Enabled"})
    assert project.dejarun("record", "--label", "user=7", "--", "python", project.write("agent.py", "")).code == 0
    for _ in range(2):
        erased = project.dejarun("erase", "--label", "user=7", "--yes")
        assert (erased.code, uploaded(moto)) == (1, []) and "keeps old versions" in erased.stdout


def test_an_update_adds_a_successor_to_the_bucket(project, seaweed):
    project.env |= seaweed.new_store()
    project.write("app.py", "def handle():\n    return 1\nif __name__ == '__main__':\n    handle()\n")
    assert project.dejarun("record", "--each", "app:handle", "--", "python", "app.py").code == 0
    (old,) = rows(project)
    project.write("app.py", "def handle():\n    return 2 - 1\n")
    assert project.dejarun("test", "--update").code == 0
    shutil.rmtree(project.path / ".dejarun")  # as on another machine
    assert [row["replaces"] for row in rows(project)] == [None, old["id"]] and len(uploaded(seaweed)) == 2
    assert "1 tape at the decision level: 1 same" in project.dejarun("test").stdout
