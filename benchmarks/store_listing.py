"""How long `dejarun ls` takes on a store of many runs.

    python benchmarks/store_listing.py [--runs 100000]

One request is recorded, and its tape and summary are then copied under other ids and labels, as if eight workers had
served for 30 days and kept every tape. Each time is the median of seven whole commands, with a run added before each.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.project import Project
from support.world import World

WORKER = "def handle(): pass\nif __name__ == '__main__': handle()"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    runs = parser.parse_args().runs
    world = World()
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder), world)
        project.dejarun("record", "--each", "worker:handle", "--", sys.executable, project.write("worker.py", WORKER))
        store = project.path / ".dejarun"
        tape, row = next(store.glob("*.tape")).read_bytes(), json.loads(next(store.glob("summaries/*")).read_text())

        def add(n: int) -> None:
            day = min(n * 30 // runs, 29) + 1
            run_id = f"202601{day:02}-000000-{n:08}"
            own = {"id": run_id, "started": f"2026-01-{day:02}T00:00:00.000000Z", "failed": n % 100 == 0}
            own |= {"labels": {"user": f"u{n % 5000}", "trace_id": f"{n:032x}"}, "models": ["small"]}
            (store / f"{run_id}.tape").write_bytes(tape)
            with open(store / "summaries" / f"{run_id[:8]}-{n % 8}.jsonl", "a") as file:
                print(json.dumps(row | own | {"tools": ["look_up", *["refund"] * (n % 50 == 0)]}), file=file)

        def timed(*flags: str) -> tuple[float, int]:
            started = time.perf_counter()
            result = project.dejarun("ls", "--json", *flags)
            return time.perf_counter() - started, len(json.loads(result.stdout))

        for n in range(runs):
            add(n)
        print(f"building the index: {timed('--label', 'user=nobody')[0]:.1f} s")
        more = iter(range(runs, 2 * runs))
        for flags in ("--label user=u7", "--failed", "--tool refund --model small --since 2026-01-24"):
            times = [add(next(more)) or timed(*flags.split()) for _ in range(7)]
            print(f"ls {flags}: {statistics.median(each for each, _ in times):.2f} s for {times[0][1]} runs")
    world.stop()


if __name__ == "__main__":
    main()
