"""`multiprocessing.Manager`. Each call on one of its proxies is a step; a replay's proxies have no server.

The private names were checked against CPython 3.11 to 3.14.
"""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing import managers, util
from types import ModuleType
from typing import Any

from dejarun._boundaries.multiprocessing import jobs, shared
from dejarun._boundaries.multiprocessing.workers import Workers
from dejarun._engine.context import here
from dejarun._engine.seam import Codec, Lane
from dejarun._patching.patch import patch_method, wrap
from dejarun._values import Data

_PROXY = "$proxy"
_managers: Any = managers


def install(module: ModuleType) -> None:
    patch_method(module.BaseManager, "start")(_start)
    _patch_register(module.BaseManager)
    for cls in (module.SyncManager, getattr(module, "SharedMemoryManager", module.BaseManager)):
        for typeid in cls._registry:
            _patch_creator(cls, typeid)
    _patch_calls(module.BaseProxy)


def _start(lane: Lane, real: Any, self: Any, initializer: Any = None, initargs: Any = ()) -> None:
    served = [entry[0] for entry in self._registry.values() if entry[0] is not None]
    jobs.describe(lane.run, served)  # their code runs in the server
    jobs.flush_streams()
    workers = Workers(lane, "Manager", {"initializer": initializer, "initargs": initargs})
    stop: list[Callable[[], object]] = []

    def start() -> Any:
        self._ctx = workers.redirecting(self._ctx)
        real(self, initializer, initargs)
        stop.append(self.shutdown)
        return self._address

    self._process = None
    self._address = workers.start(start)
    self._state.value = _managers.State.STARTED
    jobs.give_name(lane, self, "Manager")
    self.shutdown = util.Finalize(self, _shut_down, (workers, stop, self._state), exitpriority=1)


def _shut_down(workers: Workers, stop: list[Callable[[], object]], state: Any) -> None:
    workers.end(lambda: stop[0]())
    state.value = _managers.State.SHUTDOWN


def _patch_register(cls: Any) -> None:
    real = cls.register.__func__

    def register(owner: Any, typeid: str, *args: Any, **kwargs: Any) -> None:
        real(owner, typeid, *args, **kwargs)
        _patch_creator(owner, typeid)

    cls.register = classmethod(register)


def _patch_creator(cls: Any, typeid: str) -> None:
    if (real := vars(cls).get(typeid)) is None or real.__module__ != managers.__name__ or hasattr(real, "__wrapped__"):
        return

    @wrap(cls, typeid)
    def _(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self, self, typeid, [args, kwargs], lambda: real(self, *args, **kwargs))


def _patch_calls(cls: Any) -> None:
    real = cls._callmethod

    @wrap(cls, "_callmethod")
    def _(self: Any, methodname: str, args: Any = (), kwds: Any = None) -> Any:
        return _call(
            self, self._manager, methodname, [args, kwds or {}], lambda: real(self, methodname, args, kwds or {})
        )


def _call(target: Any, manager: Any, method: str, arguments: Any, live: Callable[[], Any]) -> Any:
    if (name := jobs.name_of(target)) is None or (lane := here()) is None:
        jobs.report_foreign(target)
        return live()
    result = shared.use(lane, name, method, arguments, live, _results(lane, manager, f"{name}: {method}"))
    if isinstance(result, _managers.BaseProxy):
        jobs.give_name(lane, result, f"shared {result._token.typeid}")
    return result


def _results(lane: Lane, manager: Any, source: str) -> Codec[Any]:
    plain = jobs.results(lane.run, source)

    def dump(result: Any) -> Data:
        if isinstance(result, _managers.BaseProxy):
            return {_PROXY: result._token.typeid, "methods": list(getattr(type(result), "_exposed_", ()))}
        return plain.dump(result)

    def load(data: Data) -> Any:
        return (
            _proxy(manager, data[_PROXY], data["methods"])
            if type(data) is dict and _PROXY in data
            else plain.load(data)
        )

    return Codec(dump, load)


def _proxy(manager: Any, typeid: str, methods: list[str]) -> Any:
    def forward(name: str) -> Callable[..., Any]:
        return lambda self, /, *args, **kwargs: self._callmethod(name, args, kwargs)

    cls = manager._registry[typeid][-1]
    if not isinstance(cls, type):  # not by `MakeProxyType`, which would compile names from the tape
        cls = type(f"AutoProxy[{typeid}]", (_managers.BaseProxy,), {name: forward(name) for name in methods})
    proxy: Any = object.__new__(cls)
    token = _managers.Token(typeid, None, None)
    vars(proxy).update(_token=token, _id=None, _manager=manager, _serializer=manager._serializer)
    return proxy
