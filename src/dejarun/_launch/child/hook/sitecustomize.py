"""Loaded by every Python that the launched command starts, through PYTHONPATH. The first becomes the run.

Any Python 3 must be able to parse this file, so that an old one can say what is wrong.
"""

import atexit
import gc
import os
import sys


def _hide(folder, changes):  # type: (str, dict[str, list[str | None]]) -> None
    """Leave the path and the environment as they would be without us. What a wrapper has changed since, stays."""
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    sys.path_importer_cache.pop(folder, None)
    for name, (ours, theirs) in changes.items():
        now = os.environ.get(name)
        if now == ours and theirs is None:
            del os.environ[name]
        elif now == ours and theirs is not None:
            os.environ[name] = theirs
        elif now and name == "PYTHONPATH":
            os.environ[name] = os.pathsep.join(entry for entry in now.split(os.pathsep) if entry != folder)


def _chain():  # type: () -> None
    """Run the `sitecustomize` that this one hides."""
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)  # the import system looks for it there when we return


def _load(libraries):  # type: (dict[str, str]) -> None
    """Import the launcher's own dejarun, and lend its dependencies to an interpreter that lacks them."""
    from importlib.machinery import PathFinder

    class Lender:
        @staticmethod
        def find_spec(name, path=None, target=None):  # type: ignore[no-untyped-def]
            if name not in libraries or (name != "dejarun" and PathFinder.find_spec(name)):
                return None
            return PathFinder.find_spec(name, [libraries[name]])

    sys.meta_path.insert(0, Lender)
    try:
        __import__("dejarun")
    finally:
        sys.meta_path.remove(Lender)
    if not all(name == "dejarun" or PathFinder.find_spec(name) for name in libraries):
        sys.meta_path.append(Lender)


def _join(plan):  # type: (dict) -> None  # type: ignore[type-arg]
    """A further Python of a service. It may be any program at all, so it must start whatever happens here."""
    try:
        if sys.version_info >= (3, 11):  # noqa: UP036
            _load(plan["libraries"])
            from dejarun._service import starting

            starting.launched(plan["options"], plan["hash_seed"])
    except Exception as error:
        sys.stderr.write("dejarun: process " + str(os.getpid()) + " is not recorded: " + str(error) + "\n")


def _watch_child(text):  # type: (str) -> None
    """A child of a recorded program. dejarun is loaded only if it imports a way to call a model, or to start more."""
    import json

    plan = json.loads(text)
    _hide(plan["hook"], plan["changes"])
    ways = ("http.client", "httpx", "httpx2", "aiohttp", "urllib3", "botocore", "grpc", "mcp", "dspy", "subprocess")

    class Trigger:
        @staticmethod
        def find_spec(name, path=None, target=None):  # type: ignore[no-untyped-def]
            if name not in ways:
                return None
            sys.meta_path.remove(Trigger)
            try:
                _load(plan["libraries"])
                from dejarun._launch.child import subprocess_main

                subprocess_main.start(plan)
            except Exception:  # the child must run whatever happens here
                pass
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            return next(filter(None, specs), None)

    if sys.version_info >= (3, 11) and sys.implementation.name == "cpython":
        sys.meta_path.insert(0, Trigger)


def _main():  # type: () -> None
    text, of_a_child = os.environ.pop("_DEJARUN_PLAN", None), os.environ.pop("_DEJARUN_CHILD", None)
    if of_a_child is not None:
        _watch_child(of_a_child)
        return _chain()
    if text is None:
        _hide(os.path.dirname(__file__), {})
        return _chain()
    at_exit = []  # type: list  # type: ignore[type-arg]
    atexit.register(lambda: [action() for action in at_exit])  # the first to register is the last to run

    import json

    plan = json.loads(text)
    plan["hash_seed"] = os.environ.get("PYTHONHASHSEED")
    if plan["mode"] == "serve":  # a server may start its workers as new Pythons, and each of them records
        os.environ["_DEJARUN_PLAN"] = text
        _hide(plan["hook"], {})
    else:
        _hide(plan["hook"], plan["changes"])

    def tell(**message):  # type: (object) -> None
        pipe = os.open(plan["pipe"], os.O_WRONLY | os.O_NONBLOCK)
        os.write(pipe, (json.dumps(message) + "\n").encode())
        os.close(pipe)

    try:
        os.unlink(plan["token"])
    except OSError:
        if plan["mode"] == "serve":
            _join(plan)
            return _chain()
        try:  # noqa: SIM105
            tell(event="another", argv=" ".join(getattr(sys, "orig_argv", ["python"]))[:200])
        except OSError:  # the launcher has gone
            pass
        if plan["mode"] == "replay":
            os._exit(123)
        return _chain()

    try:
        if sys.version_info < (3, 11) or sys.implementation.name != "cpython":
            raise RuntimeError("it needs CPython 3.11 or later")
        _load(plan["libraries"])
        if plan["mode"] == "serve":
            from dejarun._service import starting

            starting.launched(plan["options"], plan["hash_seed"])
            tell(event="started", pid=os.getpid())
        else:
            gc.disable()  # all that is made from here to the program's start is here to stay
            from dejarun._launch.child import main

            at_exit.append(main.start(plan).finish)
    except BaseException as error:
        why = str(error)
        if not type(error).__module__.startswith("dejarun"):
            why = "cannot start in " + sys.executable + ": " + why
            why += ". Install dejarun beside the program." if isinstance(error, ImportError) else ""
        try:
            tell(event="trouble", message=why[:1000])
        finally:
            os._exit(125)
    return _chain()


_main()
