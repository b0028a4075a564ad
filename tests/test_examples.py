import json
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def agent(project):
    return project.write("support_agent.py", (EXAMPLES / "support_agent.py").read_bytes())


@pytest.mark.slow
def test_the_example_replays_without_its_model_and_leaves_the_ledger_alone(agent, project, world, roundtrip):
    recorded, _ = roundtrip(agent.name, "My kettle came broken.", between=world.stop)

    assert recorded.code == 0, recorded.stderr
    [case] = map(json.loads, (project.path / "ledger.jsonl").read_text().splitlines())
    assert recorded.stdout.startswith(f"Case {case['id']} at {case['opened']}: {case['action']}")
    assert len(steps := project.show()["steps"]) == 3
    assert steps[1]["name"] == "append to ledger.jsonl"


@pytest.mark.slow
def test_an_edited_prompt_stops_the_replay_and_is_shown(agent, project):
    assert project.record(agent.name).code == 0
    agent.write_text(agent.read_text().replace("two sentences", "eleven sentences"))

    replayed = project.replay()

    assert replayed.code == 123
    assert "eleven" in replayed.stderr
    assert replayed.report["divergence"]["site"].startswith("support_agent.py:")


def test_the_local_model_check_names_what_is_missing(project):
    result = project.run(EXAMPLES / "local-model" / "check", env={"PYTHON": "false"})

    assert result.code == 2
    assert "needs dejarun, openai and anthropic" in result.stderr
