"""Programs that compute with what the tape holds only as a placeholder."""

import base64
import hashlib
import json
import secrets
import zlib

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from support.world import Reply

from dejarun import _settings
from dejarun._kinds.http.checksums import refitted
from dejarun._redaction.redactor import Redactor, neutral
from dejarun._tape.reader import read

KEYS = {
    "RS256": lambda: rsa.generate_private_key(65537, 2048),
    "ES384": lambda: ec.generate_private_key(ec.SECP384R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate,
}


def pem(key, form=serialization.PrivateFormat.PKCS8):
    return key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption()).decode()


def b64(data):
    return base64.b64encode(data).decode()


def segment(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def assert_not_on_tape(project, *texts):
    held = repr(read(project.tape).records)
    assert [text for text in texts if text in held] == []


@pytest.mark.frameworks
def test_a_service_accounts_key_file(project, roundtrip, world):
    token, key = f"ya29.{secrets.token_hex(20)}", pem(KEYS["RS256"]())
    world.route("/token", lambda _: {"access_token": token, "expires_in": 3600})
    account = {"client_email": "shop@example.invalid", "private_key": key, "token_uri": f"{world.url}/token"}
    (file := project.outside / "account.json").write_text(json.dumps(account))
    source = """
        import os, sys
        from google.auth.transport.requests import AuthorizedSession
        from google.oauth2.service_account import Credentials
        account = Credentials.from_service_account_file(sys.argv[1], scopes=["shop"])
        print(AuthorizedSession(account).get(os.environ["WORLD_URL"] + "/random").json())
    """
    roundtrip(source, file, between=file.unlink)
    assertion = next(request.body for request in world.requests if request.path == "/token").decode()
    assert_not_on_tape(project, token, *key.splitlines()[1:-2], assertion.split(".")[2][:40])


@pytest.mark.frameworks
@pytest.mark.parametrize("algorithm", KEYS)
def test_a_token_that_the_program_signs(project, roundtrip, algorithm):
    source = """
        import os, sys, time, httpx, jwt
        token = jwt.encode({"iat": int(time.time())}, os.environ["APP_PRIVATE_KEY"], sys.argv[1])
        print(httpx.post(os.environ["WORLD_URL"] + "/random", json={"assertion": token}).json())
    """
    roundtrip(source, algorithm, env={"APP_PRIVATE_KEY": (key := pem(KEYS[algorithm]()))})
    assert_not_on_tape(project, key.splitlines()[1])


def test_an_openssh_key_loads_and_a_broken_one_fails_again(project, roundtrip):
    (project.outside / "id").write_text(key := pem(KEYS["ES384"](), serialization.PrivateFormat.OpenSSH))
    source = """
        import sys
        from cryptography.hazmat.primitives.serialization import load_pem_private_key, load_ssh_private_key
        for load in (load_pem_private_key, load_ssh_private_key):
            try:
                print(load(open(sys.argv[1], "rb").read(), None).curve.name)
            except ValueError:
                print("unreadable")
    """
    recorded, _ = roundtrip(source, project.outside / "id")
    assert recorded.stdout.split() == ["unreadable", "secp384r1"]
    assert_not_on_tape(project, *key.splitlines()[1:-2])


@pytest.mark.frameworks
def test_the_claims_of_a_token_are_read_and_its_signature_is_checked(project, roundtrip, world):
    import jwt

    secret, inner = secrets.token_hex(20), secrets.token_hex(12)
    good, forged = (jwt.encode({"sub": "ann", "api_key": inner}, key) for key in (secret, secrets.token_hex(20)))
    world.route("/login", lambda _: {"access_token": good, "other": forged})
    source = """
        import os, httpx, jwt
        for token in httpx.get(os.environ["WORLD_URL"] + "/login").json().values():
            print(jwt.decode(token, options={"verify_signature": False})["sub"])
            try:
                print(jwt.decode(token, os.environ["JWT_SECRET"], ["HS256"])["sub"])
            except jwt.InvalidSignatureError:
                print("forged")
            httpx.get(os.environ["WORLD_URL"] + "/random", headers={"Authorization": f"Bearer {token}"})
    """
    recorded, _ = roundtrip(source, env={"JWT_SECRET": secret})
    assert recorded.stdout.split() == ["ann", "ann", "ann", "forged"]
    assert_not_on_tape(project, secret, inner, *good.split(".")[1:], forged.split(".")[2])


@pytest.mark.parametrize("size", [16, 32, 48, 64, 256])
def test_a_token_keeps_its_length_and_its_harmless_claims(tmp_path, size):
    redactor = Redactor(_settings.load(str(tmp_path)))
    redactor.learn("SHOP_SECRET", known := "f3Kd8Fs1Jg6Ty0Ue4Ia9")
    claims = {"sub": "ann", "note": known, "password": "h7Lm2Qr9Zx4Vb1Nc"}
    signature = segment(hashlib.shake_128(b"seed").digest(size))
    token = ".".join([segment(b'{"alg":"HS256"}'), segment(json.dumps(claims).encode()), signature])

    redacted = redactor.data(token)
    _, payload, hidden = (base64.urlsafe_b64decode(part + "==") for part in redacted.split("."))
    assert {name: value[:8] for name, value in json.loads(payload).items()} == {
        "sub": "ann",
        "note": "REDACTED",
        "password": "REDACTED",
    }
    assert len(redacted) == len(token) and signature[:8] not in redacted
    assert redacted.endswith(segment(hidden)), "strict parsers take only canonical base64"
    assert redactor.data(redacted) == redacted and neutral(redacted) == "REDACTED"


# The check values of the catalogue of CRC algorithms are those of the text 123456789.
@pytest.mark.parametrize(
    ("name", "recorded", "expected"),
    [
        ("x-amz-checksum-crc32c", "AAAAAA==", b64(bytes.fromhex("e3069283"))),
        ("x-amz-checksum-crc64nvme", "AAAAAAAAAAA=", b64(bytes.fromhex("ae8b14860a799888"))),
        ("x-amz-checksum-crc32", "AAAAAA==-3", "AAAAAA==-3"),
        ("X-Goog-Hash", f"crc32c=AAAAAA==, md5={b64(bytes(16))}", "crc32c=4waSgw==, md5=JfnnlDI7RTiF9RgfG2JNCw=="),
        ("X-Checksum-Md5", "0" * 32, "25f9e794323b453885f5181f1b624d0b"),
        ("ETag", f'"{"0" * 32}-2"', f'"{"0" * 32}-2"'),
        ("X-Request-Id", "0" * 32, "0" * 32),
    ],
)
def test_a_checksum_is_made_again_in_its_own_form(name, recorded, expected):
    assert refitted(name, recorded, b"123456789") == expected


@pytest.fixture
def key_in_an_object(world):
    body = json.dumps({"region": "eu", "api_key": (key := secrets.token_hex(16))}).encode()
    headers = {
        "ETag": f'"{hashlib.md5(body).hexdigest()}"',
        "Content-MD5": b64(hashlib.md5(body).digest()),
        "Digest": f"SHA-256={b64(hashlib.sha256(body).digest())}",
        "Content-Digest": f"sha-256=:{b64(hashlib.sha256(body).digest())}:",
        "x-amz-checksum-crc32": b64(zlib.crc32(body).to_bytes(4)),
    }
    world.route("/shop/settings", lambda _: Reply(body, headers=headers))
    return key


FETCH = {
    "urllib": "import urllib.request; reply = urllib.request.urlopen(URL); body = reply.read()",
    "httpx": "import httpx; reply = httpx.get(URL); body = reply.content",
    "aiohttp": """
import aiohttp, asyncio
async def get():
    async with aiohttp.request("GET", URL) as reply:
        return reply, await reply.read()
reply, body = asyncio.run(get())""",
}


@pytest.mark.parametrize("client", FETCH)
def test_checksums_fit_a_redacted_body(project, roundtrip, key_in_an_object, client):
    roundtrip(f"""
import base64, hashlib, os
URL = os.environ["WORLD_URL"] + "/shop/settings"
{FETCH[client]}
md5, sha = hashlib.md5(body), base64.b64encode(hashlib.sha256(body).digest()).decode()
assert reply.headers["ETag"].strip('"') == md5.hexdigest()
assert base64.b64decode(reply.headers["Content-MD5"]) == md5.digest()
assert (reply.headers["Digest"], reply.headers["Content-Digest"]) == ("SHA-256=" + sha, "sha-256=:" + sha + ":")
""")
    assert_not_on_tape(project, key_in_an_object)


@pytest.mark.frameworks
def test_an_object_is_read_from_s3_and_written_back(project, roundtrip, tls_world):
    body = json.dumps({"api_key": (key := secrets.token_hex(16))}).encode()
    headers = {"ETag": f'"{hashlib.md5(body).hexdigest()}"', "x-amz-checksum-crc32": b64(zlib.crc32(body).to_bytes(4))}
    tls_world.route(
        "/shop/settings", lambda request: Reply(body, headers=headers) if request.method == "GET" else Reply()
    )
    source = """
        import os, boto3
        s3 = boto3.client("s3", "us-east-1", endpoint_url=os.environ["WORLD_URL"])
        found = s3.get_object(Bucket="shop", Key="settings")
        s3.put_object(Bucket="shop", Key="settings", Body=found["Body"].read(), IfMatch=found["ETag"])
        print(found["ETag"])
    """
    roundtrip(source, env={"AWS_ACCESS_KEY_ID": "FAKEACCESSKEYID", "AWS_SECRET_ACCESS_KEY": secrets.token_hex(20)})
    assert b"x-amz-checksum-" in tls_world.requests[-1].body
    assert_not_on_tape(project, key)
