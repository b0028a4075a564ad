"""Certificates and client keys, which OpenSSL reads by itself. The machine that replays need not have them."""

from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from dejarun.ext import PLAIN, Call, Lane, NotOnTape, patch_method
from dejarun.ext._internal import process_lane


def install(ssl: ModuleType) -> None:
    for name in ("load_verify_locations", "load_cert_chain", "set_default_verify_paths"):
        patch_method(ssl.SSLContext, name)(partial(_load, name))


def _load(name: str, lane: Lane, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if lane.run.goes_live or process_lane() is None:  # a block's context may be used after the block
        return real(*args, **kwargs)
    with suppress(NotOnTape):
        call = Call("connect", name, {"load": name}, numbered=False, optional=True)
        lane.cross(call, lambda: real(*args, **kwargs), PLAIN)
