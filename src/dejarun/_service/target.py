"""What `--each MODULE:NAME` names, and how its calls are intercepted."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from dejarun._engine import context, startup
from dejarun._errors import DejarunError
from dejarun._patching.replace_code import redirect
from dejarun._service import asgi, calls, celery_tasks, wsgi
from dejarun._service.request import Host, is_within_a_request

_MARK = "_dejarun_each"
_ANY = object()
_OTHER_APPS = ("aiohttp.web_app.Application", "tornado.web.Application")  # callable, but no request calls them


class Target(NamedTuple):
    module: str
    name: str  # it may have dots
    is_factory: bool

    @classmethod
    def parse(cls, text: str, flag: str = "--each") -> Target:
        if not (found := re.fullmatch(r"(\w+(?:\.\w+)*):((?!__)\w+(?:\.(?!__)\w+)*)(\(\))?", text)):
            raise DejarunError(f"{flag} {text}: write it as MODULE:NAME, such as shop.api:app or worker:handle.")
        return cls(found[1], found[2], bool(found[3]))

    def __str__(self) -> str:
        return f"{self.module}:{self.name}{'()' * self.is_factory}"

    def find(self, module: ModuleType, flag: str = "--each") -> Any:
        found: Any = module
        for part in self.name.split("."):
            if not hasattr(found, part):
                raise DejarunError(f"{flag} {self}: {self.module} has no {self.name}. Name a function or an app of it.")
            found = getattr(found, part)
        if not callable(found) or isinstance(found, type):
            raise DejarunError(f"{flag} {self}: that is a {type(found).__name__}. Name a function, a method or an app.")
        return found


class Attached:
    """Attributes: `call`, which makes a request; `own`, the function that is the user's, if it is not an app."""

    def __init__(self, host: Host, target: Target, module: ModuleType) -> None:
        self._host, self._target = host, target
        self.shared = calls.shared_objects(vars(module))
        self.found = found = target.find(module)
        self._function = calls.Function(host, target.name, self.shared, celery_tasks.describer(found))
        self.own = inspect.unwrap(_function_of(found, target)[0])
        self.call: Callable[..., Any] = found
        if target.is_factory:
            redirect(_function_of(found, target)[0], self._watch_factory, _MARK)
        else:
            self._intercept(found)

    def _watch_factory(self, factory: Callable[..., Any]) -> Callable[..., Any]:
        def make(*args: Any, **kwargs: Any) -> Any:
            with startup.setting_up():
                app = factory(*args, **kwargs)
            with context.passthrough():
                self._intercept(app)
            return app

        return make

    def _intercept(self, found: Any) -> None:
        function, instance = _function_of(found, self._target)
        self.call = function if instance is _ANY else MethodType(function, instance)
        # A class's `__call__` serves all its instances, and a factory may make many.
        instances = vars(function).get(_MARK + "_of")
        if instances is None:
            instances = []
            redirect(function, lambda original: partial(self._dispatch, original, instances), _MARK)
            vars(function)[_MARK + "_of"] = instances
        instances.append(instance)

    def _dispatch(self, original: Any, instances: list[object], /, *args: Any, **kwargs: Any) -> Any:
        if instances[0] is not _ANY:
            if not (args and any(args[0] is each for each in instances)):
                return original(*args, **kwargs)
            original, args = MethodType(original, args[0]), args[1:]
        given = (*args, *kwargs.values())
        if asgi.is_call(given):
            return asgi.serve(self._host, original, *given)
        if wsgi.is_call(given):
            return wsgi.serve(self._host, original, *given)
        if is_within_a_request():
            return original(*args, **kwargs)
        if context.here() is not None:
            self._host.warn(f"{self._target} was called during start-up. Such a call gets no tape of its own.")
            return original(*args, **kwargs)
        return self._function.run(original, args, kwargs)


def _function_of(found: Any, target: Target) -> tuple[FunctionType, object]:
    """The function that every call goes through, and the instance that it must be called on."""
    if type(found) is FunctionType:
        return found, _ANY
    if isinstance(found, MethodType) and type(found.__func__) is FunctionType:
        return found.__func__, found.__self__
    for name in ("__wrapped__", "fn"):  # a task of a queue library, whose workers do not call the object
        if isinstance(inner := getattr(found, name, None), FunctionType | MethodType):
            return _function_of(inner, target)
    if any(f"{cls.__module__}.{cls.__name__}" in _OTHER_APPS for cls in type(found).__mro__):
        raise DejarunError(
            f"--each {target}: this app is neither ASGI nor WSGI. Name a function that its handlers pass data to."
        )
    if type(method := inspect.getattr_static(type(found), "__call__", None)) is FunctionType:
        return method, found
    raise DejarunError(f"--each {target}: a {type(found).__name__} cannot be intercepted. Name a Python function.")
