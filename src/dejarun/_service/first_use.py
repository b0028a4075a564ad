"""What only the first request of a process would do. As set-up it is on every tape, and no replay must use it."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import nullcontext
from types import FunctionType, ModuleType
from typing import Any

from dejarun._boundaries.files.imports import is_generated
from dejarun._engine import context, startup
from dejarun._patching.import_hook import when_imported
from dejarun._patching.patch import wrap

# Functions that keep what they find in a global. These and `_load_unlocked` were checked against CPython 3.11 to 3.14.
_REMEMBERING = {
    "platform": ("uname", "platform", "processor", "libc_ver", "freedesktop_os_release", "architecture"),
    "mimetypes": ("init",),
    "tempfile": ("_get_default_tempdir",),
    "uuid": ("getnode",),
}
_TAKES_ANY = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_IS_LAZY = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def install() -> None:
    _patch_imports()
    _patch_caches()
    for module, names in _REMEMBERING.items():
        for name in names:
            when_imported(module, functools.partial(_patch_first_call, name))


def _is_wanted() -> bool:
    lane = context.here()
    return not context.PASSTHROUGH.get() if lane is None else lane.run.is_request


def _patch_imports() -> None:
    bootstrap = sys.modules["_frozen_importlib"]
    load = bootstrap._load_unlocked

    def _load_unlocked(spec: Any) -> Any:
        is_set_up = _is_wanted() and not (spec.origin and is_generated(spec.origin))
        with startup.setting_up() if is_set_up else nullcontext():
            module = load(spec)
        if spec.name.endswith("._base_client"):
            _patch_platform_probe(module)
        return module

    bootstrap._load_unlocked = _load_unlocked  # type: ignore[attr-defined]
    for name, module in list(sys.modules.items()):
        if name.endswith("._base_client"):
            _patch_platform_probe(module)


def _patch_platform_probe(module: ModuleType) -> None:
    """Make set-up of an async client's first probe of the platform. Checked against openai 3.76, anthropic 2.25."""
    probe, asyncify = getattr(module, "get_platform", None), getattr(module, "asyncify", None)
    if probe is not None and asyncify is not None:

        async def at_once() -> Any:
            with startup.setting_up(once=f"{module.__name__} platform"):
                return probe()

        vars(module)["asyncify"] = lambda function, **more: at_once if function is probe else asyncify(function, **more)


def _patch_first_call(name: str, module: ModuleType) -> None:
    real = getattr(module, name)

    @wrap(module, name)
    def _(*args: Any, **kwargs: Any) -> Any:
        if not _is_wanted():
            return real(*args, **kwargs)
        with startup.setting_up(once=f"{module.__name__}.{name}{args}{kwargs}"):
            return real(*args, **kwargs)


def _patch_caches() -> None:
    """Make set-up of the first call of a cached function without parameters, which holds no request's data."""
    real = functools.lru_cache

    def cached(decorate: Callable[..., Any], function: Any) -> Any:
        if not _takes_nothing(function):
            return decorate(function)
        is_first = [True]

        @functools.wraps(function)
        def fill() -> Any:
            if not (is_first and _is_wanted()):
                return function()
            with startup.setting_up():
                result = function()
            is_first.clear()
            return result

        wrapper = decorate(fill)
        wrapper.__wrapped__ = function
        return wrapper

    @wrap(functools, "lru_cache")
    def _(maxsize: Any = 128, typed: bool = False) -> Any:
        if callable(maxsize):
            return cached(real(128, typed), maxsize)
        return real(maxsize, typed) if maxsize == 0 else functools.partial(cached, real(maxsize, typed))


def _takes_nothing(function: Any) -> bool:
    if type(function) is not FunctionType or "<locals>" in function.__qualname__:
        return False
    code = function.__code__
    return not (code.co_argcount or code.co_kwonlyargcount or code.co_flags & (_TAKES_ANY | _IS_LAZY))
