"""Which of the paths that native code names are state, and where a path leads."""

import errno
import os
import sys
from collections.abc import Callable

from dejarun._engine.paths import STDLIB, is_library, is_within

_SYSTEM = (
    "/proc/", "/sys/", "/etc/", "/bin/", "/sbin/", "/lib/", "/lib64/", "/nix/store/", "/gnu/store/", "/System/",
    "/usr/bin/", "/usr/sbin/", "/usr/lib/", "/usr/lib64/", "/usr/libexec/", "/usr/share/", "/usr/include/", "/usr/ssl/",
    "/usr/local/bin/", "/usr/local/lib", "/usr/local/share/", "/usr/local/etc/", "/usr/local/ssl/", "/usr/local/cuda",
    "/run/systemd/", "/run/nscd/", "/var/run/nscd/", "/var/lib/sss/", "/var/cache/fontconfig/", "/dev/",
    "/var/db/passwd.db/", "/var/db/group.db/", "/var/db/shadow.db/", "/var/db/services.db/", "/var/db/nscd/",
    "/run/secrets/", "/var/run/secrets/", "/.dockerenv/", "/run/.containerenv/",
)  # fmt: skip
# What runtimes keep in /dev/shm to talk to other processes. Anything else there may be a store.
_SHARED_MEMORY = tuple(f"/dev/shm/{name}" for name in ("sem.", "psm_", "__KMP", "torch_", "nccl", "cuda", "lttng"))
_CODE = (".so", ".pyc")
_CREDENTIALS = (".pem", ".crt", ".cer", ".key", ".p12", ".pfx", "/.netrc", "/.pgpass", "/.my.cnf", "/.git-credentials")
_CREDENTIAL_FOLDERS = ("/.aws/", "/.ssh/", "/.gnupg/", "/.azure/", "/.kube/", "/gcloud/", "/stored_secrets/")
_MOST_LINKS = 40


class Places:
    def __init__(self, project: str, scratch: str) -> None:
        self._project = project
        interpreters = {STDLIB, sys.prefix, sys.base_prefix}
        parts = ("bin", "lib", "lib64", "share", "ssl", "etc", "include", "pyvenv.cfg")
        installed = {os.path.join(folder, part) for folder in interpreters for part in parts}
        installed |= {os.path.realpath(folder) for folder in installed}
        self._apart = tuple(f"{folder}/" for folder in (scratch, *installed) if not is_within(project, folder))
        self._landmarks = (project, scratch, *installed)

    def is_state(self, path: str) -> bool:
        """False for installed code, the system and credentials. Those are never copied, and a replay reads its own."""
        folder = path + "/"
        if folder.startswith(self._apart) or is_library(path) or path.endswith(_CODE + _CREDENTIALS) or ".so." in path:
            return False
        if any(name in folder for name in _CREDENTIAL_FOLDERS):
            return False
        is_a_store_in_memory = path.startswith("/dev/shm/") and not path.startswith(_SHARED_MEMORY)
        return is_within(path, self._project) or is_a_store_in_memory or not folder.startswith(_SYSTEM)

    def is_on_the_way(self, path: str) -> bool:
        """Whether this folder holds the project or the interpreter. Finding a real path asks about each such one."""
        return any(is_within(landmark, path) for landmark in self._landmarks)

    def is_private(self, path: str) -> bool:
        """Whether this looks like a library's own settings or cache, such as `~/.cache/models`."""
        return "/." in path and not is_within(path, self._project)

    def is_a_cache(self, path: str) -> bool:
        return self.is_private(path) and "cache" in path.lower()


def resolve(path: str, follow: bool, target_of: Callable[[str], str | None]) -> str:
    """An absolute path without `..` and links, but for a last link that is not to be followed.

    Args:
        target_of: Gives the target of a link, and None for anything else.
    """
    done, remaining, links = "", path.split("/")[::-1], 0
    while remaining:
        part = remaining.pop()
        if part == "..":
            done = done.rpartition("/")[0]
        elif part not in ("", "."):
            if (target := target_of(f"{done}/{part}") if remaining or follow else None) is None:
                done = f"{done}/{part}"
                continue
            if (links := links + 1) > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            done = "" if target.startswith("/") else done
            remaining += target.split("/")[::-1]
    return done or "/"
