import json

import pytest

S = "q7Zp2Lx9Vb4Nc8Rt5Wm1"


def test_a_multipart_field(redactor):
    part = '--b\r\nContent-Disposition: form-data; name="{}"\r\nContent-Type: text/plain\r\n\r\n{}\r\n'
    redacted = redactor.data((part.format("client_secret", S) + part.format("keyword", "kept1") + "--b--").encode())
    assert S.encode() not in redacted and b"kept1" in redacted


@pytest.mark.parametrize(("lead", "option"), [("curl", "-u"), ("tool", "--user")])
def test_a_user_option(redactor, lead, option):
    assert redactor.data([lead, option, f"bob:{S}"]) == [lead, option, "bob:REDACTED1xxxxxxxxxxx"]


def test_a_typed_key_and_a_key_file(project, roundtrip):
    (project.outside / "secrets").mkdir()
    (path := project.outside / "secrets" / "openai.txt").write_text(f"File{S[::-1]}\n")
    roundtrip(f"input('OpenAI API key: '); input('Order: '); open({str(path)!r}).read()", stdin=f"{S}\nA1b2C3d4E5f6\n")
    shown = json.dumps(project.show("--all"))
    assert S not in shown and S[::-1] not in shown and "A1b2C3d4E5f6" in shown
