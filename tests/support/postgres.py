"""A real PostgreSQL server on loopback, which asks for a password."""

import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from difflib import unified_diff
from itertools import count
from pathlib import Path

from dejarun._tape.reader import read
from support.project import TIME_LIMIT


class Postgres:
    """Attributes: `port`, `password` (of the user `app`)."""

    def __init__(self):
        self.password = secrets.token_hex(12)
        self._names = count()
        self._folder = Path(tempfile.mkdtemp(prefix="postgres-"))  # pytest's own folders are closed to other users
        self._as = {"cwd": self._folder}
        (self._folder / "password").write_text(self.password)
        if os.geteuid() == 0:  # which the server refuses to be
            nobody = pwd.getpwnam("nobody")
            self._as |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (self._folder, self._folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        options = ["-U", "app", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run(["initdb", "-D", "data", *options], check=True, capture_output=True, **self._as)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self._server = None
        self.start()
        self.query(SHOP, "template1")

    def start(self):
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "fsync=off", "timezone=Europe/Paris"]
        settings += ["max_connections=200", "max_prepared_transactions=4", "log_connections=on"]
        command = ["postgres", "-D", "data", "-p", str(self.port), *(f"--{each}" for each in settings)]
        with (self._folder / "log").open("w") as log:
            self._server = subprocess.Popen(command, stdout=log, stderr=log, **self._as)
        deadline = time.monotonic() + TIME_LIMIT
        while "ready to accept connections" not in (said := (self._folder / "log").read_text()):
            assert self._server.poll() is None and time.monotonic() < deadline, said
            time.sleep(0.02)

    def stop(self):
        self._server.send_signal(signal.SIGINT)
        self._server.wait(TIME_LIMIT)

    def remove(self):
        self.stop()
        shutil.rmtree(self._folder)

    def url(self, database="postgres"):
        return f"postgresql://app:{self.password}@127.0.0.1:{self.port}/{database}"

    def query(self, sql, database="postgres"):
        """The rows of a statement, if it gives any."""
        import psycopg

        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.description and cursor.fetchall()

    def connections(self):
        """How many connections the server has received."""
        return (self._folder / "log").read_text().count("connection received")

    def create(self):
        """The name of a new database, which holds `SHOP`."""
        self.query(f"create database {(name := f'shop{next(self._names)}')}")
        return name


SHOP = """
    create type mood as enum ('good', 'bad');
    create type size as (width int, unit text);
    create table item (id serial primary key, name text unique not null, price numeric(6, 2));
    insert into item (name, price) values ('kettle', 19.90), ('mug', 4.50), ('pot', null);
    create view kinds as select
        1.50::numeric as amount, 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::uuid as key,
        '2024-03-31 01:30+00'::timestamptz as at, '2024-02-29'::date as day, '1 day 2 hours'::interval as took,
        '{"a": [1, null], "$": 2}'::jsonb as doc, array[[1, 2], [3, null]] as grid, int4range(1, 5) as span,
        '\\x00ff'::bytea as data, '10.0.0.1'::inet as address, 'good'::mood, (3, 'cm')::size, 'nan'::float, 'é' as word;
"""


class Shop:
    """A small database, and programs that use it."""

    def __init__(self, server, project, roundtrip):
        self._server, self._project, self._roundtrip = server, project, roundtrip
        self.name = server.create()
        project.live_env["DATABASE_URL"] = self.url = server.url(self.name)

    def query(self, sql):
        return self._server.query(sql, self.name)

    def reset(self):
        self._server.query(f"drop database {self.name} with (force)")
        self._server.query(f"create database {self.name}")

    @contextmanager
    def stopped(self):
        self._server.stop()
        try:
            yield
        finally:
            self._server.start()

    def run(self, source, *args):
        """The output of a program, which is the same without dejarun, recorded, and replayed without connecting."""
        plain = self._project.python(source, *args)
        assert plain.code == 0, plain.stderr
        self.reset()
        before = []
        recorded, replayed = self._roundtrip(source, *args, between=lambda: before.append(self._server.connections()))
        assert self._server.connections() == before[0] > 0, "the replay reached the server"
        changes = unified_diff(plain.stdout.splitlines(), recorded.stdout.splitlines(), n=0)
        assert recorded.stdout == plain.stdout, "\n".join([recorded.stderr, *changes])
        assert self._project.uncaptured() == []
        assert "Warning" not in replayed.stderr, replayed.stderr
        assert replayed.report["drift"] == []
        assert self._server.password not in repr(read(self._project.tape).records)
        return recorded.stdout

    def steps(self):
        return [step["name"] for step in self._project.show()["steps"] if step["kind"] == "db"]
