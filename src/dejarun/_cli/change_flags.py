"""The CHANGES, as flags."""

import argparse
import io
import json
from typing import Any

from dejarun._errors import DejarunError

_BY_EXAMPLE = """With none, every answer comes from the tape, and any other request stops the replay.

  You want to know                          Use
  what if step 3 had answered otherwise?    --set 3=@answer.json --allow model
  does my edited prompt still work?         --allow model
  would the model decide so again?          --live model
  ... from step 7 on?                       --from 7
  would another model do?                   --model anthropic:claude-haiku-4-5
  what follows a call that is not taped?    --default tool:refund=ok
  does my edit work on the old replies?     --loose

--live always asks the real thing. --allow asks it only when the tape has no answer, and --default gives your own \
answer then. Only what a flag names goes live.

WHAT is model, tool:NAME, call:NAME, http:HOST, socket:HOST, db, db:read, file, process or all. VALUE is @FILE, else \
JSON, else text. Flags repeat."""


class _Models(argparse.Action):
    """Keeps the first in `model`, and all in `models`."""

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        args.models = list(dict.fromkeys([*args.models, value]))
        args.model = args.models[0]
        if len(args.models) > 1 and not self.const:
            parser.error("--model is given twice. To compare several models, use `dejarun test`.")


def add_arguments(parser: argparse.ArgumentParser, compares_models: bool = False) -> None:
    group = parser.add_argument_group("CHANGES", _BY_EXAMPLE)

    def repeated(flag: str, metavar: str, text: str) -> None:
        group.add_argument(flag, metavar=metavar, action="append", default=[], help=text)

    repeated("--set", "N=VALUE", "answer step N, or with tool:NAME=VALUE every call of that tool")
    repeated("--live", "WHAT", "really call this, every time")
    group.add_argument(
        "--from", dest="from_", metavar="N", type=int, help="replay until step N, then really call the model"
    )
    how = (
        "ask this model in live calls; PROVIDER:NAME asks another provider" + ". Repeat it to compare" * compares_models
    )
    group.add_argument("--model", metavar="M", action=_Models, const=compares_models, help=how)
    parser.set_defaults(models=[])
    repeated("--param", "K=JSON", "set this parameter in live model calls")
    repeated("--env", "NAME=VALUE", "give the program this variable in place of the recorded one")
    repeated("--default", "WHAT=VALUE", "answer this with VALUE where the tape has no answer")
    repeated("--allow", "WHAT", "really call this where the tape has no answer")
    group.add_argument(
        "--loose",
        action="store_true",
        help="keep the recorded replies for changed prompts, and allow another order or unused steps",
    )
    group.add_argument("--reorder", metavar="SEED", type=int, help="finish concurrent steps in another order")
    group.add_argument("--entry", metavar="MODULE:NAME", help="the app or function that now handles a request")


def keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, as the keywords of `validate.resolve`."""
    given = {name: getattr(args, name) for name in ("live", "from_", "model", "allow", "loose", "reorder", "entry")}
    given |= {name: _pairs(f"--{name}", getattr(args, name)) for name in ("set", "param", "default")}
    given["env"] = _pairs("--env", args.env)
    return {name: value for name, value in given.items() if value or type(value) in (int, str)}


def as_words(args: argparse.Namespace) -> list[str]:
    """The flags that were given, as they would be typed, but for the secrets of `--env`."""
    words = ["--loose"] * args.loose
    for name in ("set", "live", "from_", "model", "param", "default", "allow", "reorder", "entry"):
        given = args.models if name == "model" else getattr(args, name)
        for value in given if isinstance(given, list) else [given] * (given is not None):
            words += [f"--{name.rstrip('_')}", str(value)]
    if variables := _pairs("--env", args.env):
        from dejarun import _settings
        from dejarun._session import lifecycle

        redactor = lifecycle.new_redactor(_settings.load(_settings.find_project()), variables)
        words += (word for name, value in variables.items() for word in ("--env", f"{name}={redactor.data(value)}"))
    return words


def as_typed(args: argparse.Namespace) -> list[str]:
    """The words of `as_words`, with the flags in the order in which each first stands on the command line."""
    words, flags = iter(as_words(args)), [word.partition("=")[0] for word in args.words]
    groups = [[flag] if flag == "--loose" else [flag, next(words)] for flag in words]
    return [word for group in sorted(groups, key=lambda group: flags.index(group[0])) for word in group]


def _pairs(flag: str, words: list[str]) -> dict[str, Any]:
    pairs: dict[str, Any] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not name or not equals:
            raise DejarunError(f"{flag} {word}: there is no value. Write {flag} {name or 'NAME'}=VALUE.")
        if name in pairs:
            raise DejarunError(f"{flag} {name} is given twice. Keep one.")
        value = pairs[name] = text if flag == "--env" else _value(text)
        if flag == "--param" and isinstance(value, str) and value.lstrip().startswith(("{", "[")) and text[0] != '"':
            raise DejarunError(f"--param {name}: {text} is not valid JSON. Check its quotes and brackets.")
    return pairs


def _value(text: str) -> Any:
    json_file = text[1:] if text.startswith("@") and text.lower().endswith(".json") else None
    if text.startswith("@"):
        try:
            with open(text[1:], "rb") as file:
                content = file.read()
            text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
        except (OSError, UnicodeError) as error:
            raise DejarunError(f"cannot read the value in {text[1:]}: {getattr(error, 'strerror', error)}") from None
    try:
        return json.loads(text)
    except ValueError as error:
        if json_file:
            raise DejarunError(
                f"{json_file} is not valid JSON: {error}. Correct it, or rename it to .txt to give its text as it is."
            ) from None
        return text
