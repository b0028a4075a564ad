"""debugpy, and the pydevd inside it, which editors debug with."""

import _thread
import os
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from types import CodeType, FrameType, ModuleType
from typing import Any

from dejarun._debugger import stack, suspend_run
from dejarun._engine.paths import PACKAGE
from dejarun._engine.replay.player import Player
from dejarun._errors import DejarunError, say

_SET_BREAK = 111  # pydevd's number for "stopped at a breakpoint"


def attached() -> Any:
    """pydevd's debugger, if this process has one."""
    pydevd = sys.modules.get("pydevd")
    return None if pydevd is None else pydevd.get_global_debugger()


def patch(pydevd: ModuleType) -> None:
    """These are where it waits, and where it evaluates expressions."""
    for name in ("do_wait_suspend", "handle_breakpoint_condition", "handle_breakpoint_expression"):
        suspend_run.pause_in(pydevd.PyDB, name)


def suspend(frame: FrameType) -> None:
    debugger, thread = attached(), threading.current_thread()
    debugger.set_suspend(thread, _SET_BREAK, suspend_other_threads=debugger.multi_threads_single_notification)
    debugger.do_wait_suspend(thread, frame, "line", None)


def serve(player: Player, port: int, seal: Callable[[], dict[str, str]]) -> dict[str, str]:
    """Wait for an editor on a loopback port. Calls `seal`, and returns the fences that hold for every thread.

    It leaves `sys.breakpointhook` as it was before dejarun took it.

    The kernel binds only the threads that start after its fence is raised, and forbids new connections. So it is
    raised between pydevd's connecting to debugpy's adapter, which is another process, and its starting any thread.
    """
    hook = sys.breakpointhook
    try:
        debugpy: Any = import_module("debugpy")
    except ImportError:
        raise DejarunError(f"--debugpy needs debugpy. Install it for {sys.executable}.") from None
    debugpy.configure(subProcess=False)
    pydevd: Any = import_module("pydevd")
    connect, fences = pydevd.start_client, {}

    def connect_and_seal(host: str, adapter_port: int) -> Any:
        connection, alone = connect(host, adapter_port), _thread._count() == 0
        fences.update({name: fence if alone else "hook" for name, fence in seal().items()})
        return connection

    pydevd.start_client = connect_and_seal
    try:
        _, port = debugpy.listen(("127.0.0.1", port))
    except RuntimeError as error:
        raise DejarunError(f"debugpy cannot listen on port {port}: {error}") from None
    if not fences:
        raise DejarunError(f"debugpy {debugpy.__version__} connects in a way that the seal does not know")
    api = import_module("_pydevd_bundle.pydevd_api").PyDevdAPI
    api.terminate_process = lambda *_: suspend_run.leave(player)
    _hide_our_frames(attached())
    sys.breakpointhook = hook.__wrapped__  # type: ignore[attr-defined]
    say(f"waiting for a debugger to attach to 127.0.0.1:{port}")
    debugpy.wait_for_client()
    return fences


def _hide_our_frames(debugger: Any) -> None:
    real = debugger.get_file_type

    def get_file_type(frame: Any, *args: Any, **kwargs: Any) -> Any:
        code = frame.f_code  # to set a breakpoint, pydevd asks about a stand-in
        is_ours = type(code) is CodeType and (code.co_filename.startswith(PACKAGE + os.sep) or stack.is_relay(code))
        return debugger.PYDEV_FILE if is_ours else real(frame, *args, **kwargs)

    debugger.get_file_type = get_file_type
