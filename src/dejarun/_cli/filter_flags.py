"""The filters of `ls` and `test`, as flags."""

import argparse
import re
from datetime import UTC, datetime, timedelta

from dejarun._cli.commands.record import label_pair
from dejarun._store.filters import Filter
from dejarun._store.index import Query

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def add_arguments(parser: argparse.ArgumentParser, *for_the_model: str) -> None:
    """Add the flags. `for_the_model` has other names for `--answered-by`, since `--model` is one of the CHANGES too."""
    add = parser.add_argument_group("FILTERS").add_argument
    add("--label", metavar="K=V", type=label_pair, action="append", default=[], help="only runs with this label")
    add("--failed", action="store_true", help="only runs that failed, were flagged or are incomplete")
    about = "only runs that a model whose name starts so answered"
    add(*for_the_model, "--answered-by", dest="answered_by", metavar="M", help=about)
    add("--tool", metavar="T", help="only runs that called this tool")
    add("--since", metavar="D", type=_checked, help="only runs this recent: 30m, 2h, 7d, or a date or time in UTC")
    add("--grep", metavar="TEXT", help="only runs whose summary or steps hold this text, in any case")


def chosen(args: argparse.Namespace) -> Filter:
    since = args.since and _moment(args.since).strftime("%Y-%m-%dT%H:%M:%S.%f")
    return Filter(Query(tuple(args.label), args.failed, args.answered_by, args.tool, since), args.grep)


def as_words(args: argparse.Namespace) -> list[str]:
    """The flags that were given, as they would be typed."""
    words = [f"--label={key}={value}" for key, value in args.label] + ["--failed"] * args.failed
    given = {name: getattr(args, name) for name in ("answered_by", "tool", "since", "grep")}
    return words + [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value is not None]


def _moment(text: str) -> datetime:
    if found := re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", text):
        return datetime.now(UTC) - timedelta(**{_UNITS[found[2]]: float(found[1])})
    given = datetime.fromisoformat(text)
    return (given if given.tzinfo else given.replace(tzinfo=UTC)).astimezone(UTC)


def _checked(text: str) -> str:
    try:
        _moment(text)
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"expected an age such as 2h or 7d, or a date, not {text!r}") from None
    return text
