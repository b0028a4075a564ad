"""Certificates and client keys, which OpenSSL reads by itself. The machine that replays need not have them."""

from __future__ import annotations

from contextlib import suppress
from types import ModuleType
from typing import Any

from dejarun._engine import context
from dejarun._engine.seam import PLAIN, Call, NotOnTape


def install(ssl: ModuleType) -> None:
    for name in ("load_verify_locations", "load_cert_chain", "set_default_verify_paths"):
        _patch(ssl.SSLContext, name)


def _patch(cls: type, name: str) -> None:
    real = getattr(cls, name)

    def load(self: Any, *args: Any, **kwargs: Any) -> None:
        lane = context.here()
        if lane is None or lane.run.goes_live or context.process_lane() is None:  # a block's may be used after it
            real(self, *args, **kwargs)
            return
        with suppress(NotOnTape):
            call = Call("connect", name, {"load": name}, numbered=False, optional=True)
            lane.cross(call, lambda: real(self, *args, **kwargs), PLAIN)

    load.__name__ = name
    setattr(cls, name, load)
