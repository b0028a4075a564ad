"""A service that was installed into site-packages, as by `pip install .`, whose code is the user's even so.

Its tapes know each file by its path from site-packages. A replay finds those files in a checkout, or else installed.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from dejarun._engine import callers, project_files, source_digests
from dejarun._engine.paths import Paths, is_within, lineage, own_packages
from dejarun._session import process_info
from dejarun._tape.records import OWN_SECRETS
from dejarun._tape.revision import as_commit
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._tape.header import Header
    from dejarun._tape.reader import Recording

_MOST_FILES, _LARGEST = 200, 1 << 20  # of the packages' data


class Distribution(NamedTuple):
    """One of the service's own.

    Attributes:
        folder: Its site-packages.
        packages: The path from there of each outermost package or module.
        data: The paths of the other files in those, such as prompts.
        origin: What pip noted of where it came from.
    """

    folder: str
    packages: list[str]
    data: list[str]
    origin: dict[str, Data]

    def is_in_use(self) -> bool:
        """Whether it was imported, and not a copy of it in the project's folder."""
        roots = [os.path.join(self.folder, package) for package in self.packages]
        return any(is_within(file, root) for file in source_digests.files() for root in roots)

    def data_files(self) -> Iterator[tuple[str, bytes]]:
        for path in self.data[:_MOST_FILES]:
            with suppress(OSError):
                if os.path.getsize(file := os.path.join(self.folder, path)) <= _LARGEST:
                    yield path, source_digests.read(file) or b""

    def revision(self, known: Header) -> Header:
        """The commit that it was installed from, where pip knows better than `known`, which is the project's."""
        source = self.origin.get("vcs_info")
        if commit := as_commit(source.get("commit_id") if isinstance(source, dict) else None):
            return {"commit": commit, "dirty": False}
        if known.get("commit") or "dir_info" not in self.origin:
            return {}
        from urllib.parse import unquote, urlsplit

        folder = unquote(urlsplit(str(self.origin.get("url"))).path)
        return process_info.revision(folder) if os.path.isabs(folder) and os.path.isdir(folder) else {}


def adopt(module: str, project: str) -> list[Distribution]:
    """Count as the user's code what the project builds, and what has `module` and came from no index."""
    found, projects_own = [], process_info.distribution_name(project)
    for name, (_, info) in process_info.installed().items():
        origin = _origin(info)
        if name not in process_info.left_out and (origin or name == projects_own):
            each = _distribution(info, origin)
            has_it = any(f"{module}.".startswith(f"{project_files.dotted(package)}.") for package in each.packages)
            if each.packages and (has_it or name == projects_own):
                found.append(each)
                process_info.left_out.add(name)
                own_packages.update({os.path.join(each.folder, package): package for package in each.packages})
    callers.count_as_users(*own_packages)
    return found


def _origin(info: str) -> dict[str, Data]:
    with suppress(ValueError):
        origin = json.loads(source_digests.read(os.path.join(info, "direct_url.json")) or b"{}")
        if isinstance(origin, dict) and origin:  # conda's packages have the folder in which they were built
            return {} if source_digests.read(os.path.join(info, "INSTALLER")) in (b"conda", b"conda\n") else origin
    return {}


def _distribution(info: str, origin: dict[str, Data]) -> Distribution:
    lines = (source_digests.read(os.path.join(info, "RECORD")) or b"").decode(errors="replace").splitlines()
    files = {line.rsplit(",", 2)[0].strip('"') for line in lines}
    packages = set()
    for file in (file for file in files if file.endswith(".py") and not file.startswith(("..", "/", "_"))):
        packages.add(next((each for each in reversed(lineage(file)) if f"{each}/__init__.py" in files), file))
    is_editable = isinstance(place := origin.get("dir_info"), dict) and place.get("editable")
    data = [
        file for file in files if not file.endswith((".py", ".pyc", ".so")) and not packages.isdisjoint(lineage(file))
    ]
    return Distribution(os.path.dirname(info), [] if is_editable else sorted(packages), sorted(data), origin)


def recorded_packages(header: Header) -> dict[str, str]:
    """The installed packages that a request's tape names, each with the site-packages that it was in."""
    listed = each.get("installed") if isinstance(each := header.get("each"), dict) else None
    pairs = listed.items() if isinstance(listed, dict) else ()
    return {
        path: str(folder) for path, folder in pairs if project_files.dotted(path) in project_files.module_names(path)
    }


def find_in_project(recording: Recording, paths: Paths) -> list[str]:
    """Have a tape's facts name the files of its installed packages as the project does. Returns those that it lacks."""
    places, lacking = {}, []
    for package, was_in in recorded_packages(recording.header).items():
        if found := project_files.find_module(paths.project, project_files.dotted(package), anywhere=True):
            places[package] = os.path.normpath(os.path.join(found[0], package))
            paths.treat_alike(os.path.join(paths.project, places[package]), os.path.join(was_in, package))
        else:
            lacking.append(package)

    def now(path: Data) -> Data:
        package = next((each for each in places if isinstance(path, str) and is_within(path, each)), None)
        return path if package is None else places[package] + path[len(package) :]

    def with_path(listed: Data) -> Data:
        return [now(listed[0]), *listed[1:]] if isinstance(listed, list) and listed else listed

    if places:
        facts = recording.facts
        facts["source"] = {now(path): digest for path, digest in facts.get("source", {}).items()}
        for salt, secret in facts.get(OWN_SECRETS, {}).items():
            facts[OWN_SECRETS][salt] = with_path(secret)
        for title, listed in facts.get(source_digests.UNRUN, {}).items():
            facts[source_digests.UNRUN][title] = list(map(with_path, listed))
    return lacking
