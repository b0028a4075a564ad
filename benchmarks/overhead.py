"""What recording and replaying cost, beside vcrpy and retracesoftware.

    python benchmarks/overhead.py [--turns 20 200 2000] [--rounds 5] [--peers-up-to 200]

The workload is `long_run.py`: live against a loopback server that answers at once, and at its floor, where replies come
from memory. Each tool gets an environment of its own. All take turns in each round, and every run must print the same
digest. Times are medians of whole commands. Memory is the peak of the largest process, less that of the live run or
the floor. Unique content is the opening prompt, the tools and every reply, under zstd -3.
"""

import argparse
import json
import runpy
import statistics
import subprocess
import sys
from pathlib import Path

import zstandard
from long_agent import SCRIPT, served

PACKAGES = {"dejarun": str(Path(__file__).parents[1]), "vcrpy": "vcrpy", "retrace": "retracesoftware"}
# A child starts with its parent's peak memory, so a small process stands between.
MEASURE = """import os, sys, time
started = time.perf_counter()
_, status, used = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(status, time.perf_counter() - started, used.ru_maxrss * 1024 / 1e6)"""
VCR = """import runpy, sys, vcr
_, mode, *sys.argv = sys.argv
with vcr.use_cassette("vcrpy.tape", record_mode=mode, match_on=["method", "path"]):
    runpy.run_path(sys.argv[0], run_name="__main__")"""


def environment(folder: Path, package: str) -> Path:
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    install = ["pip", "install", "--compile-bytecode", "--refresh-package", "dejarun", "--python", folder]
    subprocess.run([*uv, *install, package, "httpx2"], check=True)
    return folder / "bin"


def unique_size(turns: int, stream: bool) -> int:
    workload = runpy.run_path(str(SCRIPT))
    replies = ((workload["model_reply"](turn, stream), workload["tool_reply"](turn)) for turn in range(turns))
    content = json.dumps([workload["opening_messages"](), workload["tool_schemas"]()]).encode()
    content += b"".join(chunk for pair in replies for _, chunks in pair for chunk in chunks)
    return len(zstandard.compress(content, 3))


def commands(tool: str, folder: Path, agent: list[str]) -> dict[str, list]:
    python, tape = folder / "python", f"{tool}.tape"
    retrace = [python, "-m", "retracesoftware", "--recording", tape]
    record, replay = {
        "dejarun": ([folder / tool, "record", "-o", tape, "--", python, *agent], [folder / tool, "replay", tape]),
        "vcrpy": ([python, "-c", VCR, "all", *agent], [python, "-c", VCR, "none", *agent]),
        "retrace": ([*retrace, "--format", "unframed_binary", "--", *agent], retrace),
    }[tool]
    return {f"{tool} record": record, f"{tool} replay": replay}


def measure(project, runs: dict[str, list], rounds: int) -> dict[str, list[float]]:
    """The median seconds and megabytes of each command. One that fails, or prints another digest, is left out."""
    figures, digest = {name: [] for name in runs}, None
    for _ in range(rounds):
        for name in list(figures):
            if name.endswith("record"):
                (project.path / f"{name.split()[0]}.tape").unlink(missing_ok=True)
            command = (sys.executable, "-S", "-c", MEASURE, *runs[name])
            output, errors = project.start(*command, env={"RETRACE_AUTO_DEBUG": "0"}).communicate()
            *said, status, seconds, memory = output.split()
            digest = digest or said
            if status == b"0" and said == digest:
                figures[name].append((float(seconds), float(memory)))
            else:
                print(f"{name} failed: {errors.decode()[-300:]}", file=sys.stderr)
                del figures[name]
    return {name: list(map(statistics.median, zip(*each, strict=True))) for name, each in figures.items()}


def report(project, found: dict[str, list[float]], unique: int) -> None:
    print("  " + ", ".join(f"{name} {found[name][0]:.2f} s and {found[name][1]:.0f} MB" for name in ("live", "floor")))
    for tool in PACKAGES:
        cells = []
        for mode, base in (("record", "live"), ("replay", "floor")):
            if figures := found.get(f"{tool} {mode}"):
                cells.append(f"{mode} {figures[0] / found[base][0]:.2f}x {figures[1] - found[base][1]:+.0f} MB")
        if cells:
            size = (project.path / f"{tool}.tape").stat().st_size
            print(f"  {tool:8} {', '.join(cells)}, tape {size / 1e3:,.0f} KB = {size / unique:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, nargs="+", default=[20, 200, 2000])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers-up-to", type=int, default=200, help="their tapes grow with the square of the turns")
    args = parser.parse_args()
    with served() as (project, agent):
        tools = list(PACKAGES) if min(args.turns) <= args.peers_up_to else ["dejarun"]
        folders = {tool: environment(project.outside / tool, PACKAGES[tool]) for tool in tools}
        python = folders["dejarun"] / "python"
        for turns, stream in ((turns, stream) for turns in args.turns for stream in (False, True)):
            shape = ["--turns", str(turns), *["--stream"] * stream]
            floor = [python, SCRIPT.name, "floor", *shape, "--cache", f"floor-{turns}-{stream}"]
            project.start(*floor).communicate()  # fills its cache
            runs = {"live": [python, *agent, *shape], "floor": floor}
            for tool in tools if turns <= args.peers_up_to else ["dejarun"]:
                runs |= commands(tool, folders[tool], [*agent, *shape])
            unique = unique_size(turns, stream)
            print(f"{turns} turns, {'streamed' if stream else 'plain'}: {unique / 1e3:,.0f} KB of unique content")
            report(project, measure(project, runs, args.rounds), unique)


if __name__ == "__main__":
    main()
