import base64
import gzip
import json
import random
import zlib
from urllib.parse import quote, quote_plus

import pytest
import zstandard

from dejarun._redaction import http, words
from dejarun._redaction.redactor import Redactor, neutral
from dejarun._settings import Settings
from dejarun._tape import reader
from dejarun._tape.records import Answer, Begin, Fact, Output, Sent, Turn
from dejarun._tape.writer import Writer

S = "q7Zp2Lx9Vb4Nc8Rt5Wm1"
PEM = f"-----BEGIN RSA PRIVATE KEY-----\n{S * 3}\n{S * 2}==\n-----END RSA PRIVATE KEY-----\n"
# Each holds S, or the password s3cr3t!x.
SECRET_TEXTS = [
    f"https://user:{S}@host/path",
    "redis://:s3cr3t!x@host:6379/0",
    "postgres://app:a@s3cr3t!x@host/db",
    f"https://{S}@host/repo.git",
    f"https://host/v1?q=1&api_key={S}&page=2",
    f"https://host/v1?key={S}",
    f"https://host/o?X-Amz-Signature={S}&a=1",
    f"grant_type=x&client_secret={S}",
    "password=s3cr3t!x&user=ann",
    f'{{"access_token": "{S}", "n": 1}}',
    f'{{"token":"{S}"}}',
    '{"password": "my \\"s3cr3t!x\\" }phrase"}',
    "{'apiKey': 's3cr3t!x'}",
    f'client = Client(api_key="{S}")',
    "A=1\nDB_PASSWORD=s3cr3t!x\nB=2\n",
    f'export SERVICE_TOKEN="{S}"\n',
    "[db]\npassword = s3cr3t!x\n",
    "db:\n  password: s3cr3t!x\n",
    "Server=db;User Id=app;Password=s3cr3t!x;Port=1",
    f"tool --api-key {S} --fast",
    "tool --password=s3cr3t!x",
    f"curl -H 'Authorization: Basic {S}' host",
    f"< set-COOKIE: sid={S}; Path=/\r\n",
    f"send Bearer {S} along",
    f"the key is sk-proj-{S}{S}.",
    f"ghp_{S}{S}",
    f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{S}",
    "<login><password>s3cr3t!x</password></login>",
    f'<wsse:Password Type="text"><![CDATA[{S}]]></wsse:Password>',
    "curl -s -u bob:s3cr3t!x host",
    f"tool --user={S}: host",
    f"https://hooks.slack.com/services/T0AAAAAAA/B0BBBBBBB/{S}",
    f"https://discord.com/api/webhooks/123456789012345678/{S}{S}",
    f"https://host/bot123456789:{S}/getMe",
    f"ALERT_WEBHOOK_URL=https://host/in/{S}\n",
    f"GH_PAT={S}\n",
    PEM,
]
INNOCENT_TEXTS = [
    "usage: login <user> <password> <host>\n<Key>h3Kd8Fs1Jg6Ty0Ue4Ia9</Key>",
    "docker run -u 1000:1000 --user app:staff image; rsync -u host:logs/day1 .",
    'ID_PAT = "[A-Z0-9a-z]{16}-[0-9a-f]+"\nWEBHOOK_URL=https://host/hooks/orders\n',
    '{"max_tokens": 100, "next_page_token": "h3Kd8Fs1Jg6Ty0Ue4Ia9", "token": " Hello", "key": "h3Kd8Fs1Jg6Ty0Ue4Ia9"}',
    '{"properties": {"password": {"type": "string"}}, "required": ["password", "email"]}',
    '{"password": "The user\'s password", "api_key": "unused", "secret": "string"}',
    "token = get_token()\npassword = self.password\napi_key = API_KEY\nsecret = other_secret\npassword: str\n",
    'API_KEY = os.environ["API_KEY"]\nAPI_KEY=os.getenv("X")\nf(password=password, token=token)\n',
    'getpass("Password: ") + "x"\nif password == "": pass\nprint("secret: " + name + " ok")',
    "TOKENIZERS_PARALLELISM=false\nPWD=/home/a1\nSSH_AUTH_SOCK=/tmp/ssh-a1b2c3/agent.1\nKEY_FILE=a1b2.pem\n",
    "API_KEY=${API_KEY}\nAPI_KEY=your-api-key-here\nPRIVATE_KEY=/etc/keys/id_rsa\n",
    "Forgot your password: click the link. The secret: nobody knows.",
    "https://host:8080/a@b?page_token=h3Kd8Fs1Jg6Ty0Ue4Ia9&key=PROJ-12 ssh://git@host/x",
    "task-0123456789abcdef0123456789 and sk-learn-compatible-estimators",
    "a bearer of bad news; use --password to set it",
]


def leaks(value):
    return any(part in repr(value) for part in (S[:8], S[-8:], "s3cr3t"))


def nested(text, times):
    for _ in range(times):
        text = json.dumps({"content": text})
    return text


