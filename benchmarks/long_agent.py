"""The workload that several benchmarks share: `long_run.py` from the yardsticks, and its server."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.project import Project
from support.world import World

SCRIPT = Path(os.environ.get("SHARED", Path(__file__).parents[2] / "shared"), "bench", "long_run.py")


@contextmanager
def served() -> Iterator[tuple[Project, list[str]]]:
    """A project that holds the script, and the script's arguments for a live run, without `--turns`."""
    if not SCRIPT.is_file():
        sys.exit(f"{SCRIPT} is missing. Set SHARED to the folder of the yardsticks.")
    world = World()
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder), world)
        shutil.copy(SCRIPT, project.path)
        try:
            server = project.start(sys.executable, SCRIPT.name, "serve", stderr=subprocess.DEVNULL)
            yield project, [SCRIPT.name, "agent", "--url", f"http://127.0.0.1:{int(server.stdout.readline())}"]
        finally:
            project.close()
            world.stop()
