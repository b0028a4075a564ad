"""What a process starts with, and no boundary can supply: interpreter, packages, time zone, locale, hash seed.

All that comes from a tape is checked here before it reaches the environment.
"""

from __future__ import annotations

import _locale
import os
import re
import sys
import time
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from dejarun._engine.paths import DEPENDENCIES
from dejarun._errors import TapeError, say
from dejarun._tape.header import Header, is_request
from dejarun._tape.revision import as_commit

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from dejarun._engine.run import Run

_ZONE_FOLDERS = ("/usr/share/zoneinfo", "/usr/lib/zoneinfo", "/usr/share/lib/zoneinfo", "/etc/zoneinfo")
_ZONE_NAME = r"[\w+-]+(/[\w+-]+)*"
_ZONE_RULE = r"[A-Za-z<][\w<>+:-]*(,[\w.]+(/[\d:+-]+)?){0,2}"  # as POSIX writes it: CET-1CEST,M3.5.0,M10.5.0/3
_LOCALE_VARIABLE = r"LANG|LC_[A-Z]+"
_WORD = r"(\w[\w.@-]{0,63})?"
# Where a deployment without git may have its commit.
_COMMIT_VARIABLES = (
    "DEJARUN_COMMIT", "GIT_COMMIT", "GIT_SHA", "SOURCE_COMMIT", "HEROKU_SLUG_COMMIT", "RENDER_GIT_COMMIT",
    "RAILWAY_GIT_COMMIT_SHA", "VERCEL_GIT_COMMIT_SHA", "DD_GIT_COMMIT_SHA",
)  # fmt: skip
# What a tape's packages leave out: ours, and later an installed service's own.
left_out = {"dejarun", *(name.replace("_", "-") for name in DEPENDENCIES)}


def repository(project: str) -> str | None:
    """The top of the git repository that a project is in."""
    folder = project
    while not os.path.exists(os.path.join(folder, ".git")):
        folder, previous = os.path.dirname(folder), folder
        if folder == previous:
            return None
    return folder


def git(folder: str, *words: str) -> bytes:
    """What a git command that only reads prints. Nothing, if it fails or is slow."""
    import subprocess

    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "--no-optional-locks", *words]
        return subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=5).stdout
    return b""


def revision(project: str) -> Header:
    """The project's commit, and whether tracked files differ from it. Without git, a variable may give the first."""
    status = ("status", "--porcelain=v2", "--branch", "--untracked-files=no")
    lines = git(project, *status).splitlines() if repository(project) else []
    if commit := next((line[13:].decode() for line in lines if re.fullmatch(rb"# branch\.oid \w+", line)), None):
        return {"commit": commit, "dirty": any(not line.startswith(b"#") for line in lines)}
    given = {name: os.environ.get(name, "").strip() for name in _COMMIT_VARIABLES}
    if given["DEJARUN_COMMIT"] and not as_commit(given["DEJARUN_COMMIT"]):
        say("DEJARUN_COMMIT is no commit's hash, so it is left out. Set it to what `git rev-parse HEAD` prints.")
    return {"commit": next(filter(None, map(as_commit, given.values())), None), "dirty": None}


def distribution_name(project: str) -> str | None:
    """The name of the distribution that a folder's `pyproject.toml` builds."""
    with suppress(OSError, ValueError, AttributeError), open(os.path.join(project, "pyproject.toml"), "rb") as file:
        import tomllib

        tables = tomllib.load(file)
        return _normal((tables.get("project") or tables.get("tool", {}).get("poetry", {})).get("name"))
    return None


def _normal(name: str) -> str:
    return name.lower().replace("_", "-").replace(".", "-")


def describe() -> Header:
    """This process, as fields of a header."""
    zone, rule = _timezone()
    return {
        "argv": sys.orig_argv,
        "python": _python(),
        "system": sys.platform,
        "executable": sys.executable,
        "timezone": zone,
        "timezone_rule": rule,
        "locale": _locale_now(),
        "host": os.uname().nodename,
        "user": os.environ.get("USER") or os.environ.get("LOGNAME") or str(os.getuid()),
    }


def _python() -> str:
    return sys.version.split()[0]


def _timezone() -> tuple[str, str | None]:
    """The zone's name, and its present rule for a machine that does not know the name."""
    zone = os.environ.get("TZ", "/etc/localtime").removeprefix(":") or "UTC"
    rule = None
    for path in [os.path.join(folder, zone) for folder in _ZONE_FOLDERS]:
        with suppress(OSError, IndexError), open(path, "rb") as file:
            rule = file.read(1 << 20).rsplit(b"\n", 2)[-2].decode("ascii", "replace")
            break
    if os.path.isabs(zone):
        zone = os.path.realpath(zone).partition("/zoneinfo/")[2] or rule or "UTC"
    return zone, rule


def restore_timezone(header: Header) -> None:
    """Give the C library the recorded zone. `os.environ` does not show it."""
    zone, rule = header.get("timezone"), header.get("timezone_rule")
    if zone is None:
        return
    known = _fits(zone, _ZONE_NAME) and any(os.path.isfile(os.path.join(folder, zone)) for folder in _ZONE_FOLDERS)
    if not known and not _fits(zone := rule or zone, f"{_ZONE_RULE}|{_ZONE_NAME}"):
        raise TapeError(f"the tape's time zone is not valid: {zone!r}")
    os.putenv("TZ", zone)
    time.tzset()


