"""Where tapes are kept, and how a name on the command line finds one."""

import os
from time import gmtime, strftime, time_ns

from dejarun._errors import TapeError

SUFFIX = ".tape"
_DIGITS = "0123456789abcdefghjkmnpqrstvwxyz"
_urandom = os.urandom


def location(project: str) -> str:
    chosen = os.environ.get("DEJARUN_STORE")
    if chosen and "://" in chosen:
        raise TapeError(f"DEJARUN_STORE is {chosen}, but this version keeps tapes in folders only. Name a folder.")
    return os.path.abspath(os.path.expanduser(chosen) if chosen else os.path.join(project, ".dejarun"))


def store_folder(project: str) -> str:
    """The store, made if need be."""
    return make(location(project))


def make(folder: str) -> str:
    """Make a store: only its owner can enter it, and git ignores it.

    A folder that the user made and named in `DEJARUN_STORE` is left as it is.
    """
    try:
        ours = not os.path.isdir(folder) or not os.environ.get("DEJARUN_STORE")
        os.makedirs(folder, mode=0o700, exist_ok=True)
        if ours and not os.path.exists(ignore := os.path.join(folder, ".gitignore")):
            with open(ignore, "w", encoding="ascii") as file:
                file.write("*\n")
    except OSError as error:
        raise TapeError(
            f"Cannot keep tapes in {folder}: {error.strerror}. Set DEJARUN_STORE to a folder that you can write to."
        ) from None
    return folder


def new_id() -> str:
    """A run id such as `20260314-091502-k3f9a2xq`: the time in UTC to the millisecond, then chance."""
    seconds, nanoseconds = divmod(time_ns(), 10**9)
    digits = (*divmod(nanoseconds // 10**6, 32), *_urandom(6))
    return strftime("%Y%m%d-%H%M%S-", gmtime(seconds)) + "".join(_DIGITS[digit % 32] for digit in digits)


def path_for(project: str, run_id: str) -> str:
    """Where a new run's tape goes. The store exists afterwards."""
    return os.path.join(store_folder(project), run_id + SUFFIX)


def resolve(name: str | os.PathLike[str], project: str) -> str:
    """The path of the tape that `name` means: a path, a run id or a unique prefix of one, or `last`.

    Raises:
        TapeError: No tape has that name, or several do.
    """
    name = os.fspath(name)
    if os.path.isfile(name) or os.sep in name:
        return name
    folder = location(project)
    try:
        files = sorted(file for file in os.listdir(folder) if file.endswith(SUFFIX))
    except (FileNotFoundError, NotADirectoryError):
        files = []
    except OSError as error:
        raise TapeError(f"Cannot list the tapes in {folder}: {error.strerror}.") from None
    if name == "last":
        if not files:
            raise TapeError(f"There is no tape in {folder} yet. Make one with: dejarun record -- python agent.py")
        # Ids sort by their start. A tape that was copied in under another name is not a recording made here.
        recorded = [file for file in files if file[:8].isdigit() and file[8:9] == "-"]
        paths = [os.path.join(folder, file) for file in recorded or files]
        if not recorded:
            return max(paths, key=os.path.getmtime)
        return next((path for path in reversed(paths) if not is_fork(path)), paths[-1])
    matches = [name + SUFFIX] if name + SUFFIX in files else [file for file in files if name and file.startswith(name)]
    if len(matches) == 1:
        return os.path.join(folder, matches[0])
    if matches:
        some = ", ".join(file.removesuffix(SUFFIX) for file in matches[-3:])
        raise TapeError(f"{len(matches)} run ids start with {name!r}, such as {some}. Give more of the id.")
    if os.path.exists(name):
        return name  # the reader says what is wrong with it
    raise TapeError(f"No tape {name!r}: no such file, and no such run in {folder}. Give a path, a run id or `last`.")


def is_fork(path: str) -> bool:
    from dejarun._tape.reader import read_header

    try:
        return read_header(path).get("parent") is not None
    except TapeError:
        return False
