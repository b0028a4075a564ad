"""`dejarun view`"""

import argparse
import os
import sys
import threading
import webbrowser
from contextlib import suppress
from urllib.parse import quote

from dejarun import _settings
from dejarun._errors import DejarunError, say
from dejarun._fork.validate import step_of
from dejarun._store.archive import resolve
from dejarun._viewer.library import Library
from dejarun._viewer.server import Server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("tape", metavar="TAPE", nargs="?", help="a path, a run id or `last`; without it, the store's runs and suites")
    add("other", metavar="OTHER", nargs="?", help="a second run, to see beside the first")
    add("--step", type=int, metavar="N", help="open on this step of TAPE")
    add("--port", type=int, default=0, metavar="P", help="listen on this port of 127.0.0.1, not on any free one")
    add("--no-browser", action="store_true", help="only print the address")


def run(args: argparse.Namespace) -> int:
    project = _settings.find_project()
    library = Library(project)
    keys = [library.admit(resolve(name, project)) for name in (args.tape, args.other) if name is not None]
    tapes = [library.tape(key) for key in keys]
    route = [["run", "compare"][len(keys) - 1], *map(quote, keys)] if keys else []
    if args.step is not None:
        if not tapes:
            raise DejarunError("--step needs a tape: dejarun view TAPE --step N")
        step_of(tapes[0], args.step, "--step")
        route.append(f"a{args.step}" if args.other else str(args.step))
    with Server(library, args.port) as server, suppress(KeyboardInterrupt):
        url = server.url + ("#/" + "/".join(route) if route else "")
        print(url, flush=True)
        say("the viewer is at that address until you press Ctrl-C")
        if not args.no_browser:
            _open_browser(url)
        server.serve_forever()
    return 0


def _open_browser(url: str) -> None:
    # Without a display, `webbrowser` would start a text browser, which cannot run the page.
    if sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