def _locale_now() -> dict[str, Any]:
    return {
        "variables": {name: value for name, value in os.environ.items() if re.fullmatch(_LOCALE_VARIABLE, name)},
        "utf8_mode": bool(sys.flags.utf8_mode),
        "encoding": _locale.getencoding(),
        "stdio": os.environ.get("PYTHONIOENCODING") or None,
    }


def _fits(value: object, pattern: str) -> bool:
    return isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII) is not None


def start_up_environment(header: Header, env: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """`env` with the recorded locale, and the variables that start an interpreter as the recorded one started."""
    hidden = {}
    if (seed := header.get("hash_seed")) is not None:
        if not _fits(str(seed), r"\d{1,10}") or int(seed) >= 2**32:
            raise TapeError(f"the tape's hash seed is not valid: {seed!r}")
        hidden["PYTHONHASHSEED"] = str(seed)
    locale = header.get("locale")
    if isinstance(locale, dict) and isinstance(variables := locale.get("variables"), dict):
        env = {name: value for name, value in env.items() if not _fits(name, _LOCALE_VARIABLE)}
        # A locale's name may be a path, from which the C library would load it. Those are left out.
        env |= {
            name: value for name, value in variables.items() if _fits(name, _LOCALE_VARIABLE) and _fits(value, _WORD)
        }
        hidden["PYTHONUTF8"] = "1" if locale.get("utf8_mode") else "0"
        hidden["PYTHONIOENCODING"] = locale["stdio"] if _fits(locale.get("stdio"), f"{_WORD}(:{_WORD})?") else ""
    return env, hidden


def launch_changes(header: Header, run: Run, hash_seed: str | None) -> Iterator[str]:
    """How this command differs from the recorded one."""
    from dejarun._redaction.redactor import neutral

    def comparable(argv: list[Any]) -> list[str]:
        return [os.path.normpath(run.paths.neutral(neutral(run.paths.portable(str(word))))) for word in argv[1:]]

    recorded = header.get("argv") or header.get("command") or []
    may_differ = not is_request(header) and sys.orig_argv[1:] != recorded[1:]
    if may_differ and comparable(run.redactor.data(sys.orig_argv)) != comparable(recorded):
        yield "the command is not the recorded one"
    if str(header.get("hash_seed")) != str(hash_seed):
        yield "the hash seed is not the recorded one, so sets may be in another order"
    locale = header.get("locale")
    if isinstance(locale, dict) and locale.get("encoding") != _locale.getencoding():
        yield f"the locale's encoding was {locale.get('encoding')}, and is now {_locale.getencoding()}"


def software_changes(header: Header, packages: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    """How the interpreter and the recorded packages differ from those installed now.

    Each comes with whether it calls for another environment, as a Python's patch release does not.
    """
    if (was := header.get("python")) != _python():
        yield f"Python was {was}, and is now {_python()}", str(was).split(".")[:2] != _python().split(".")[:2]
    if (system := header.get("system", sys.platform)) != sys.platform:
        yield f"the system was {system}, and is now {sys.platform}", False
    present = installed()
    for name, version in packages.items():
        if (now := present[name][0] if name in present else "not installed") != version:
            yield f"{name} was {version}, and is now {now}", True


def installed(folders: Iterable[str] | None = None) -> dict[str, tuple[str, str]]:
    """Each distribution's version and metadata folder, from folder names alone: `importlib.metadata` is slow."""
    found: dict[str, tuple[str, str]] = {}
    for folder in sys.path if folders is None else folders:
        if isinstance(folder, str) and folder.endswith(("site-packages", "dist-packages")):
            with suppress(OSError):
                for entry in os.listdir(folder):
                    if entry.endswith(".dist-info"):
                        name, _, version = entry.removesuffix(".dist-info").rpartition("-")
                        found.setdefault(_normal(name), (version, os.path.join(folder, entry)))
    return found


def imported_packages() -> dict[str, str]:
    """The versions of the distributions that have a module loaded."""
    present, names = installed(), list(sys.modules)
    found = present.keys() & "\n".join(names).lower().replace(".", "-").replace("_", "-").split("\n")
    # A module that is not named after its distribution, as `yaml` is not, is looked for in the lists of files.
    strays = [
        f"\n{name}{ending}".encode()
        for name in names
        if name.isidentifier() and name[0] != "_" and name not in sys.stdlib_module_names
        if name.lower().replace("_", "-") not in present
        if "-packages" in str(getattr(sys.modules.get(name), "__dict__", {}).get("__file__"))
        for ending in ("/__init__.py,", ".py,")
    ]
    for name in present.keys() - found if strays else ():
        if _lists_any(present[name][1], frozenset(strays)):
            found.add(name)
    return {name: present[name][0] for name in sorted(found) if name not in left_out}


@lru_cache(maxsize=2048)  # the children of a warm parent all ask the same
def _lists_any(metadata: str, starts: frozenset[bytes]) -> bool:
    """Whether a distribution's list of files has a line with one of these starts."""
    with suppress(OSError), open(os.path.join(metadata, "RECORD"), "rb") as file:
        files = b"\n" + file.read()
        return any(start in files for start in starts)
    return False
