"""The secrets of a settings file. It reaches the tape before the program has put them anywhere that we watch."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from dejarun._boundaries.files.rules import is_env_file
from dejarun._redaction.redactor import Redactor, is_generated

_LARGEST = 64 * 1024
_SETTINGS = ("secret", "credential", "conf", "settings", "token", "key", "auth", "passw", "cookie", "/.")
_FORMATS = (".toml", ".yaml", ".yml", ".ini", ".cfg")
_KEY_FILE = r"(?<![a-z])(?<!cache.)(?<!public.)(?<!idempotency.)(secret|(api)?key|credential|password)s?(?![a-z])"
_ASSIGNMENT = r"""([A-Za-z_][\w.-]{0,80})["']?[ \t]*[=:][ \t]*(?:"([^"\n]*)"|'([^'\n]*)'|([^\s"']+))"""
_COOKIE_LINE = r"(?m)^\S+\t(?:TRUE|FALSE)\t\S*\t(?:TRUE|FALSE)\t\d*\t(\S+)\t(\S+)"
# A file, section or list whose every long generated value is a secret, and the entries that are none even there.
_HOLDS_SECRETS = r"(?i)(^|[\W_])((api.?)?keys|api.?key|secrets?|credentials?|passwords?|tokens?|key-data)$"
_IS_PLAIN = (
    r"(?i).*(id|url|uri|host|endpoint|name|arn|account|project|bucket|region|model|hash|digest|sha\d*)|.*public.*"
)
_Entry = tuple[list[str], str]  # the names that lead to a value, and the value


def learn(redactor: Redactor, portable: str, content: bytes) -> None:
    name, path = portable.rpartition("/")[2], "/" + portable.lower()
    is_settings = is_env_file(name) or name.endswith(_FORMATS) or any(word in path for word in _SETTINGS)
    if len(content) > _LARGEST or name.endswith(".py") or not is_settings:
        return
    text = content.decode(errors="replace")
    for key, value in _named(name, text, content):
        redactor.learn(key, value)
    if len(text.split()) == 1:  # a file that is one key, as a mounted secret is
        redactor.learn(name.removesuffix(".txt"), text.strip())
        if re.search(_KEY_FILE, "/".join(path.split("/")[-2:])) and re.fullmatch(r"[\w.~+/=:-]+", text.strip()):
            redactor.learn("token", text.strip())
    if "cache" not in path and re.search(r"[\w+/=~.-]{20}", text):
        stem = name.rpartition(".")[0] or name
        for names, value in _entries(text):
            if _is_secret([stem, *names], value):
                redactor.learn("token", value)


def _named(name: str, text: str, content: bytes) -> Iterator[tuple[str, str]]:
    for key, *values in re.findall(_ASSIGNMENT, text):
        yield key, "".join(values)
    if name.endswith("netrc"):
        yield from re.findall(r'(?<!\S)(password)\s+"?([^\s"]+)', text)
    if "pgpass" in name:
        yield from (("password", found) for found in re.findall(r"(?m)^(?!#)(?:[^:\n]*:){4}(.+)", text))
    yield from (("cookie", f"{key}={value}") for key, value in re.findall(_COOKIE_LINE, text))
    if content.startswith(b"\x80"):
        yield from _pickled(content)


def _pickled(content: bytes) -> Iterator[tuple[str, str]]:
    """Each text of a pickle with the one before it. The pickle is only parsed."""
    from pickletools import genops

    before = ""
    with suppress(ValueError):
        for code, value, _ in genops(content):
            if "UNICODE" in code.name and isinstance(value, str):
                if is_generated(value):
                    yield before, value
                before = value


def _is_secret(names: list[str], value: str) -> bool:
    if not re.fullmatch(r"[\w+/=~.-]{20,}", value) or not is_generated(value) or re.fullmatch(_IS_PLAIN, names[-1]):
        return False
    is_bare_key = names[-1] == "key" and re.search("conf|settings", names[0]) is not None
    return is_bare_key or any(re.search(_HOLDS_SECRETS, name) for name in names)


def _entries(text: str) -> list[_Entry]:
    import json

    try:
        return list(_of_json(json.loads(text), []))
    except (ValueError, RecursionError):
        return list(_of_lines(text))


def _of_json(data: Any, names: list[str]) -> Iterator[_Entry]:
    if isinstance(data, str):
        yield names, data
    elif isinstance(data, dict):
        for name, value in data.items():
            yield from _of_json(value, [*names, name])
    elif isinstance(data, list):
        for value in data:
            yield from _of_json(value, names)


def _of_lines(text: str) -> Iterator[_Entry]:
    """YAML, TOML and INI alike: a value belongs to its section, and to the names that are indented less."""
    section: list[str] = []
    above: list[tuple[int, str]] = []
    for line in text.splitlines():
        if heading := re.fullmatch(r"\[+([^\]]+)\]+\s*", line):
            section, above = heading[1].split("."), []
        elif entry := re.fullmatch(r"""([ \t-]*)(?:["']?([\w.-]{1,80})["']?[ \t]*(?:=|:(?!\S)))?(.+)?""", line):
            depth, rest = len(entry[1]), (entry[3] or "").partition(" #")[0]
            if line.strip():
                above = [each for each in above if each[0] < depth] + ([(depth, entry[2])] if entry[2] else [])
            for value in re.findall(r"""[^\s"',\[\]{}]{20,}""", rest):
                yield [*section, *(name for _, name in above)], value
