"""Runs code for the model three ways: with exec, as a module that it has just written, and as a script."""

import contextlib
import importlib.util
import io
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from openai import OpenAI

reply = OpenAI().chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Write a program."}])
code = f"import random, time\nprint({reply.choices[0].message.content!r}, random.random(), time.time())\n"

signal.alarm(100)
with contextlib.redirect_stdout(io.StringIO()) as captured:
    exec(code, {})
signal.alarm(0)
print("exec:", captured.getvalue())

with tempfile.TemporaryDirectory() as folder:
    script = Path(folder, "solution.py")
    script.write_text(code)
    spec = importlib.util.spec_from_file_location("solution", script)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
    runpy.run_path(str(script))
    print(subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60).stdout)

skills = Path(os.environ["DATA_DIR"], "skills")
skills.mkdir()
(skills / "learned.py").write_text(code)
sys.path.append(str(skills))
importlib.import_module("learned")

Path("generated").mkdir()
Path("generated/broken.py").write_text(code + "1 / 0\n")
importlib.invalidate_caches()
try:
    importlib.import_module("generated.broken")
except ZeroDivisionError:
    print(traceback.format_exc().splitlines()[-3:])
