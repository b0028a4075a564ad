"""Real MongoDB, MySQL, SMTP and WebSocket servers on loopback. Most ask for a password, and offer TLS.

`env` is for the programs that use one, and `connections()` counts those that it has accepted.
"""

import secrets
import shutil
import socket
import ssl
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import trustme

from support.project import TIME_LIMIT


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class _Server(ExitStack):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(prefix="server-"))  # short enough for a Unix socket's path
        self.callback(shutil.rmtree, self.folder)
        self.password, self.port = secrets.token_hex(12), free_port()
        authority = trustme.CA()
        self.ca, self.key = self.folder / "ca.pem", self.folder / "key.pem"
        authority.cert_pem.write_to_path(self.ca)
        authority.issue_cert("127.0.0.1", "localhost").private_key_and_cert_chain_pem.write_to_path(self.key)
        self.env = {"PORT": self.port, "APP_PASSWORD": self.password, "CA": self.ca, "FOLDER": self.folder}

    def tls(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.key)
        return context

    def launch(self, *command, ready):
        log = self.folder / "log"
        with log.open("w") as file:
            process = self.enter_context(subprocess.Popen(list(map(str, command)), stdout=file, stderr=file))
        self.callback(process.kill)
        deadline = time.monotonic() + TIME_LIMIT
        while ready not in (said := log.read_text()):
            assert process.poll() is None and time.monotonic() < deadline, said
            time.sleep(0.05)


class MongoDB(_Server):
    """`client` is for the test's own use."""

    def __init__(self):
        import pymongo

        super().__init__()
        self.launch(
            *("mongod", "--dbpath", self.folder, "--bind_ip", "127.0.0.1", "--port", self.port, "--auth"),
            *("--unixSocketPrefix", self.folder, "--tlsMode", "allowTLS", "--tlsCertificateKeyFile", self.key),
            *("--tlsCAFile", self.ca, "--tlsAllowConnectionsWithoutCertificates"),
            ready="Waiting for connections",
        )
        with pymongo.MongoClient("127.0.0.1", self.port) as first:
            first.admin.command("createUser", "app", pwd=self.password, roles=["root"])
        self.env["MONGO_URL"] = url = f"mongodb://app:{self.password}@localhost:{self.port}/"
        self.client = self.enter_context(pymongo.MongoClient(url, serverMonitoringMode="poll", maxPoolSize=1))

    def connections(self):
        return self.client.admin.command("serverStatus")["connections"]["totalCreated"]


class ReplicaSet(_Server):
    """MongoDB as transactions and retried writes need it. It asks for no password."""

    def __init__(self):
        import pymongo

        super().__init__()
        options = ("--bind_ip", "127.0.0.1", "--port", self.port, "--nounixsocket", "--replSet", "one")
        self.launch("mongod", "--dbpath", self.folder, *options, ready="Waiting for connections")
        host = f"127.0.0.1:{self.port}"
        with pymongo.MongoClient(host, directConnection=True) as first:
            first.admin.command("replSetInitiate", {"_id": "one", "members": [{"_id": 0, "host": host}]})
        self.env["MONGO_URL"] = url = f"mongodb://{host}/?replicaSet=one"
        self.client = self.enter_context(pymongo.MongoClient(url))


class MySQL(_Server):
    def __init__(self):
        import pymysql

        super().__init__()
        common = ("mysqld", "--no-defaults", "--user=root", f"--datadir={self.folder}/data", "--mysqlx=OFF")
        common += ("--performance-schema=OFF", "--skip-log-bin", "--innodb-flush-method=nosync")
        common += ("--innodb-redo-log-capacity=8M", "--innodb-doublewrite=OFF")
        common += (f"--ssl-ca={self.ca}", f"--ssl-cert={self.key}", f"--ssl-key={self.key}")
        subprocess.run([*common, "--initialize-insecure"], check=True, capture_output=True)
        path = f"{self.folder}/mysql.sock"
        self.launch(*common, "--bind-address=127.0.0.1", f"--port={self.port}", f"--socket={path}", ready="ready for")
        self._root = self.enter_context(pymysql.connect(unix_socket=path, user="root", autocommit=True))
        self.query(f"create user app identified by '{self.password}'")
        self.query("grant all on *.* to app")

    def query(self, sql):
        with self._root.cursor() as cursor:
            cursor.execute(sql)
            return list(cursor.fetchall())

    def connections(self):
        return int(self.query("show status like 'Connections'")[0][1])


class Mail(_Server):
    """`received` has the text of each message."""

    def __init__(self):
        from aiosmtpd.controller import Controller
        from aiosmtpd.smtp import AuthResult

        super().__init__()
        self.received, self._greeted = [], 0

        def check(server, session, envelope, mechanism, login):
            return AuthResult(success=login.password == self.password.encode(), handled=False)

        options = {"tls_context": self.tls(), "authenticator": check, "auth_required": True}
        controller = Controller(self, "127.0.0.1", self.port, server_hostname="mail.test", **options)
        controller.start()
        self.callback(controller.stop)

    async def handle_EHLO(self, server, session, envelope, hostname, responses):
        session.host_name = hostname
        self._greeted += 1
        return responses

    async def handle_DATA(self, server, session, envelope):
        self.received.append(envelope.content.decode())
        return f"250 queued as {secrets.token_hex(4)}"

    def connections(self):
        return self._greeted


class Chat(_Server):
    """A WebSocket that answers each message twice, and never alike. `received` has the messages."""

    def __init__(self):
        import websockets
        from websockets.sync.server import serve

        super().__init__()
        self.received, self._accepted = [], 0

        def talk(connection):
            self._accepted += 1
            with suppress(websockets.ConnectionClosed):
                assert connection.request.headers["Authorization"] == f"Bearer {self.password}"
                connection.send(f"welcome {secrets.token_hex(4)}")
                for message in connection:
                    self.received.append(message)
                    connection.send(message.upper())
                    connection.send(secrets.token_bytes(4))

        server = serve(talk, "127.0.0.1", self.port, ssl=self.tls())
        thread = threading.Thread(target=server.serve_forever, daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(server.shutdown)

    def connections(self):
        return self._accepted
