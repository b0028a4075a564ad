import os
from pathlib import Path

import pytest

from dejarun._errors import TapeError
from dejarun._store.archive import resolve
from dejarun._tape import store


@pytest.fixture(autouse=True)
def default_store(monkeypatch):
    monkeypatch.delenv("DEJARUN_STORE", raising=False)


def test_the_store_is_private_and_ignored(tmp_path):
    folder = Path(store.store_folder(str(tmp_path)))
    assert folder.stat().st_mode & 0o777 == 0o700
    assert (folder / ".gitignore").read_text() == "*\n"


def test_a_folder_of_the_users_is_not_hidden_from_git(tmp_path, monkeypatch):
    monkeypatch.setenv("DEJARUN_STORE", str(tmp_path))
    assert store.store_folder("/elsewhere") == str(tmp_path)
    assert os.listdir(tmp_path) == []


def test_names_resolve(tmp_path):
    project = str(tmp_path)
    with pytest.raises(TapeError, match="dejarun record"):
        resolve("last", project)
    old, new = (store.path_for(project, run_id) for run_id in ("20010101-000000-aaaaaaaa", store.new_id()))
    for path in (new, old):
        Path(path).touch()
    assert resolve("last", project) == new
    assert resolve("2001", project) == resolve(old, project) == old
    with pytest.raises(TapeError, match="2 run ids"):
        resolve("20", project)
    with pytest.raises(TapeError, match="No tape"):
        resolve("absent", project)
