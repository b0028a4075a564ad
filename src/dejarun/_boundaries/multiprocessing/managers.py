"""`multiprocessing.Manager`. Each call on one of its proxies is a step; a replay's proxies have no server.

The private names were checked against CPython 3.11 to 3.14.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from multiprocessing import managers, util
from types import ModuleType
from typing import Any

from dejarun._boundaries.multiprocessing import jobs, shared
from dejarun.ext import Codec, Data, Lane, patch_method

_PROXY = "$proxy"
_managers: Any = managers


def install(module: ModuleType) -> None:
    patch_method(module.BaseManager, "start")(_start)
    patch_method(module.BaseManager, "register", always=True)(_register)
    for cls in (module.SyncManager, getattr(module, "SharedMemoryManager", module.BaseManager)):
        for typeid in cls._registry:
            _patch_creator(cls, typeid)
    patch_method(module.BaseProxy, "_callmethod")(_call_method)


def _start(lane: Lane, real: Any, self: Any, initializer: Any = None, initargs: Any = ()) -> None:
    served = [entry[0] for entry in self._registry.values() if entry[0] is not None]
    jobs.describe(lane.run, served)  # their code runs in the server
    jobs.flush_streams()
    workers = jobs.Workers(lane, "Manager", {"initializer": initializer, "initargs": initargs})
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


def _shut_down(workers: jobs.Workers, stop: list[Callable[[], object]], state: Any) -> None:
    workers.end(lambda: stop[0]())
    state.value = _managers.State.SHUTDOWN


def _register(lane: Lane | None, real: Any, cls: Any, typeid: str, *args: Any, **kwargs: Any) -> None:
    real(cls, typeid, *args, **kwargs)
    _patch_creator(cls, typeid)


def _patch_creator(cls: Any, typeid: str) -> None:
    if (real := vars(cls).get(typeid)) and real.__module__ == managers.__name__ and not hasattr(real, "__wrapped__"):
        patch_method(cls, typeid)(partial(_create, typeid))


def _create(typeid: str, lane: Lane, real: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _call(lane, self, self, typeid, [args, kwargs], lambda: real(self, *args, **kwargs))


def _call_method(lane: Lane, real: Any, self: Any, methodname: str, args: Any = (), kwds: Any = None) -> Any:
    kwds = kwds or {}
    return _call(lane, self, self._manager, methodname, [args, kwds], lambda: real(self, methodname, args, kwds))


def _call(lane: Lane, target: Any, manager: Any, method: str, arguments: Any, live: Callable[[], Any]) -> Any:
    if (name := jobs.name_of(target)) is None:
        jobs.report_foreign(target)
        return live()
    call = shared.call_on(lane, name, method, arguments)
    result = lane.cross(call, live, _results(lane, manager, call.name))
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
        is_a_proxy = type(data) is dict and _PROXY in data
        return _proxy(manager, data[_PROXY], data["methods"]) if is_a_proxy else plain.load(data)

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