@pytest.mark.parametrize("times", range(3))
@pytest.mark.parametrize("text", SECRET_TEXTS)
def test_secrets_in_text_are_replaced_in_place(redactor, text, times):
    text = nested(text, times)
    redacted = redactor.data(text)
    assert not leaks(redacted)
    assert len(redacted) == len(text)
    assert redactor.data(text.encode()) == redacted.encode()
    assert redactor.data(redacted) == Redactor(Settings()).data(redacted) == redacted
    for _ in range(times):
        redacted = json.loads(redacted)["content"]


@pytest.mark.parametrize("text", SECRET_TEXTS)
def test_a_replay_that_resends_redacted_text_matches(redactor, text):
    answer = redactor.data(text)
    recorded = redactor.data(nested(text, 1))
    assert neutral(Redactor(Settings()).data(nested(answer, 1))) == neutral(recorded)


@pytest.mark.parametrize("times", range(3))
@pytest.mark.parametrize("text", INNOCENT_TEXTS)
def test_text_that_only_mentions_secrets_is_untouched(redactor, text, times):
    assert redactor.data(nested(text, times)) == nested(text, times)


def test_headers_keep_schemes_cookie_names_and_attributes(redactor):
    headers = [
        ["AUTHORIZATION", f"Bearer sk-{S}"],
        ["sEt-CoOkIe", "sid=abc123xyz0; Path=/; Domain=shop.example"],
        ["Cookie", "theme=dark; sid=abc123xyz0; b=0zyx321cba"],
        [b"X-Api-Key", b"swordfish"],
        ["Idempotency-Key", "0a1b2c3d4e5f6a7b8c9d"],
    ]
    assert [value for _, value in redactor.data({"headers": headers})["headers"]] == [
        "Bearer sk-REDACTED1xxxxxxxxxxx",
        "sid=REDACTED1x; Path=/; Domain=shop.example",
        "theme=dark; sid=REDACTED1x; b=REDACTED2x",
        b"REDACTED1",
        "0a1b2c3d4e5f6a7b8c9d",
    ]


def test_ordinary_values_in_the_environment_do_not_spread(redactor):
    environment = {"OPENAI_API_KEY": "ollama", "PGPASSWORD": "postgres", "PWD": "/srv/app1", "MAX_TOKENS": "100000"}
    redactor.learn_environment(environment | {"GOOGLE_APPLICATION_CREDENTIALS": "/etc/sa1.json"})
    text = "ollama postgres /srv/app1 100000 /etc/sa1.json"
    assert redactor.data(text) == text
    assert redactor.named("PGPASSWORD", "postgres") == "REDACTED"


@pytest.mark.parametrize(
    "encode",
    [str, quote, quote_plus, json.dumps, lambda s: json.dumps(json.dumps(s, ensure_ascii=False))]
    + [lambda s, n=n: base64.b64encode(b"u" * n + s.encode() + b":x").decode() for n in range(3)]
    + [lambda s, n=n: base64.urlsafe_b64encode(b"u" * n + s.encode()).decode() for n in range(3)],
)
def test_an_encoded_secret_becomes_what_the_replay_makes_of_its_placeholder(redactor, encode):
    secret = 'p@ss/w"ord é+1?>~'
    placeholder = redactor.named("DB_PASSWORD", secret)
    assert neutral(redactor.data(f"a {encode(secret)} b")) == neutral(f"a {encode(placeholder)} b")


def test_the_header_and_facts_are_redacted(write):
    header = {"note": f"uses {S}", "command": ["agent", "--api-key", S, "DB_PASSWORD=s3cr3t!x", "--max-tokens", "100"]}
    recording = reader.read(write([Fact("env", "MY_SECRET", "Open the door")], header))
    assert not leaks(recording.header)
    assert recording.header["command"][-1] == "100"
    assert recording.facts["env"] == {"MY_SECRET": "REDACTED1xxxx"}


def test_the_users_own_patterns_and_names():
    redactor = Redactor(Settings(redact=(r"PIN (\w+)", r"acct_\w+"), redact_names=("x-tenant-*", "ssn")))
    redacted = redactor.data({"text": 'é PIN 4711 acct_998877 {"SSN": "078-05"}', "X-Tenant-Id": "acme"})
    assert redacted == {"text": 'é PIN REDA REDACTED1xx {"SSN": "REDACT"}', "X-Tenant-Id": "REDA"}
    assert redactor.data(redacted) == redacted


@pytest.mark.parametrize("text", [*SECRET_TEXTS, *INNOCENT_TEXTS, "known: two s3cr3t!x\nlines ok"])
def test_a_stream_cut_anywhere_reads_as_if_it_were_whole(write, text):
    def fresh():
        redactor = Redactor(Settings())
        redactor.learn("A_SECRET", "two s3cr3t!x\nlines")
        return redactor

    data = f"before\n{text}\nafter".encode()
    expected = fresh().data(data)
    cuts = [[data[:at], data[at:]] for at in range(1, len(data))] + [[bytes([byte]) for byte in data]]
    makers = [Output, lambda piece: Answer(1, "out", piece, None, 1), lambda piece: Sent(1, "in", piece, 1)]
    for index, pieces in enumerate(cuts):
        records = reader.read(write(map(makers[index % 3], pieces), redactor=fresh(), flush=False)).records
        got = [record.data if isinstance(record, Output) else record.value for record in records]
        assert b"".join(got) == expected, pieces
        assert list(map(len, got)) == list(map(len, pieces))


