"""The variables in which a fork's caller differs from the tape: those of `--env`, and those that are merely set."""

import re
import sys
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

from dejarun._engine import callers
from dejarun._engine.variable_reads import Reads
from dejarun._fork import credentials
from dejarun._redaction import http
from dejarun._values import Data

# A shell, a terminal or a CI server sets these unasked, so another value is nobody's choice.
_AMBIENT = re.compile(
    r"_|(OLD)?PWD|HOME|USER(NAME)?|LOGNAME|HOSTNAME|SHELL|SHLVL|PATH|TMPDIR|TZ|COLUMNS|LINES|CI"
    r"|DISPLAY|EDITOR|PAGER|NO_COLOR|FORCE_COLOR|COLORTERM|TERM(CAP|INFO)?"
    r"|(TERM_|TERMINFO_|LC_|XDG_|SSH_|TMUX|CONDA_|VIRTUAL_ENV)\w*|VISUAL|LS_COLORS|CLICOLOR(_FORCE)?"
    r"|(GITHUB_|RUNNER_|CI_|GITLAB_|JENKINS_|BUILDKITE|CIRCLE(CI|_)|TRAVIS)\w*|BUILD_(ID|NUMBER|TAG|URL)|TF_BUILD"
)
# In a library's own variable, these words mean what it shows or reports, and not what it sends.
_OF_DISPLAY = re.compile(r"LOG|DEBUG|VERBOS|QUIET|WARN|COLOR|THEME|BANNER|PROGRESS|TELEMETRY|TRAC[EIK]|VERSION_CHECK")
# So they do with these, if the value is a folder or a locale. `TEMP=0.7` and `LANGUAGE=French` are choices.
_AMBIENT_WITH_VALUE = re.compile(r"TE?MP=(.*[/\\].*)?|LANG(UAGE)?=((C|POSIX)([.:].*)?|[a-z]{2,3}[_.:@].*|)")
# Headers whose "false" or "0" equals a variable's value only by chance.
_SDKS_OWN = re.compile(r"x-stainless-.*|amz-sdk-.*|accept.*|connection|content-length")


def set_otherwise(taped: Mapping[str, Data], caller: Mapping[str, str]) -> list[str]:
    """The taped variables that the caller has chosen another value for, and that a live call takes from the tape."""
    own = credentials.from_caller(taped, caller)
    differing = (name for name, value in taped.items() if caller.get(name, value) != value and name not in own)
    chosen = (name for name in differing if not _AMBIENT_WITH_VALUE.fullmatch(f"{name}={caller[name]}"))
    return sorted(name for name in chosen if name.isidentifier() and not _AMBIENT.fullmatch(name))


def read_otherwise(taped: Mapping[str, Data], caller: Mapping[str, str], reads: Reads) -> dict[str, Data]:
    """Those of `set_otherwise` that the program has read, with their taped values."""
    taped = dict.fromkeys(reads.by_the_project) | dict(taped)
    return {name: taped[name] for name in set_otherwise(taped, caller) if name in reads.by_anyone}


def steering(taped: dict[str, Data], request: Data, reads: Reads, code: str) -> list[str]:
    """Those of `read_otherwise` that may have shaped a request that is being made, or with None, any request.

    That is each that the project has read, or has named in its `code` for a library to read; each of a library that is
    making the request, but for its display; and any other that the request holds.
    """
    quoted = set(re.findall(r"(?<=[\"'])\w*[A-Z]\w*?(?=_?[\"'])", code))
    stack = (frame for frame in callers.outward(sys._getframe()) if callers.owner(frame) == callers.LIBRARY)
    senders = tuple(f"{str(frame.f_globals.get('__name__')).partition('.')[0].upper()}_" for frame in stack)
    prefixes = (*(f"{word}_" for word in quoted), *(senders if request else ()))
    if request and "body" in request:
        headers = [value for name, value in request["headers"] if not _SDKS_OWN.fullmatch(name.lower())]
        request = [unquote(request["url"]), headers, http.decode_body(request["headers"], request["body"])]
    sent = "\n".join(_texts(request or ""))
    return [
        name
        for name in taped
        if name in reads.by_the_project
        or name in quoted
        or (name.startswith(prefixes) and not _OF_DISPLAY.search(name))
        or (taped[name] and _holds(sent, str(taped[name])))
    ]


def _texts(data: Data) -> Iterator[str]:
    if isinstance(data, bytes):
        import json

        try:
            yield from _texts(json.loads(data))
        except (ValueError, RecursionError):
            yield data.decode(errors="replace")
    elif isinstance(data, dict | list | tuple):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _texts(item)
    else:
        yield str(data)


def _holds(text: str, value: str) -> bool:
    """As a whole word, or as what a program makes of it: `0.2` of `0.20`, and `gpt-5` of `openai:gpt-5`."""
    forms = {value, re.split(r"[:/]", value)[-1]} - {""}
    if re.fullmatch(r"-?\d*\.?\d+", value):
        forms.add(str(float(value)))
    return any(re.search(rf"(?<![\w.-]){re.escape(form)}(?![\w-]|\.\w)", text) for form in forms)


def ways_out(names: list[str]) -> str:
    flags = " ".join(f'--env {name}="${name}"' for name in names)
    return f"To use yours, add {flags}. To keep the recording's, unset {' '.join(names)}."


def given_to_env(command: list[str]) -> dict[str, str | None]:
    """What a command that begins with `env` sets or unsets."""
    found: dict[str, str | None] = {}
    words = iter(command[1:] if command and command[0].rpartition("/")[2] == "env" else ())
    for word in words:
        if word in ("-u", "--unset"):
            found[next(words, "")] = None
        elif re.match(r"\w+=", word):
            found[word.partition("=")[0]] = word.partition("=")[2]
        elif word not in ("-S", "--"):
            break
    return found
