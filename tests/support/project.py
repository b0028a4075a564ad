"""A temporary project, and the dejarun command run in it as a user would run it."""

import io
import json
import os
import secrets
import signal
import subprocess
import sys
import textwrap
from contextlib import chdir, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path

from dejarun import _cli
from dejarun._tape.reader import read
from dejarun._tape.records import Fact

# Libraries that would otherwise report usage, or look for a cloud's metadata service.
OFFLINE_ENV = {
    "NO_PROXY": "127.0.0.1,localhost",
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "ANONYMIZED_TELEMETRY": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    **dict.fromkeys(("LANGCHAIN_TRACING_V2", "LANGSMITH_TRACING"), "false"),
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1"),
    **dict.fromkeys(("PYDANTIC_AI_NO_BANNER", "PYDANTIC_AI_NO_VERSION_CHECK"), "1"),
    **{
        f"LITELLM_LOCAL_{table}": "True"
        for table in (
            "MODEL_COST_MAP",
            "ANTHROPIC_BETA_HEADERS",
            "AUTOROUTER_PRESETS",
            "BLOG_POSTS",
            "POLICY_TEMPLATES",
        )
    },
}
DEJARUN = [sys.executable, "-P", "-m", "dejarun"]
TIME_LIMIT = 120


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str
    report: dict | None = None


class Project:
    """Attributes: `path`, `tape`, `outside` (a folder beyond the project), `keys`, `env` (given to every child).

    `live_env` is added when recording: the world's addresses and the fake keys. In any `env`, None unsets.
    """

    def __init__(self, folder: Path, world):
        self.path, self.outside, self.tape = folder / "project", folder / "outside", folder / "run.tape"
        home = folder / "home"
        for made in (self.path, self.outside, home):
            made.mkdir()
        self._report = folder / "report.json"
        self._started = []
        self.env = {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]), **OFFLINE_ENV}
        self.env |= {"HOME": str(home), "LANG": "C.UTF-8"}
        self.keys = {
            "OPENAI_API_KEY": f"sk-{secrets.token_hex(20)}",
            "ANTHROPIC_API_KEY": f"sk-ant-{secrets.token_hex(20)}",
        }
        self.live_env = dict(self.keys)
        self.use(world)
        self.write("pyproject.toml", '[project]\nname = "agent"\nversion = "0"\n')

    def use(self, world):
        """Point recordings at this world."""
        self.live_env |= {"WORLD_URL": world.url, "OPENAI_BASE_URL": f"{world.url}/v1", "ANTHROPIC_BASE_URL": world.url}
        if world.ca_file:
            names = ("WORLD_CA", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE")
            self.live_env |= dict.fromkeys(names, world.ca_file)

    def write(self, name, source) -> Path:
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source if isinstance(source, bytes) else textwrap.dedent(source).lstrip("\n").encode())
        return path

    def move(self):
        self.path = self.path.rename(self.path.with_name(f"{self.path.name}-moved"))

    def start(self, *command, env=None, cwd=".", **options) -> subprocess.Popen:
        """Start any command in a session of its own, which is ended with the test."""
        merged = {name: str(value) for name, value in (self.env | (env or {})).items() if value is not None}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            list(map(str, command)), cwd=self.path / cwd, env=merged, start_new_session=True, **(pipes | options)
        )
        self._started.append(process)
        return process

    def run(self, *command, env=None, stdin=None, cwd=".") -> Result:
        process = self.start(*command, env=env, cwd=cwd)
        streams = process.communicate(stdin.encode() if isinstance(stdin, str) else stdin, TIME_LIMIT)
        return Result(process.returncode, *(stream.decode(errors="replace") for stream in streams))

    def dejarun(self, *args, **options) -> Result:
        return self.run(*DEJARUN, *args, **options)

    def _script(self, source_or_name):
        if source_or_name.endswith(".py") and len(source_or_name.split()) == 1:
            return source_or_name
        return self.write("agent.py", source_or_name).name

    def python(self, source_or_name, *args, env=None, stdin=None) -> Result:
        """Run a program live, without the launcher."""
        script = self._script(source_or_name)
        return self.run(sys.executable, script, *args, env=self.live_env | (env or {}), stdin=stdin)

    def record(self, source_or_name, *args, env=None, stdin=None) -> Result:
        """Record a script of the project, or source text, which is saved as `agent.py`."""
        command = ("record", "-o", self.tape, "--", sys.executable, self._script(source_or_name), *args)
        return self.dejarun(*command, env=self.live_env | (env or {}), stdin=stdin)

    def replay(self, *flags, env=None, stdin=None) -> Result:
        self._report.unlink(missing_ok=True)
        result = self.dejarun("replay", self.tape, "--report", self._report, *flags, env=env, stdin=stdin)
        if self._report.exists():
            result.report = json.loads(self._report.read_text())
        return result

    def show(self, *flags) -> dict:
        """The tape, as `dejarun show --json` gives it."""
        with chdir(self.path), redirect_stdout(io.StringIO()) as printed:
            assert _cli.main(["show", str(self.tape), "--json", *map(str, flags)]) == 0
        return json.loads(printed.getvalue())

    def uncaptured(self) -> list[str]:
        """What the recording did that it could not capture."""
        facts = (record for record in read(self.tape).records if isinstance(record, Fact))
        return [fact.value["what"] for fact in facts if fact.table == "uncaptured"]

    def close(self):
        for process in self._started:
            with process:
                if process.poll() is None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
