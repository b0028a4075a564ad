"""The watcher: a process beside the program, which the kernel asks before native code names a file or an address.

Native code raises no audit event, and may hold the GIL while it waits for its own threads, so nothing inside the
program's process could answer for it. `_boundaries/native` is the program's side. `docs/capture.md` has the rules.

    kernel.py    the system calls that are watched, and the seccomp listener
    stacks.py    reads the program's Python stacks, to tell native calls from Python's own
    places.py    which paths are state
    watcher.py   the process and its loop
    copying.py   in a recording, copies each file before native code first opens it
    overlay.py   in a replay, performs native file calls on those copies
    fence.py     in a replayed block or test, refuses what native code would change or send
"""
