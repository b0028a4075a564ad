import hashlib
import io
import random
import sys

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from support.service import rows

from dejarun import TapeError
from dejarun._cli.commands.verify import check
from dejarun._tape import framing, signing
from dejarun._tape.encoding import build_frame

AGENT = """
import os, urllib.request
for _ in range(3):
    print(urllib.request.urlopen(os.environ["WORLD_URL"] + "/random").read())
"""


def test_a_signed_tape_says_who_made_it_and_still_replays(project, make_keys):
    (private, public), (other_private, other_public) = make_keys(), make_keys("other-")
    project.write("agent.py", AGENT)
    project.run("git", "init", "-q"), project.run("git", "add", ".")
    project.run("git", "-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-qm", "Start")
    project.record("agent.py", env={"USER": "ada"})
    unsigned = project.dejarun("verify", project.tape)
    assert unsigned.code == 0 and "not signed" in unsigned.stdout and "accidents" in unsigned.stdout
    assert project.dejarun("verify", project.tape, "--key", public).code == 1

    assert project.dejarun("sign", project.tape, "--key", private).code == 0
    signed = project.tape.read_bytes()
    result = project.dejarun("verify", project.tape, "--key", public)
    expected = ["ada on", "agent.py", project.run("git", "rev-parse", "HEAD").stdout.strip(), "does not show"]
    assert result.code == 0 and all(each in result.stdout for each in [*expected, hashlib.sha256(signed).hexdigest()])
    assert "anyone can sign" in project.dejarun("verify", project.tape).stdout
    assert project.dejarun("verify", project.tape, "--key", other_public).code == 1
    assert [project.dejarun("sign", project.tape, "--key", key).code for key in (private, other_private)] == [0, 2]
    assert project.tape.read_bytes() == signed and project.replay().report["verdict"] == "reproduced"
    fork = project.replay("--set", "1=other").report["tape"]
    assert "not signed" in project.dejarun("verify", fork).stdout


def _damaged(rng, data):
    at, size = rng.randrange(len(data)), rng.choice([1, 1, 2, 9, 200])
    match rng.randrange(6):
        case 0:
            return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
        case 1:
            return data[:at] + data[at + size :]
        case 2:
            return data[:at] + rng.randbytes(size) + data[at:]
        case 3:
            return data[:at]
        case 4:
            return data + rng.choice([rng.randbytes(size), data[at:], b"\0" * size])
    return data[:at] + data[at + size : at + 2 * size] + data[at : at + size] + data[at + 2 * size :]


def _forged(rng, data):
    """By one who knows the format, and makes every checksum fit."""
    frames = [(frame.flags, frame.payload) for frame in framing.scan("", io.BytesIO(data).read)]
    a, b = rng.choice([-1, rng.randrange(len(frames))]), rng.randrange(len(frames))
    match rng.randrange(5):
        case 0:
            del frames[a]
        case 1:
            frames[a], frames[b] = frames[b], frames[a]
        case 2:
            frames.insert(rng.choice([b, len(frames)]), rng.choice([frames[a], (0, b"")]))
        case 3:
            frames[a] = (frames[a][0] ^ rng.choice([framing.NEW_WRITER, framing.NEW_STREAM]), frames[a][1])
        case 4:
            frames[a] = (frames[a][0], _damaged(rng, frames[a][1]))
    made, link = framing.MAGIC, framing.FIRST_LINK
    for flags, payload in frames:
        frame, link = build_frame(link, flags, payload)
        made += frame
    return made


def test_no_damage_and_no_forgery_verifies(project, make_keys):
    private, public = make_keys()
    project.record(AGENT, env={"DEJARUN_SIGN_KEY": private})
    key, path, signed = signing.load_key(str(public), private=False), project.tape, project.tape.read_bytes()
    assert check(str(path), key).startswith("Verified")
    unsigned = signed[: list(framing.scan("", io.BytesIO(signed).read))[-1].start]
    rng = random.Random(7)
    for harm in [_damaged, _forged] * 1500:
        if (harmed := harm(rng, signed)) != signed:
            path.write_bytes(harmed)
            for given in [key, None] if harm is _damaged and harmed != unsigned else [key]:
                with pytest.raises(TapeError):
                    check(str(path), given)


def test_the_setting_signs_every_kind_of_tape(project, make_keys):
    private, public = make_keys()
    project.write("pyproject.toml", f'[tool.dejarun]\nsign_key = "{private}"')
    project.record(AGENT)
    project.replay("--set", "1=other")
    project.write("worker.py", "def handle(): pass\nif __name__ == '__main__': handle()")
    project.dejarun("record", "--each", "worker:handle", "--", sys.executable, "worker.py")
    project.dejarun("record", "--", sys.executable, project.write("killed.py", "import os; os.kill(os.getpid(), 9)"))
    project.dejarun("import", project.write("chat.json", '[{"role": "assistant", "content": "Hello."}]'))
    project.python("import dejarun\nwith dejarun.record('block.tape'): pass")
    tapes = [project.tape, "block.tape", *(row["path"] for row in rows(project))]
    assert [project.dejarun("verify", tape, "--key", public).code for tape in tapes] == [0] * 6


def test_a_wrong_key_is_refused_and_harms_nothing(project, make_keys):
    (private, public), (curve, _) = make_keys(), make_keys("p256-", ec.generate_private_key(ec.SECP256R1()))
    project.record("print('ran')")
    before = project.tape.read_bytes()
    for command, key, cause in [
        ("sign", public, "is a public key"),
        ("verify", private, "is a private key"),
        ("sign", curve, "not Ed25519"),
        ("sign", "agent.py", "not a private key in PEM"),
        ("verify", "absent.pem", "cannot read the key"),
    ]:
        result = project.dejarun(command, project.tape, "--key", key)
        assert result.code == 2 and cause in result.stderr, result.stderr
    result = project.record("agent.py", env={"DEJARUN_SIGN_KEY": curve})
    assert (result.code, result.stdout, project.tape.read_bytes()) == (125, "", before)


def test_the_launcher_signs_the_tape_of_a_killed_worker(project, make_keys):
    private, public = make_keys()
    project.write(
        "worker.py", "import os\ndef handle():\n    os.kill(os.getpid(), 9)\nif __name__ == '__main__':\n    handle()"
    )
    project.dejarun("record", "--each", "worker:handle", "--", "python", "worker.py", env={"DEJARUN_SIGN_KEY": private})
    assert project.dejarun("verify", "last", "--key", public).code == 0
