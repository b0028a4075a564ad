"""An empty program, a million clock or random reads, 100,000 SQL rows and a download of 500 MB: time and peak memory.

python benchmarks/extremes.py [NAME ...] [--scale 0.1 1 10] [--rounds 3]
"""

import argparse
import os
import sqlite3
import sys
import tempfile
from contextlib import closing
from itertools import cycle, islice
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
    "clock": "import time\nprint(len(str(int(sum(time.time() for _ in range(READS))))))",
    "random": "import random\nprint(sum(random.random() for _ in range(READS)) > 0)",
    "httpx": DOWNLOAD.format(
        "httpx", 'with httpx.stream("GET", os.environ["WORLD_URL"] + "/big") as got:\n  for piece in got.iter_bytes():'
    ),
    "requests": DOWNLOAD.format(
        "requests", 'for piece in requests.get(os.environ["WORLD_URL"] + "/big", stream=True).iter_content(1 << 16):'
    ),
}


def fill_orders(path: Path, count: int) -> None:
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("create table orders(id integer primary key, customer text, note text, total real)")
        rows = ((n, f"customer {n % 977}", f"Order {n} is to be left at the door.", n / 7) for n in range(count))
        db.executemany("insert into orders values (?, ?, ?, ?)", rows)


def report(names: list[str], scale: float, rounds: int) -> None:
    world, blocks = World(), [os.urandom(1_000_000) for _ in range(20)]  # more than the compressor's window
    world.route("/big", lambda request: Reply(islice(cycle(blocks), round(500 * scale))))
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder), world)
        project.env |= {"WORLD_URL": world.url}
        fill_orders(project.path / "orders.db", round(100_000 * scale))
        for name in names:
            source = PROGRAMS[name].replace("READS", str(round(1_000_000 * scale)))
            program = [sys.executable, project.write("agent.py", source)]
            runs = {"live": program, "dejarun record": [*DEJARUN, "record", "-o", "dejarun.tape", "--", *program]}
            found = measure(project, runs | {"dejarun replay": [*DEJARUN, "replay", "dejarun.tape"]}, rounds)
            cells = (f"{mode} {took:.3f} s {peak:.0f} MB" for mode, (took, peak) in found.items())
            print(f"{name} x{scale:g}:", ", ".join(cells), flush=True)
    world.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(PROGRAMS)}; all by default")
    parser.add_argument("--scale", nargs="+", type=float, default=[1.0], help="factors by which to multiply each size")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in PROGRAMS]:
        parser.error(f"no program is named {unknown[0]}: choose from {', '.join(PROGRAMS)}")
    for scale in args.scale:
        report(args.names or list(PROGRAMS), scale, args.rounds)


if __name__ == "__main__":
    main()
