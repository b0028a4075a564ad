"""An empty program, a million clock or random reads, 100,000 SQL rows and a download of 500 MB: time and peak memory.

python benchmarks/extremes.py [NAME ...]
"""

import os
import sqlite3
import sys
import tempfile
from contextlib import closing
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
ROWS = """
import sqlite3
print(sum(len(row[2]) for row in sqlite3.connect("orders.db").execute("select * from orders"){}))
"""
PROGRAMS = {
    "empty": "",
    "rows": ROWS.format(""),
    "fetchall": ROWS.format(".fetchall()"),
    "clock": "import time\nprint(len(str(int(sum(time.time() for _ in range(1_000_000))))))",
    "random": "import random\nprint(sum(random.random() for _ in range(1_000_000)) > 0)",
    "httpx": DOWNLOAD.format(
        "httpx", 'with httpx.stream("GET", os.environ["WORLD_URL"] + "/big") as got:\n  for piece in got.iter_bytes():'
    ),
    "requests": DOWNLOAD.format(
        "requests", 'for piece in requests.get(os.environ["WORLD_URL"] + "/big", stream=True).iter_content(1 << 16):'
    ),
}


def fill_orders(path: Path) -> None:
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("create table orders(id integer primary key, customer text, note text, total real)")
        rows = ((n, f"customer {n % 977}", f"Order {n} is to be left at the door.", n / 7) for n in range(100_000))
        db.executemany("insert into orders values (?, ?, ?, ?)", rows)


def main() -> None:
    world, blocks = World(), [os.urandom(1_000_000) for _ in range(20)]  # more than the compressor's window
    world.route("/big", lambda request: Reply(iter(blocks * 25)))
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder), world)
        project.env |= {"WORLD_URL": world.url}
        fill_orders(project.path / "orders.db")
        for name in sys.argv[1:] or PROGRAMS:
            program = [sys.executable, project.write("agent.py", PROGRAMS[name])]
            runs = {"live": program, "dejarun record": [*DEJARUN, "record", "-o", "dejarun.tape", "--", *program]}
            found = measure(project, runs | {"dejarun replay": [*DEJARUN, "replay", "dejarun.tape"]}, 3)
            print(f"{name}:", ", ".join(f"{mode} {took:.3f} s {peak:.0f} MB" for mode, (took, peak) in found.items()))
    world.stop()


if __name__ == "__main__":
    main()