def test_held_bytes_delay_no_other_record(tmp_path, redactor):
    writer = Writer.create(tmp_path / "t", {}, redactor)
    for record in (Output(b"line\n"), Output(f"key sk-{S[:10]}".encode()), Turn(0, "lock")):
        writer.append(record)
    assert reader.read(writer.path).records == [Output(b"line\n"), Output(b"key "), Turn(0, "lock")]
    writer.close()


@pytest.mark.parametrize("seed", range(5))
def test_a_growing_conversation_is_redacted_as_if_each_body_were_new(redactor, seed):
    rng, body = random.Random(seed), "filler " * 400
    for _ in range(60):
        text = nested(rng.choice(SECRET_TEXTS + INNOCENT_TEXTS), 1) + " pad" * rng.randrange(300)
        cut = rng.randrange(len(text))
        tail = " tail" * 300 + f" sk-{S}"
        redactor.data(body + text + tail)
        redactor.data(body + text[:cut] + "\n" + tail)
        body += text + " "
        redacted = redactor.data(body + tail)
        assert not [line for line in redacted.split("pad") if leaks(line)]
        assert redactor.data(redacted) == redacted


def test_a_secret_learned_later_is_not_resent(write, redactor):
    def begin(n, headers):
        return Begin(n, 0, "http", "", {"headers": headers, "body": f"{S} {'pad ' * 900}{n}".encode()}, None, 1, True)

    recording = reader.read(write([begin(1, []), begin(2, [["x-api-key", S]])]))
    assert not leaks(recording.request(recording.records[1]))


COMPRESSORS = {"gzip": gzip.compress, "deflate": lambda data: zlib.compress(data)[2:-4], "zstd": zstandard.compress}


def exchange(write, encoding, raw, rng):
    headers = [["Content-Encoding", encoding], ["Content-Length", str(len(raw))]]
    cuts = sorted({0, len(raw), *(rng.randrange(len(raw)) for _ in range(rng.randrange(30)))})
    pieces = [raw[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    records = [
        Begin(1, 0, "http", "", {"headers": headers, "body": raw}, None, 1, True),
        Answer(1, "x.head", {"status": 200, "headers": headers}, None, 1),
        *(Answer(1, "x.body", piece, None, 1) for piece in pieces),
        Answer(1, "x.body", None, None, 1, None, True),
    ]
    return records, reader.read(write(records, redactor=Redactor(Settings()))).records


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_a_compressed_body_is_encoded_again_only_for_a_secret(write, encoding, seed):
    rng = random.Random(seed)
    words = [rng.randbytes(4).hex() for _ in range(rng.randrange(1, 400))]
    written, read = exchange(write, encoding, COMPRESSORS[encoding](" ".join(words).encode()), rng)
    assert read == written

    words.insert(rng.randrange(len(words) + 1), f"sk-{S}")
    text = " ".join(words).encode()
    _, (begin, head, *pieces, _) = exchange(write, encoding, COMPRESSORS[encoding](text), rng)
    response = head.value["headers"], b"".join(piece.value for piece in pieces)
    for headers, body in (response, begin.request.values()):
        assert http.decode_body(headers, body) == text.replace(S.encode(), b"REDACTED1xxxxxxxxxxx")
        assert headers[1][1] == str(len(body))


def test_a_body_that_is_not_in_its_encoding_is_searched_as_it_is(write):
    _, (_, _, *pieces, _) = exchange(write, "gzip", f"plain sk-{S}".encode(), random.Random(0))
    assert b"".join(piece.value for piece in pieces) == b"plain sk-REDACTED1xxxxxxxxxxx"


def test_a_cut_body_decodes_as_far_as_it_goes():
    text = random.Random(0).randbytes(5000).hex().encode()
    decoded = http.decode_body([["content-encoding", "GZIP"]], gzip.compress(text)[:3000])
    assert len(decoded) > 4000
    assert text.startswith(decoded)


def test_the_native_matcher_finds_what_a_plain_search_does(monkeypatch):
    monkeypatch.setattr(words, "_WORTH_LOADING", 0)
    rng = random.Random(3)
    for _ in range(20):
        wanted = tuple({bytes(rng.choices(b"abc", k=rng.randint(2, 5))) for _ in range(6)})
        text = bytes(rng.choices(b"abc.", k=20_000))
        expected = sorted((at, word) for word in wanted for at in words.places(text, word))
        assert words._matcher(wanted) is not None and sorted(words.all_places(text, wanted)) == expected


def test_a_long_table_is_redacted_as_its_rows_are():
    hidden = [[1, text, None] for text in SECRET_TEXTS] + [["api_key", S], ["--password", "s3cr3t!x", 2], [S.encode()]]
    for row in hidden:
        plain = [[n, "a design", 0.5] for n in range(40)]
        [alone] = Redactor(Settings()).data([row])
        assert Redactor(Settings()).data([*plain, row, *plain]) == [*plain, alone, *plain]
