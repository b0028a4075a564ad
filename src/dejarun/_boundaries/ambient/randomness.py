"""Random numbers, random bytes and ids.

`secrets`, `uuid.uuid4` and numpy's seeds all come from `os.urandom`. Each draw is taped, rather than a seed, so that
tokens stay unpredictable and one more draw moves no other.
The private names were checked against CPython 3.11 to 3.14, and uuid-utils 1.3.
"""

import os
import sys
from functools import partial
from types import FrameType, ModuleType
from typing import Any

from dejarun._engine.context import call_through, here
from dejarun._engine.run import Run
from dejarun._engine.seam import PLAIN, TYPED, Codec, Lane
from dejarun._patching.patch import patch_method, replace, wrap

_NATIVE_IDS = ("uuid1", "uuid4", "uuid6", "uuid7", "uuid8")


def install(module: ModuleType) -> None:
    name = module.__name__
    if name == "os":
        _patch_bytes(os, "urandom")
        if hasattr(os, "getrandom"):
            _patch_bytes(os, "getrandom")
    elif name == "ssl":
        _patch_bytes(module, "RAND_bytes")
    elif name == "random":
        _patch_random(module)
    elif name == "uuid":
        _patch_draw(module, "uuid1", "uuid1", Codec(str, module.UUID))
        _patch_draw(module, "getnode", "node")
    elif name == "bson.objectid":
        patch_method(module.ObjectId, "__init__")(partial(_make_object_id, module.ObjectId))
    elif name == "tempfile":
        names = module._RandomNameSequence
        patch_method(names, "__next__")(lambda lane, real, self: lane.value("tempname", partial(real, self)))
    else:  # a library that makes ids in native code
        for name in filter(vars(module).__contains__, _NATIVE_IDS):
            _patch_draw(module, name, name, Codec(str, module.UUID))
        for name in filter(vars(module).__contains__, ("_uuid4_int", "_uuid7_int")):
            _patch_draw(module, name, name[1:])
        if hasattr(module, "uuid4_bulk"):
            replace(module, "uuid4_bulk", lambda n: [module.uuid4() for _ in range(n)])
            replace(module, "uuid4_as_strings_bulk", lambda n: [str(module.uuid4()) for _ in range(n)])


def _patch_bytes(module: ModuleType, name: str) -> None:
    real = getattr(module, name)

    def draw(size: int, *args: Any, **kwargs: Any) -> Any:
        lane = here()
        if lane is None:
            return real(size, *args, **kwargs)
        drawn = lane.value(f"bytes{size}", lambda: real(size, *args, **kwargs))
        if size == 1 and (alphabet := _alphabet()):
            lane.run.redactor.traces.chosen.setdefault(alphabet, bytearray()).extend(drawn)
        return drawn

    replace(module, name, draw)


def _alphabet() -> bytes | None:
    """The characters among which `secrets.choice` is choosing, if this draw is for that. They may spell a password."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__name__") == "random":
        if frame.f_code.co_name == "choice":
            among = frame.f_locals.get("seq")
            return among.encode() if type(among) is str and among.isascii() and len(among) >= 10 else None
        frame = frame.f_back
    return None


def _patch_draw(module: ModuleType, name: str, source: str, codec: Codec[Any] = PLAIN) -> None:
    real = getattr(module, name)

    def draw(*args: Any, **kwargs: Any) -> Any:
        lane = here()
        return real(*args, **kwargs) if lane is None else lane.value(source, lambda: real(*args, **kwargs), codec)

    replace(module, name, draw)


def _make_object_id(cls: Any, lane: Lane, initialize: Any, self: Any, oid: Any = None) -> None:
    """Tape a whole id, since it ends in a counter that all of a process's threads and requests share."""
    if oid is None and lane.run.rules >= 2:
        oid = lane.value("object id", lambda: call_through(cls).binary)
    initialize(self, oid)


class _Seeding:
    def __init__(self, run: Run) -> None:
        self.by_program = False


def _draws_live(lane: Lane) -> bool:
    """A seed in the code is code: an edit to it must count. Threads may still draw in any order."""
    return lane.run.state(_Seeding).by_program and not lane.run.threaded


def _patch_random(random: ModuleType) -> None:
    random._urandom = os.urandom  # type: ignore[attr-defined]
    shared = random._inst
    seed, getstate, setstate = random.Random.seed, random.Random.getstate, random.Random.setstate
    was_seeded = False  # in any run

    def note_seeding(generator: Any, by_program: bool) -> None:
        nonlocal was_seeded
        if generator is shared and (lane := here()) is not None:
            lane.run.state(_Seeding).by_program, was_seeded = by_program, True

    @wrap(random.Random, "seed")
    def _(self: Any, a: Any = None, version: int = 2) -> None:
        note_seeding(self, a is not None)
        if a is None and here() is not None:
            a = os.urandom(32)
        seed(self, a, version)

    @wrap(random.Random, "setstate")
    def _(self: Any, state: Any) -> None:
        note_seeding(self, True)
        setstate(self, state)

    @wrap(random.Random, "getstate")  # draws that follow a `setstate` are live, so the state has to be the recorded one
    def _(self: Any) -> Any:
        if self is not shared or (lane := here()) is None or (was_seeded and _draws_live(lane)):
            return getstate(self)
        return lane.value("state", lambda: getstate(self), TYPED)

    # Every other function of the module is a method of the shared generator that calls one of these two.
    real_random, real_bits = shared.random, shared.getrandbits

    def fraction() -> Any:
        if (lane := here()) is None or (was_seeded and _draws_live(lane)):
            return real_random()
        return lane.run.number(lane, "random", real_random, False)

    def bits(k: int, /) -> Any:
        if (lane := here()) is None or (was_seeded and _draws_live(lane)):
            return real_bits(k)
        return lane.run.number(lane, f"bits{k}", partial(real_bits, k), False)

    replace(random, "random", fraction)
    replace(random, "getrandbits", bits)
    shared.random, shared.getrandbits = random.random, random.getrandbits
    vars(random).update(seed=shared.seed, getstate=shared.getstate, setstate=shared.setstate)
