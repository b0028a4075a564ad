"""A service under `dejarun record --each`, its clients, and its tapes."""

import http.client
import json
import re
import secrets
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from dejarun._tape.reader import read
from support.project import DEJARUN, TIME_LIMIT

UVICORN = (sys.executable, "-m", "uvicorn", "app:app", "--loop", "uvloop", "--no-access-log", "--port", "{port}")
GUNICORN = (sys.executable, "-m", "gunicorn", "app:app", "--bind", "127.0.0.1:{port}")


def new_user():
    return f"user-{secrets.token_hex(6)}"


def users_on(tape):
    """Every request carries a user of its own, so a tape must name one."""
    recording = read(tape)
    return set(re.findall(r"user-[0-9a-f]{12}", repr([recording.header, recording.records])))


def rows(project, *flags):
    result = project.dejarun("ls", "--json", *flags)
    assert result.code == 0, result.stderr
    return json.loads(result.stdout)


def replay(project, tape, *flags):
    project.tape = tape
    return project.replay(*flags)


def assert_all_replay(project, tapes, *flags):
    """With no keys and no addresses in the environment. Standard error has the exceptions that are reproduced."""
    result = project.dejarun("test", *tapes, "--level", "exact", "--json", *flags)
    found = json.loads(result.stdout or "{}").get("tapes", [])
    others = [f"{each['tape']}: {each['message']}" for each in found if each["verdict"] != "same"]
    assert (others, len(found)) == ([], len(tapes)), "\n\n".join(others[:3]) or result.stderr


class Service:
    def __init__(self, project, command, *flags, each="app:app", env=None, **options):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self._log = project.outside / "service.log"
        words = [str(word).replace("{port}", str(self.port)) for word in command]
        launcher = (*DEJARUN, "record", "--each", each, *flags, "--") if each else ()
        with open(self._log, "wb") as log:
            env = project.live_env | (env or {})
            self.process = project.start(*launcher, *words, env=env, stdout=log, stderr=log, **options)
        self.wait_for(self._is_listening)

    @property
    def log(self):
        return self._log.read_text()

    def _is_listening(self):
        assert self.process.poll() is None, self.log
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def wait_for(self, condition):
        deadline = time.monotonic() + TIME_LIMIT
        while not condition():
            assert time.monotonic() < deadline, self.log
            time.sleep(0.05)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIME_LIMIT)

    def post(self, path, headers=None, **fields):
        """Returns the status and the body."""
        connection = self.connect()
        try:
            body = json.dumps({"user": new_user(), **fields})
            connection.request("POST", path, body, {"content-type": "application/json", **(headers or {})})
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def post_all(self, paths, at_once=20):
        with ThreadPoolExecutor(at_once) as pool:
            return list(pool.map(self.post, paths))

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        self.process.wait(TIME_LIMIT)
        return self.log
