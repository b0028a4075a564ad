import json

import pytest

from dejarun._analysis import Tape
from dejarun._cli import main


class Importer:
    """Runs `dejarun import` in this process. `said` is what it last wrote to stderr."""

    def __init__(self, folder, capfd):
        self.folder, self._capfd, self.said = folder, capfd, ""

    def run(self, *args):
        code = main(list(map(str, args)))
        out, self.said = self._capfd.readouterr()
        return code, out

    def write(self, source):
        source = source if isinstance(source, str | bytes) else json.dumps(source)
        (self.folder / "source").write_bytes(source.encode() if isinstance(source, str) else source)
        return "source"

    def all(self, source, *flags):
        code, out = self.run("import", self.write(source), *flags)
        assert code == 0, self.said
        return [Tape(self.folder / path) for path in out.splitlines()]

    def one(self, source, *flags):
        [tape] = self.all(source, *flags)
        return tape

    def refuses(self, source, *flags):
        file = self.write(source)
        before = sorted(self.folder.rglob("*"))
        assert self.run("import", file, *flags) == (2, "")
        assert sorted(self.folder.rglob("*")) == before
        return self.said


@pytest.fixture
def importer(tmp_path, capfd, monkeypatch):
    (folder := tmp_path / "imports").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("DEJARUN_STORE", str(folder / "store"))
    return Importer(folder, capfd)
