"""Makes the copy of the code that a tape was recorded with.

It starts from the tape's commit. Each file that the run used must then have its recorded digest. One that does not is
looked for in the checkout, in the repository's history, and last on the tape, whose text something else must vouch for.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain

from dejarun._engine import project_files, source_digests
from dejarun._engine.paths import Paths, is_within, lineage
from dejarun._engine.replay.messages import pasteable, printable
from dejarun._errors import DejarunError, say
from dejarun._launch.at_recorded.repository import Repository
from dejarun._launch.protocol import RecordedCode
from dejarun._redaction.redactor import placeholder_spans
from dejarun._session import installed_code, process_info, uncommitted
from dejarun._session.scratch import make_scratch, remove_scratch
from dejarun._tape import revision
from dejarun._tape.reader import Recording
from dejarun._values import Data


@contextmanager
def rebuilt(recording: Recording, project: str, is_trusted: bool) -> Iterator[RecordedCode]:
    """The copy lasts as long as the block.

    Raises:
        DejarunError: Some of the code cannot be had, or only from a tape that nothing vouches for.
    """
    scratch = make_scratch()
    try:
        try:
            code = _Copy(recording, project, scratch, is_trusted).make()
        except OSError as error:
            raise DejarunError(f"cannot copy the recorded code to {scratch}: {error}. Try another TMPDIR.") from None
        yield code
    finally:
        remove_scratch(scratch)


def _has_digest(content: bytes | None, digest: str) -> bool:
    if content is None:
        return False
    own = source_digests.digest(content)
    return digest in (own, source_digests.digest(bytes.fromhex(own)))  # the second is for a large file


def _read(folder: str, path: str) -> bytes | None:
    return source_digests.read(file) if os.path.isfile(file := os.path.join(folder, path)) else None


class _Copy:
    """A `path` is from the top of the repository, and a `name` is how the tape knows a file."""

    def __init__(self, recording: Recording, project: str, scratch: str, is_trusted: bool) -> None:
        self._recording, self._project, self._is_trusted = recording, project, is_trusted
        self._repository = Repository.around(project)
        self._top = self._repository.top if self._repository else project
        self._copy = os.path.join(scratch, os.path.basename(self._top) or "code")
        self._inner = os.path.relpath(project, self._top)  # the project's folder
        self._recorded_project = str(recording.header.get("project"))
        self._tape = pasteable(os.path.relpath(recording.path))
        self._digests: dict[str, str] = {}  # of the files that run with a placeholder
        self._missing: list[str] = []
        self._unvouched: list[str] = []

    def make(self) -> RecordedCode:
        os.mkdir(self._copy)
        self._copy_commit()
        project = os.path.normpath(os.path.join(self._copy, self._inner))
        self._make_folder(self._inner)
        self._make_folder(self._path(str(self._recording.header.get("cwd"))) or self._inner)
        facts = self._recording.facts
        texts = facts.get(revision.UNCOMMITTED, {})
        for name in (name for name, fact in texts.items() if fact is None):
            self._write(self._path(name, is_required=True), None)
        installed_code.find_in_project(self._recording, Paths(project))
        carried = {self._path(name, is_required=True): (name, fact) for name, fact in texts.items() if fact is not None}
        used = {
            name: digest for name, digest in facts.get("source", {}).items() if not source_digests.is_data(facts, name)
        }
        for name, digest in used.items():
            if path := self._path(name):
                self._provide(path, name, str(digest), carried.pop(path, None), is_used=True)
        for path, (name, fact) in carried.items():
            if path and isinstance(fact, list) and fact:
                self._provide(path, name, str(fact[0]), (name, fact), is_used=False)
        self._refuse_if_incomplete()
        self._add_from_the_checkout()
        code = [path for path in map(self._path, used) if path and path.endswith(".py")]
        folders = {os.path.join(self._inner, ""), *(folder for path in code for folder in lineage(path)[1:])}
        names = (process_info.distribution_name(os.path.join(self._copy, folder)) for folder in folders)
        described = revision.describe(self._recording.header, facts)
        say(printable(f"replaying on {f'commit {described}' if described else 'the recorded files'}, in {project}"))
        return RecordedCode(
            top=self._top,
            copy=self._copy,
            recorded_top=self._recorded_top,
            project=project,
            packages=self._packages(code),
            distributions=sorted(filter(None, names)),
            digests=self._digests,
        )

    def _copy_commit(self) -> None:
        """Without a commit on the tape, start from the present one, or without git from the project's own files."""
        repository, named = self._repository, revision.as_commit(self._recording.header.get("commit"))
        commit = repository and repository.commit(named or "HEAD")
        if named and not commit:
            raise self._missing_commit(named)
        if repository and commit:
            repository.copy(commit, self._copy)
            if not os.path.isdir(os.path.join(self._copy, self._inner)):  # the project has moved within the repository
                parts = self._recorded_project.strip("/").split("/")
                ends = ("/".join(parts[at:]) or "." for at in range(len(parts) + 1))
                was = (end for end in ends if ".." not in end and _read(self._copy, f"{end}/{uncommitted.SETTINGS}"))
                self._inner = next(was, self._inner) if named and not repository.ignores(self._inner) else self._inner
        else:
            for name in project_files.python_files(self._project):
                self._write(self._path(name), _read(self._project, name))

    def _missing_commit(self, commit: str) -> DejarunError:
        installed_code.find_in_project(self._recording, Paths(self._project))
        used = [each for each in self._recording.facts.get("source", {}).items() if not os.path.isabs(each[0])]
        if self._repository is None:
            why, step = f"{self._project} is in no git repository, or git is not installed", "Replay from a clone"
        elif self._repository.is_shallow():
            why, step = "this shallow clone lacks it", "Fetch it, and replay again: git fetch --unshallow"
        else:
            what = f"origin {commit}" if len(commit) >= 40 else "--all"  # only a whole hash can be asked for
            why, step = "this repository lacks it", f"Fetch it, and replay again: git fetch {what}"
        if used and all(_has_digest(_read(self._project, name), digest) for name, digest in used):
            step += "\n  The files that the run used are unchanged here, so you can also replay without --at-recorded."
        return DejarunError(f"the tape was recorded at commit {commit[:7]}, and {why}.\n  {step}")

    @property
    def _recorded_top(self) -> str:
        return self._recorded_project.removesuffix(f"/{self._inner}") or self._recorded_project

    def _path(self, name: str, is_required: bool = False) -> str | None:
        """None for a file outside the repository, or with `is_required` an error."""
        is_beside = os.path.isabs(name) and is_within(name, self._recorded_top)
        path = os.path.relpath(name, self._recorded_top) if is_beside else os.path.join(self._inner, name)
        path = os.path.normpath(path)
        if "\0" not in path and not path.startswith("/") and {"..", ".git"}.isdisjoint(path.lower().split("/")):
            return path
        if is_required:
            raise DejarunError(
                printable(f"the tape names a file outside the repository, so it was not replayed: {name}")
            )
        return None

    def _make_folder(self, path: str) -> None:
        """A commit may hold links, and none is followed out of the copy."""
        if not is_within(os.path.realpath(folder := os.path.join(self._copy, path)), self._copy):
            raise DejarunError(printable(f"{path} leads out of the repository, so the recorded code was not copied."))
        os.makedirs(folder, exist_ok=True)

    def _write(self, path: str | None, content: bytes | None) -> None:
        """Replace a file of the copy, or with no content remove it."""
        if path is None or (content is None and not os.path.lexists(os.path.join(self._copy, path))):
            return
        self._make_folder(os.path.dirname(path))
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(self._copy, path))
        if content is not None:
            mode = 0o700 if content.startswith(b"#!") else 0o600
            with open(
                os.open(os.path.join(self._copy, path), os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode), "wb"
            ) as file:
                file.write(content)
        elif path.endswith(".py") and (os.path.dirname(path) or ".") != self._inner:
            with suppress(OSError):  # an empty folder would be imported as a package
                os.rmdir(os.path.dirname(os.path.join(self._copy, path)))

    def _provide(self, path: str, name: str, digest: str, carried: tuple[str, Data] | None, is_used: bool) -> None:
        """Give the copy a file as it was recorded. `carried` is its name and its fact among the uncommitted ones."""
        if _has_digest(committed := _read(self._copy, path), digest):
            return
        present = _read(self._top, path)
        history = self._repository.versions(path) if self._repository else ()
        if (
            content := next((each for each in chain([present], history) if _has_digest(each, digest)), None)
        ) is not None:
            return self._write(path, content)
        text = carried[1][-1] if carried and isinstance(carried[1], list) and carried[1] else None
        is_code = uncommitted.is_code(name) or (committed or b"").startswith(b"#!")
        if carried and isinstance(text, str):
            content = text.encode(
                errors="backslashreplace" if re.search("[\ud800-\udc7f]", text) else "surrogateescape"
            )
            whole = _with_secrets(content, (committed or b"") + b"\n" + (present or b""))
            content = whole if _has_digest(whole, digest) else content
            if self._is_trusted or uncommitted.is_remembered(self._project, carried[0], content):
                if not _has_digest(content, digest):
                    self._digests[name] = source_digests.digest(content)
                    say(printable(f"{name} held a secret, and runs with a placeholder for it"))
                return self._write(path, content)
            if is_code:
                return self._unvouched.append(name)
        if not is_code:
            self._write(path, None)  # a replay takes from the tape what the project lacks
        elif present is not None and self._repository and self._repository.ignores(path):
            say(printable(f"{name} is as it is now: git ignores it, so no tape holds it"))
            self._write(path, present)
        elif is_used:
            self._missing.append(name)
        return None

    def _refuse_if_incomplete(self) -> None:
        if self._missing:
            if self._repository is None:
                why = "Without git nothing keeps earlier versions. Put the files back as they were"
            elif revision.as_commit(self._recording.header.get("commit")):
                why = "They had uncommitted edits, which the tape does not hold. Fetch the commit that has them"
            else:
                why = "The tape names no commit, and no commit here has them. Fetch the one that was deployed"
            said = f"the recorded version of these files was not found: {', '.join(self._missing)}"
            raise DejarunError(printable(f"{said}.\n  {why}, or replay without --at-recorded."))
        if self._unvouched:
            header = self._recording.header
            arguments = header.get("argv") if "each" not in header else None
            words = ["python", *(map(str, arguments[1:]) if isinstance(arguments, list) else ())]
            raise DejarunError(
                printable(
                    f"the tape holds uncommitted code that was not recorded here, so it was not run: "
                    f"{', '.join(self._unvouched)}.\n"
                    f"  Read it, under {revision.UNCOMMITTED}: dejarun show {self._tape} --all --json\n"
                    f"  If you trust it, name the command: dejarun replay {self._tape} --at-recorded -- "
                    + " ".join(map(pasteable, words))
                )
            )

    def _add_from_the_checkout(self) -> None:
        """Add what no commit has and the code cannot do without: settings that git ignores, and built modules."""
        settings = os.path.normpath(os.path.join(self._inner, uncommitted.SETTINGS))
        if self._repository is None or self._repository.ignores(settings):
            self._write(settings, _read(self._project, uncommitted.SETTINGS))
        for path in self._repository.built_modules() if self._repository else ():
            if os.path.isdir(os.path.dirname(file := os.path.join(self._copy, path))) and not os.path.lexists(file):
                self._make_folder(os.path.dirname(path))
                shutil.copy(os.path.join(self._top, path), file)

    def _packages(self, code: list[str]) -> dict[str, str]:
        """The folder of the copy that holds each outermost package of the run."""
        found = {}
        for path in code:
            if (folder := project_files.import_folder(self._copy, path)) != os.path.dirname(path):
                found[os.path.relpath(path, folder or ".").partition("/")[0]] = os.path.join(self._copy, folder)
        return found


def _with_secrets(redacted: bytes, others: bytes) -> bytes:
    """Redacted text in which each line with a placeholder is as other versions of the file have it."""
    lines = redacted.split(b"\n")
    for n, line in enumerate(lines):
        pattern, at = b"", 0
        for start, end in placeholder_spans(line):
            pattern, at = pattern + re.escape(line[at:start]) + b".{%d}" % (end - start), end
        if pattern and (found := re.search(b"(?m)^%b$" % (pattern + re.escape(line[at:])), others)):
            lines[n] = found[0]
    return b"\n".join(lines)
