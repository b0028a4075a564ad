"""The project's folder, and its settings: `[tool.dejarun]` in `pyproject.toml`, with `DEJARUN_*` overrides."""

import os
from typing import Any, NamedTuple

from dejarun._errors import DejarunError

_IGNORABLE = ("header", "query", "table")


class Retention(NamedTuple):
    """In days."""

    failed: float = float("inf")
    healthy: float = float("inf")


class Rates(NamedTuple):
    """A model's prices, in US dollars for a million tokens."""

    input: float
    output: float
    cache_read: float
    cache_write: float

    def usd(self, usage: dict[str, Any]) -> float:
        asked, said, read, written = (usage.get(f"{unit}_tokens") or 0 for unit in self._fields)
        counts = max(asked - read - written, 0), said, read, written
        return float(sum(tokens * rate for tokens, rate in zip(counts, self, strict=True))) / 1e6


class Settings(NamedTuple):
    """What a project asks of dejarun.

    Attributes:
        state: Globs of project files that are data, so that a replay reads them from the tape.
        boundaries: Functions, as `pkg.module:function`, whose results are recorded and which a replay never runs.
        tools: Functions, named likewise, that are tools although they were not found by name.
        volatile: Globs of tool arguments, as `arg` or `tool.arg`, that a diff ignores.
        redact: Regular expressions for secrets. Where one has groups, the first group is the secret.
        redact_names: Globs of further header, field and variable names whose values are secrets.
        env: Globs of environment variables that are always taped.
        ignore_hosts: Globs of hosts that a library calls for its own purposes.
        max_run_mb: The most MiB that one request of a service may add to its tape.
        max_native_mb: The most MiB of files, opened by native code, that a tape holds. With 0 that is not watched.
        retain_days: How long `gc` keeps a run.
        sign_key: The path of a private key, which signs each tape as it closes.
        commands: The first words of recorded commands that a replay may start unasked.
        harmless_native: Packages whose native code may run in a replay where the kernel has no fence.
        ignore: The headers, query parameters, JSON paths and tables that are left out of matching.
        prices: Pairs of a glob of models, and what they cost.
        adapters: Pairs of a library's module, and the module from outside dejarun that adapts it.
    """

    state: tuple[str, ...] = ()
    boundaries: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    volatile: tuple[str, ...] = ()
    redact: tuple[str, ...] = ()
    redact_names: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    ignore_hosts: tuple[str, ...] = ()
    max_run_mb: float = 64
    retain_days: Retention = Retention()
    sign_key: str = ""
    commands: tuple[str, ...] = ()
    max_native_mb: float = 64
    harmless_native: tuple[str, ...] = ()
    adapters: tuple[tuple[str, str], ...] = ()
    ignore: tuple[str, ...] = ()
    prices: tuple[tuple[str, Rates], ...] = ()


def find_project(cwd: str | os.PathLike[str] | None = None) -> str:
    """The folder of the nearest `pyproject.toml`, else the working directory."""
    start = folder = os.path.realpath(os.getcwd() if cwd is None else cwd)
    while not os.path.isfile(os.path.join(folder, "pyproject.toml")):
        folder, name = os.path.split(folder)
        if not name:
            return start
    return folder


def load(project: str | os.PathLike[str]) -> Settings:
    """Read a project's settings. A variable such as `DEJARUN_STATE` replaces the setting of that name.

    A variable holds a JSON list, or items between commas. `DEJARUN_REDACT` holds a JSON list or one expression.

    Raises:
        DejarunError: A setting is unknown or malformed.
    """
    path = os.path.join(project, "pyproject.toml")
    found = {}
    for name, value in _table(path).items():
        field = name.replace("-", "_")
        if field not in Settings._fields:
            raise DejarunError(f"{path}: [tool.dejarun] has no setting {name!r}. Use {', '.join(Settings._fields)}.")
        found[field] = _checked(field, value, f"{path}: {name} in [tool.dejarun]")
    for field in Settings._fields:
        variable = f"DEJARUN_{field.upper()}"
        if (text := os.environ.get(variable)) is not None:
            found[field] = _checked(field, _items(field, text), variable)
    return Settings(**found)


