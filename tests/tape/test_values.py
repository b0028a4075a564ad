import array
import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import http
import json
import os
import pathlib
import ssl
import subprocess
import sys
import threading
import time
import types
import typing
import uuid
import zoneinfo

import msgpack
import numpy as np
import pydantic
import pytest

from dejarun._values import values

T = typing.TypeVar("T")
Point = collections.namedtuple("Point", "x y")
Access = enum.Flag("Access", "READ WRITE")


@dataclasses.dataclass(frozen=True, slots=True)
class Login(typing.Generic[T]):
    user: T
    password: str = ""


class Order(pydantic.BaseModel, typing.Generic[T], extra="allow"):
    item: T
    when: dt.datetime | None = None
    _note: str = "private"


class Node:
    def __init__(self):
        self.next = self


class Closes:
    def __del__(self):
        pass


class Refused(Exception):
    def __init__(self, *, code, held=None):
        super().__init__(f"refused with {code}")
        self.code, self.held = code, held


def stored(data):
    return msgpack.unpackb(msgpack.packb(data, strict_types=True))


def again(error, refs=None, replay_refs=None):
    return values.load_error(stored(values.dump_error(error, refs)), replay_refs)


@pytest.mark.parametrize(
    "value",
    [
        [(1, "a"), {2}, frozenset({3}), {1: 2, "a": 3, (4,): 5}, {"$": "tuple"}, bytearray(b"x"), 1j, range(3)],
        [dt.date(2020, 1, 2), dt.time(1, 2, tzinfo=dt.UTC), dt.timedelta(-1, 2, 3), dt.datetime(2020, 1, 2)],
        dt.datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin")),
        [
            decimal.Decimal("1.10"),
            fractions.Fraction(1, 3),
            uuid.UUID(int=5),
            pathlib.Path("a/b"),
            array.array("i", [1]),
        ],
        [http.HTTPStatus.OK, Access.READ | Access.WRITE, Access(0), Point(1, [2]), Login("ann")],
        [os.stat("."), time.gmtime(0), types.SimpleNamespace(a=1)],
        [Order(item=Login(1), other=2), Order[int](item=1), pydantic.SecretStr("")],
        [collections.deque([1], 3), collections.OrderedDict(b=1, a=2), collections.Counter("aab")],
        collections.defaultdict(list, a=[1]),
    ],
)
def test_values_come_back_equal_and_of_the_same_type(value):
    data = stored(values.dump(value))
    assert values.load(data) == value
    assert repr(values.load(data)) == repr(value)
    assert "'$': 'object'" not in repr(values.plain(data))


def test_hidden_fields_survive():
    stat, order = os.stat("."), Order(item=1, when="2020-01-02T03:04:05+02:00")
    loaded_stat, loaded_order = values.load(stored(values.dump([stat, order])))
    assert loaded_stat.st_mtime_ns == stat.st_mtime_ns
    assert loaded_order.model_dump_json(exclude_unset=True) == order.model_dump_json(exclude_unset=True)


@pytest.mark.parametrize(
    "value",
    [
        np.arange(6, dtype="f4").reshape(2, 3).T,
        np.float64(0.5),
        np.str_("a"),
        np.array(["a", "bc"]),
        np.array([{"a": 1}, None]),
        np.zeros((0, 2)),
        np.array([(1, 2.0)], dtype=[("a", "i4"), ("b", "f8")]),
        np.datetime64("2020-01-02"),
    ],
)
def test_numpy(value):
    assert repr(values.load(stored(values.dump(value)))) == repr(value)


def test_cycles_and_local_classes():
    class Local(Node):
        pass

    node = values.load(stored(values.dump(Local())))
    assert type(node) is Local
    assert node.next is node


def test_what_is_not_data_is_unstorable():
    loop = []
    loop.append(loop)
    for value in (threading.Lock(), lambda: 0, Closes(), Node, sys, sys.stdout, iter([]), loop, [json.JSONDecoder()]):
        with pytest.raises(values.Unstorable):
            values.dump(value)


@pytest.mark.parametrize("name", ["this:Zen", "subprocess:Popen", "os:system", "_io:FileIO", f"{__name__}:Closes"])
@pytest.mark.parametrize("form", ["object", "enum", "struct"])
def test_loading_imports_and_calls_nothing(name, form):
    with pytest.raises(values.Unloadable):
        values.load({"$": form, "type": name, "name": "x", "items": [], "more": {}})
    assert "this" not in sys.modules


def test_fields_stay_visible_to_redaction(redactor):
    data = values.dump([Login("ann", "s3cr3t!x"), {1: 2, "api_key": "other-s3cr3t"}, pydantic.SecretStr("a s3cr3t")])
    assert "s3cr3t" not in repr(redactor.data(data))
    assert values.load(redactor.data(data))[0] == Login("ann", "REDACTED")


def caught(action):
    try:
        action()
    except Exception as error:
        return error


@pytest.mark.parametrize(
    "error",
    [
        OSError(2, "missing", "a", None, "b"),
        TimeoutError("timed out"),
        BlockingIOError(11, "again", 5),
        ssl.SSLCertVerificationError(1, "bad certificate"),
        KeyError("k"),
        SystemExit(3),
        KeyboardInterrupt(),
        Refused(code=7),
        subprocess.CalledProcessError(1, ["ls"], b"out"),
        ExceptionGroup("many", [ValueError(1), ExceptionGroup("more", [Refused(code=1)])]),
        caught(lambda: b"\xff".decode()),
        caught(lambda: json.loads("{")),
        caught(lambda: compile("(", "f.py", "exec")),
        caught(lambda: Order[int](item="x")),
    ],
    ids=lambda error: type(error).__name__,
)
def test_exceptions_come_back_alike(error):
    loaded = again(error)
    assert (type(loaded), str(loaded), repr(loaded), vars(loaded)) == (
        type(error),
        str(error),
        repr(error),
        vars(error),
    )
    for field in ("errno", "filename", "code", "characters_written"):
        assert getattr(loaded, field, None) == getattr(error, field, None)


def test_chains_notes_refs_and_stand_ins():
    lock, then, now = threading.Lock(), object(), object()
    error = Refused(code=then, held=types.SimpleNamespace(status=429, lock=lock))
    error.__cause__ = cause = ValueError("why")
    cause.__context__ = error
    error.add_note("a note")

    loaded = again(error, {"request": then}, {"request": now})

    assert loaded.code is now
    assert (loaded.held.status, repr(loaded.held.lock)) == (429, repr(lock))
    assert loaded.__cause__.__context__ is loaded
    assert loaded.__suppress_context__
    assert loaded.__notes__ == ["a note"]


def test_an_exception_whose_type_is_not_loaded_keeps_its_name_and_base():
    data = values.dump_error(ConnectionResetError(104, "reset"))
    data["data"]["type"] = "absent.module:Dropped"
    loaded = values.load_error(data)
    assert isinstance(loaded, ConnectionError)
    assert (type(loaded).__name__, str(loaded), loaded.errno) == ("Dropped", "[Errno 104] reset", 104)


def test_plain_data_is_the_same_whether_or_not_two_equal_objects_are_one():
    from types import SimpleNamespace

    one = SimpleNamespace(sku="a")
    assert values.plain(values.dump([one, one])) == values.plain(values.dump([one, SimpleNamespace(sku="a")]))
