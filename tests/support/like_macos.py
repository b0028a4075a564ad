"""Makes a Python on Linux look to dejarun as one on macOS does. A .pth file imports this before the hook runs.

It has no /proc, no kernel fence, no epoll and no extended attributes. It has `os.chflags` and `F_GETPATH`, starts
workers by `spawn`, and gives other numbers to threads and to some errors.
"""

import ctypes
import errno
import fcntl
import gc
import multiprocessing
import os
import posix
import select
import sys
import sysconfig
import threading
import types

sysconfig.get_config_vars()  # they are looked up by the system's name
sys.platform = "darwin"
multiprocessing.set_start_method("spawn")
_readlink, _stat, _fcntl, _ident = posix.readlink, posix.stat, fcntl.fcntl, threading.get_ident


def _hide_proc(event, args):
    if event in ("open", "os.listdir", "os.scandir") and str(args[0]).startswith("/proc/"):
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", args[0])


def _readlink_without_proc(path, **options):
    _hide_proc("open", [path])
    return _readlink(path, **options)


def _fcntl_with_paths(fd, command, *args):
    if command != fcntl.F_GETPATH:
        return _fcntl(fd, command, *args)
    if not (path := _readlink(f"/proc/self/fd/{fd}")).startswith("/"):
        raise OSError(errno.EBADF, "Bad file descriptor")
    return os.fsencode(path).ljust(1024, b"\0")


def chflags(path, flags, follow_symlinks=True):
    sys.audit("os.chflags", path, flags)
    _stat(path, follow_symlinks=follow_symlinks)


def thread_address():
    """What `threading.get_ident()` would give. Locks need the real one."""
    return 0x16F000000 + _ident() % (1 << 26) // 4096 * 4096


sys.addaudithook(_hide_proc)
os.readlink = posix.readlink = _readlink_without_proc
fcntl.F_GETPATH, fcntl.fcntl = 50, _fcntl_with_paths
os.chflags = posix.chflags = chflags
os.supports_follow_symlinks.add(chflags)
gc.get_referents(os.stat_result.__dict__)[0]["st_flags"] = 0
ctypes.pythonapi.PyType_Modified(ctypes.py_object(os.stat_result))
for module, names in [
    (os, "listxattr getxattr setxattr removexattr sched_getaffinity pidfd_open memfd_create pipe2 O_PATH O_TMPFILE"),
    (select, "epoll"),
]:
    for name in names.split():
        vars(module).pop(name, None)
sys.modules["_scproxy"] = types.SimpleNamespace(
    _get_proxies=dict, _get_proxy_settings=lambda: {"exclude_simple": False, "exceptions": []}
)
errno.ECONNREFUSED, errno.ENOTEMPTY = 61, 66
threading.thread_address = thread_address
