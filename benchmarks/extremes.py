"""A million clock reads, a million random reads and a download of 500 MB: time and peak memory.

python benchmarks/extremes.py
"""

import os
import sys
import tempfile
from pathlib import Path

from overhead import measure
from support.project import DEJARUN, Project
from support.world import Reply, World

DOWNLOAD = """
import hashlib, os, {0}
digest = hashlib.sha256()
{1}
    digest.update(piece)
print(digest.hexdigest())
"""
PROGRAMS = {
    "clock": "import time\nprint(len(str(int(sum(time.time() for _ in range(1_000_000))))))",
    "random": "import random\nprint(sum(random.random() for _ in range(1_000_000)) > 0)",
    "httpx": DOWNLOAD.format(
        "httpx", 'with httpx.stream("GET", os.environ["WORLD_URL"] + "/big") as got:\n  for piece in got.iter_bytes():'
    ),
    "requests": DOWNLOAD.format(
        "requests", 'for piece in requests.get(os.environ["WORLD_URL"] + "/big", stream=True).iter_content(1 << 16):'
    ),
}


def main() -> None:
    world, blocks = World(), [os.urandom(1_000_000) for _ in range(20)]  # more than the compressor's window
    world.route("/big", lambda request: Reply(iter(blocks * 25)))
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder), world)
        project.env |= {"WORLD_URL": world.url}
        for name, source in PROGRAMS.items():
            program = [sys.executable, project.write("agent.py", source)]
            runs = {"live": program, "dejarun record": [*DEJARUN, "record", "-o", "dejarun.tape", "--", *program]}
            found = measure(project, runs | {"dejarun replay": [*DEJARUN, "replay", "dejarun.tape"]}, 1)
            print(f"{name}:", ", ".join(f"{mode} {took:.1f} s {peak:.0f} MB" for mode, (took, peak) in found.items()))
    world.stop()


if __name__ == "__main__":
    main()
