"""S3 on loopback: SeaweedFS or moto, behind a relay that can be cut."""

import json
import secrets
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress

import boto3
from botocore.config import Config

from support.project import OFFLINE_ENV, TIME_LIMIT


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Relay:
    """With `mode` "down" it drops every connection. With "deaf" a request arrives, and its reply is lost."""

    def __init__(self, port):
        self.mode, self._to = "up", port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self._to)) as server:
            (back := threading.Thread(target=self._pump, args=(server, client, ("up",)), daemon=True)).start()
            self._pump(client, server, ("up", "deaf"))
            back.join()

    def _pump(self, source, sink, modes):
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and self.mode in modes:
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


class S3:
    """Attributes: `client`, for the test's own use; `relay`."""

    def __init__(self, kind, folder):
        self._keys = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16)}
        port, *ports = _free_ports(8)
        if kind == "moto":
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
        else:
            keys = [{"accessKey": "tester", "secretKey": self._keys["AWS_SECRET_ACCESS_KEY"]}]
            identity = {"name": "tester", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
            (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
            names = [f"-{part}.port{grpc}" for part in ("master", "volume", "filer") for grpc in ("", ".grpc")]
            command = ["weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
            command += [f"{name}={n}" for name, n in zip([*names, "-s3.port.grpc"], ports, strict=True)]
            command += ["-s3", f"-s3.port={port}", "-s3.config=s3.json", "-s3.port.iceberg=0", "-volume.max=200"]
            command += ["-master.volumeSizeLimitMB=8", "-master.peers=none"]
        with open(folder / "log", "w") as log:
            self._process = subprocess.Popen(list(map(str, command)), cwd=folder, stdout=log, stderr=log)
        options = Config(retries={"total_max_attempts": 1})
        session = boto3.Session(*self._keys.values(), region_name="us-east-1")
        self.client = session.client("s3", endpoint_url=f"http://127.0.0.1:{port}", config=options)
        deadline = time.monotonic() + TIME_LIMIT
        while not self._is_ready():
            assert self._process.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-3000:]
            time.sleep(0.2)
        self.relay = Relay(port)

    def _is_ready(self):
        with suppress(Exception):
            with suppress(self.client.exceptions.BucketAlreadyOwnedByYou, self.client.exceptions.BucketAlreadyExists):
                self.client.create_bucket(Bucket="tapes")
            return self.client.put_object(Bucket="tapes", Key="ready", Body=b"yes")

    def new_store(self):
        """The variables that name an empty store."""
        self.prefix, self.relay.mode = f"team/{secrets.token_hex(4)}", "up"
        place = {"DEJARUN_STORE": f"s3://tapes/{self.prefix}", "AWS_ENDPOINT_URL": self.relay.url}
        return OFFLINE_ENV | self._keys | place

    def objects(self):
        found = self.client.list_objects_v2(Bucket="tapes", Prefix=self.prefix + "/").get("Contents", ())
        return {
            key.removeprefix(self.prefix + "/"): self.client.get_object(Bucket="tapes", Key=key)["Body"].read()
            for key in (each["Key"] for each in found)
            if not key.endswith("/")
        }

    def stop(self):
        self.relay.close()
        self.client.close()
        self._process.kill()
        self._process.wait()
