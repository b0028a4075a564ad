"""Started by scripts/fuzz, with a target's name, its corpus folder and libFuzzer's options."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["dejarun"]):
    from support.fuzzing import TARGETS

target, seeds = TARGETS[sys.argv.pop(1)]
for n, seed in enumerate(seeds()):
    Path(sys.argv[1], f"seed-{n}").write_bytes(seed)
with tempfile.TemporaryDirectory() as folder:
    atheris.Setup(sys.argv, lambda data: target(data, Path(folder)))
    atheris.Fuzz()