def _table(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read()
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise DejarunError(f"Cannot read the settings in {path}: {error.strerror}.") from None
    if b"dejarun" not in content:
        return {}  # spares the program the import of a parser

    import tomllib

    try:
        tools = tomllib.loads(content.decode()).get("tool", {})
    except ValueError as error:
        raise DejarunError(f"{path} is not valid TOML: {error}.") from None
    table = tools.get("dejarun", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise DejarunError(f"{path}: tool.dejarun must be a table. Start it with the line [tool.dejarun].")
    return table


def _items(field: str, text: str) -> object:
    if field == "sign_key":
        return text
    if field == "adapters":
        return {name.strip(): to.strip() for name, _, to in (item.partition("=") for item in text.split(",") if item)}
    if field == "retain_days" and "=" in text:
        pairs = (item.partition("=") for item in text.split(","))
        return {name.strip(): _items(field, days.strip()) for name, _, days in pairs}
    if field in ("max_run_mb", "max_native_mb", "retain_days"):
        return float(text) if text.replace(".", "", 1).isdecimal() else None
    if field == "prices" or text.replace(" ", "").startswith(('["', "[]")):
        import json

        try:
            return json.loads(text)
        except ValueError:
            if field != "redact":  # an expression may well start with a character class
                return None
    items = [text] if field == "redact" else [item.strip() for item in text.split(",")]
    return [item for item in items if item]


def _checked_prices(value: object, where: str) -> tuple[tuple[str, Rates], ...]:
    """Cached tokens cost what other input does, unless they have prices of their own."""
    found = []
    table: dict[str, Any] = value if isinstance(value, dict) else {"": None}
    for model, given in table.items():
        is_whole = isinstance(given, dict) and {"input", "output"} <= given.keys() <= set(Rates._fields)
        if not is_whole or not all(type(rate) in (int, float) and 0 <= rate < 1e9 for rate in given.values()):
            raise DejarunError(
                f"{where} must give dollars for a million tokens of each model, whose name is in quotes: "
                '{ "my-model" = { input = 1.0, output = 4.0 } }. `cache_read` and `cache_write` may be added.'
            )
        found.append((model, Rates(*(given.get(unit, given["input"]) for unit in Rates._fields))))
    return tuple(found)


def _checked(field: str, value: object, where: str) -> Any:
    if field == "sign_key":
        if not isinstance(value, str):
            raise DejarunError(f'{where} must be the path of a private key, such as "/etc/dejarun/private.pem".')
        return value
    if field == "retain_days":
        days: Any = value if isinstance(value, dict) else dict.fromkeys(Retention._fields, value)
        if not all(key in Retention._fields and type(n) in (int, float) and n >= 0 for key, n in days.items()):
            raise DejarunError(f"{where} must be a number of days, or two: {{ failed = 90, healthy = 7 }}.")
        return Retention(**days)
    if field == "adapters":
        names = [*value, *value.values()] if isinstance(value, dict) else [None]
        if not all(isinstance(name, str) and all(map(str.isidentifier, name.split("."))) for name in names):
            example = "pkg.client=my_adapter" if where.isupper() else '{ "pkg.client" = "my_adapter" }, with the quotes'
            raise DejarunError(f"{where} must give the module of each library's adapter, such as {example}.")
        return tuple(value.items())  # type: ignore[attr-defined]
    if field == "prices":
        return _checked_prices(value, where)
    if field == "max_native_mb":
        if type(value) not in (int, float) or not 0 <= value <= 1024:  # type: ignore[operator]
            raise DejarunError(f"{where} must be a number from 0 to 1024, such as 64.")
        return value
    if field == "max_run_mb":
        if not isinstance(value, int | float) or not 0 < value < 1e9:
            raise DejarunError(f"{where} must be a number above 0, such as 64.")
        return value
    if not isinstance(value, list) or not all(isinstance(item, str) and item for item in value):
        raise DejarunError(f'{where} must be a list of non-empty strings, such as ["a", "b"].')
    for item in value:
        if field in ("boundaries", "tools"):
            module, _, function = item.partition(":")
            if not all(part.isidentifier() for part in (*module.split("."), *function.split("."))):
                raise DejarunError(f'{where}: {item!r} names no function. Write it as "pkg.module:function".')
        elif field == "ignore":
            part, colon, name = item.partition(":")
            if item.strip("$.*[]") == "" or (colon and item[0] != "$" and not (part in _IGNORABLE and name.strip("*"))):
                forms = '"header:NAME", "query:NAME", "table:NAME" or a JSON path such as "$.meta.trace"'
                raise DejarunError(f"{where}: {item!r} names nothing that can be left out. Write {forms}.")
        elif field == "commands":
            import shlex

            try:
                _program, *_ = shlex.split(item)
            except ValueError:
                raise DejarunError(f'{where}: {item!r} is no command. Write its first words, as "uv run".') from None
        elif field == "redact":
            import re

            try:
                re.compile(item)
            except re.error as error:
                raise DejarunError(f"{where}: {item!r} is not a regular expression: {error}.") from None
    return tuple(value)


def is_switched_off() -> bool:
    """Whether `DEJARUN_OFF` says to record nothing."""
    return os.environ.get("DEJARUN_OFF", "").lower() not in ("", "0", "false", "no")
