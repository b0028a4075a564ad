"""Whole agents, written with no thought for dejarun. Each file or folder in `tests/agents` is one."""

import json
import random
import secrets
import shutil
import sys
from pathlib import Path

import pytest
from support.world import Reply, words

AGENTS = Path(__file__).parent / "agents"
NAMES = sorted(path.stem for path in AGENTS.iterdir() if not path.name.startswith(("_", ".")))
NO_TELEMETRY = {"HAYSTACK_TELEMETRY_ENABLED": "False", "AUTOGEN_DISABLE_RUNTIME_TRACING": "true"}
COMMANDS = {
    "package_run_with_m": ["-m", "helpdesk", "--workers", "3"],
    "typer_settings": ["main.py", "Ada", "--count", "2"],
}
TYPED = {"async_terminal": "hello\nthanks\n", "chat_repl": "hello\n/remember I like tea\nwhat do I like?\n/history\n"}
# These run once beforehand, so that the recording starts from what an earlier run left.
SECOND_RUN = {"chat_repl", "sqlalchemy_memory", "rag_with_pandas"}


def embeddings(request):
    texts = request.json()["input"]
    texts = [texts] if isinstance(texts, str) else texts
    data = [
        {"object": "embedding", "index": n, "embedding": [random.random() for _ in range(8)]} for n in range(len(texts))
    ]
    return {"object": "list", "model": "embedder", "data": data, "usage": {"prompt_tokens": 3, "total_tokens": 3}}


def ollama_chat(request):
    lines = ({"model": "llama", "message": {"role": "assistant", "content": word}, "done": False} for word in words())
    return Reply((json.dumps(line) + "\n" for line in lines), headers={"content-type": "application/x-ndjson"})


def contents(*folders):
    paths = (path for folder in folders for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path: path.read_bytes() if path.is_file() else None for path in paths}


@pytest.mark.parametrize("name", NAMES)
def test_an_ordinary_agent_replays_elsewhere_and_touches_nothing(name, project, world):
    world.route("/v1/embeddings", embeddings)
    world.route("/api/chat", ollama_chat)
    if (AGENTS / name).is_dir():
        shutil.copytree(AGENTS / name, project.path, dirs_exist_ok=True)
    else:
        shutil.copy(AGENTS / f"{name}.py", project.path / "main.py")
    dotenv = project.write(".env", f"SHOP_NAME={words(1)[0]}\nSHOP_TOKEN={secrets.token_hex(16)}\n")
    notes = project.outside / "notes.txt"
    notes.write_text("\n".join(words(6)))
    project.env |= NO_TELEMETRY
    live = {"env": project.live_env | {"DATA_DIR": project.outside}, "stdin": TYPED.get(name)}
    command = [sys.executable, *COMMANDS.get(name, ["main.py"])]
    if name in SECOND_RUN:
        assert project.run(*command, **live).code == 0
        world.requests.clear()

    recorded = project.dejarun("record", "-o", project.tape, "--", *command, **live)
    assert recorded.code == 0, recorded.stderr
    assert "Not captured" not in recorded.stderr
    assert recorded.stdout
    assert world.hits

    dotenv.unlink()
    notes.write_text("Something else entirely.")
    project.move()
    world.requests.clear()
    folders = project.path, project.outside, Path(project.env["HOME"])
    before = contents(*folders)
    replayed = project.replay()

    assert replayed.code == 0, replayed.stderr
    assert replayed.stdout == recorded.stdout, replayed.stderr
    assert replayed.report["verdict"] == "reproduced", replayed.stderr
    assert world.hits == 0
    assert contents(*folders) == before
