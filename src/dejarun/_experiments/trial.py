"""One replay among many, in a process of its own, with its output out of sight."""

import json
import os
import subprocess
import sys
from typing import Any, NamedTuple

from dejarun._errors import DejarunError


class Trial(NamedTuple):
    report: dict[str, Any]
    tape: str  # what the replay wrote

    @property
    def stopped(self) -> bool:
        return bool(self.report["verdict"] == "diverged")

    @property
    def model_calls(self) -> int:
        return sum(call["kind"] == "model" for call in self.report["live"])


def run(tape: str, command: list[str], changes: dict[str, Any], output: str) -> Trial:
    """Raises `DejarunError` if dejarun could not do the job, as opposed to the replay diverging."""
    order = {"tape": tape, "command": command, "changes": changes, "output": output}
    with open(f"{output}.json", "w+", encoding="utf-8") as file:
        json.dump(order, file)
        file.flush()
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        done = subprocess.run([sys.executable, "-P", "-m", __name__, file.name], **quiet)  # type: ignore[call-overload]
        file.seek(0)
        result = json.load(file)
    os.unlink(file.name)
    if "report" not in result:
        raise DejarunError(result.get("problem") or f"a replay failed: {done.stderr.decode(errors='replace')[-500:]}")
    return Trial(result["report"], output)


def _main(path: str) -> None:
    from dejarun._launch import replaying

    with open(path, encoding="utf-8") as file:
        order = json.load(file)
    try:
        result: dict[str, Any] = {"report": replaying.replay(**order).report}
    except DejarunError as error:
        result = {"problem": str(error)}
    with open(path, "w", encoding="utf-8") as file:
        json.dump(result, file)


if __name__ == "__main__":
    _main(sys.argv[1])
