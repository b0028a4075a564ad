import pytest

from dejarun._errors import DejarunError
from dejarun._settings import Settings, find_project, load


def test_the_project_is_the_nearest_folder_with_a_pyproject(tmp_path):
    inner = tmp_path / "a" / "b"
    inner.mkdir(parents=True)
    (tmp_path / "a" / "pyproject.toml").touch()
    assert find_project(inner) == str(tmp_path / "a")
    assert load(inner) == Settings()


def test_variables_override_the_file(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('[tool.dejarun]\nstate = ["a"]\nignore-hosts = ["h"]\n')
    monkeypatch.setenv("DEJARUN_STATE", "b, c")
    monkeypatch.setenv("DEJARUN_REDACT", "[0-9]{3,4}")
    monkeypatch.setenv("DEJARUN_ENV", '["X,Y"]')
    assert load(tmp_path) == Settings(state=("b", "c"), redact=("[0-9]{3,4}",), env=("X,Y",), ignore_hosts=("h",))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('redcat = ["a"]', "no setting 'redcat'"),
        ('state = "a"', "must be a list"),
        ('redact = ["("]', "not a regular expression"),
        ('boundaries = ["pkg.func"]', "pkg.module:function"),
        ("state = [", "not valid TOML"),
    ],
)
def test_a_bad_setting_is_explained(tmp_path, line, message):
    (tmp_path / "pyproject.toml").write_text(f"[tool.dejarun]\n{line}\n")
    with pytest.raises(DejarunError, match=message):
        load(tmp_path)
