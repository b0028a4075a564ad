"""Checks what `--each` or `dejarun.install` was given, and starts the service's recorder."""

import os
import sys
from typing import Any

from dejarun import _settings
from dejarun._engine import context, startup
from dejarun._errors import DejarunError
from dejarun._service import service, target_source
from dejarun._service.target import Target
from dejarun._session import process_info, signatures, uncommitted
from dejarun._tape import store


def options(
    each: str, keep: str, sample: float, labels: dict[str, str], command: list[str], project: str
) -> dict[str, Any]:
    """The fields of `service.Options`. Raises `DejarunError` for anything that would only show later."""
    if not isinstance(each, str):
        raise DejarunError('`each` must be text, such as "shop.api:app".')
    if keep not in ("all", "failures"):
        raise DejarunError(f"`keep` is {keep!r}. Use all or failures.")
    if not 0 <= sample <= 1:
        raise DejarunError(f"the sample rate is {sample}. Give a share from 0 to 1, such as 0.01.")
    if sample and keep == "all":
        raise DejarunError(
            "a sample is taken of the tapes that would be dropped, and all are kept. Add --keep failures."
        )
    signatures.signing_key(project, _settings.load(project))
    _check_target(Target.parse(each), command, project)
    folder = store.folder_for_recording(project)
    revision = process_info.revision(project)
    header = {"command": command, "labels": labels, **revision}
    given = {"each": each, "keep": keep, "sample": sample, "project": project, "store": folder, "header": header}
    return given | {"uncommitted": uncommitted.listing(project, revision)}


def _check_target(target: Target, command: list[str], project: str) -> None:
    """Check that the target exists. A server may be told of the app's folder in any of its words."""
    words = [word.rpartition("=")[2] for word in command[1:]]
    scripts = [word for word in words if word.endswith(".py") and os.path.isfile(word)]
    named = [*filter(os.path.isdir, words), *map(os.path.dirname, scripts)]
    folders = [*named, "", project, os.path.join(project, "src"), *sys.path]
    if target.module == "__main__":
        file = scripts[0] if scripts else None
    elif (file := getattr(sys.modules.get(target.module), "__file__", None)) is None:
        file = target_source.find_module(target.module, folders)
        package = target.module.split(".")[0]
        if file is None and not any(finder.find_spec(package, None) for finder in sys.meta_path[3:]):
            raise DejarunError(
                f"--each {target}: there is no module {target.module}. Start in its folder, or put that in PYTHONPATH."
            )
    if file is not None and (names := target_source.lacks(target_source.parse(file), target.name)) is not None:
        raise DejarunError(
            f"--each {target}: {os.path.relpath(file)} defines no {target.name}, outside a `__main__` guard. "
            + (f"It has {', '.join(names[:12])}." if names else "Name a function or an app.")
        )


def launched(options: dict[str, Any], hash_seed: str | None) -> None:
    """Start the service's recorder, in a Python that `dejarun record --each` has started."""
    if not _settings.is_switched_off():
        service.start(service.Options(**options | {"header": options["header"] | {"hash_seed": hash_seed}}))


def start_uploader(project: str) -> tuple[int, int]:
    """A process of its own, clear of the service's forks and threads. Returns its id, and the pipe that it lives by."""
    theirs, ours = os.pipe()
    words = [sys.executable, "-P", "-m", "dejarun._store.uploading", project]
    pid = os.posix_spawn(sys.executable, words, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, theirs, 0)])
    os.close(theirs)
    return pid, ours


def install(each: str, keep: str, sample: float, labels: dict[str, str]) -> None:
    if startup.of_service is not None or context.enclosing_lane() is not None:
        return
    seed = os.environ.get("PYTHONHASHSEED", "")
    given = options(each, keep, sample, labels, sys.orig_argv, _settings.find_project())
    if store.url() is not None:
        start_uploader(given["project"])
    launched(given, seed if seed.isdigit() else None)
