"""How often `dejarun blame` finds a planted cause in an agent that saves its conversation as it goes.

    python benchmarks/planted_in_a_service.py [--seeds N] [--trials K] [--light]

It runs the command itself, so each trial is a new process. The agent is on FastAPI and LangGraph, with a SQLite
checkpointer. With `--light` it has no framework, and keeps a history table of its own.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support import planted_shop
from support.project import Project
from support.world import World

SLIPS = 0.3  # at the planted step, a live answer is wrong this often


def run(scenario, seed, args):
    """Whether the planted step was named, and how many trials that took."""
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder).resolve(), world := World())
        try:
            options = {"trials": args.trials, "slips": SLIPS, "is_light": args.light}
            planted, found = planted_shop.blame(project, world, scenario, seed, **options)
        finally:
            project.close()
            world.stop()
    if found["step"] != planted:
        print(f"  seed {seed}: step {planted} was planted, and blame found {found}", flush=True)
    return found["step"] == planted, sum(step["trials"] for step in found["steps"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--light", action="store_true")
    args = parser.parse_args()
    for scenario in planted_shop.SCENARIOS:
        started = time.monotonic()
        right, trials = map(sum, zip(*(run(scenario, seed, args) for seed in range(args.seeds)), strict=True))
        took = time.monotonic() - started
        print(f"{scenario:24} right in {right} of {args.seeds}, with {trials} trials in {took:.0f} s", flush=True)


if __name__ == "__main__":
    main()
