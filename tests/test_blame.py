import json
import random

import pytest

from dejarun._experiments.blame import Tally, search


def simulate(seed, rate, trials=10, stops=0.0):
    """`rate(n, guilty)` is the chance that a run which is live from step n passes."""
    rng = random.Random(seed)
    steps = list(range(1, rng.randint(4, 30) + 1))
    guilty = rng.choice(steps)

    def probe(n):
        stopped = sum(rng.random() < stops for _ in range(trials))
        return Tally(n, trials, sum(rng.random() < rate(n, guilty) for _ in range(trials - stopped)), stopped)

    return guilty, search(steps, probe)


@pytest.mark.parametrize(("before", "after"), [(0.9, 0), (0.6, 0), (0.8, 0.03)])
def test_the_search_finds_a_planted_step_without_trying_them_all(before, after):
    runs = [simulate(seed, lambda n, guilty: before if n <= guilty else after) for seed in range(200)]
    assert sum(finding.step == guilty for guilty, finding in runs) >= 190
    assert sum(len(finding.tallies) for _, finding in runs) / len(runs) < 7


def test_nothing_is_blamed_when_nothing_rescues_the_run():
    assert {simulate(seed, lambda n, guilty: 0)[1].verdict for seed in range(50)} == {"no step"}


@pytest.mark.parametrize("thin", [{"trials": 1}, {"stops": 1.0}])
def test_thin_evidence_cannot_tell(thin):
    assert {simulate(seed, lambda n, guilty: n <= guilty, **thin)[1].verdict for seed in range(50)} == {"cannot tell"}


AGENT = """
import json, os, urllib.request
said = []
for _ in range(3):
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": " ".join(said)}]}).encode()
    reply = json.load(urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body))
    said.append(reply["choices"][0]["message"]["content"])
"""


@pytest.fixture
def bad_run(project, world):
    words = iter(["good", "bad"])

    @world.route("/v1/chat/completions")
    def model(_):
        return {
            "model": "m",
            "choices": [{"index": 0, "message": {"role": "assistant", "content": next(words, "good")}}],
        }

    project.record(AGENT)
    project.write("check.py", "def good(recorded, new):\n    return all(d.text == 'good' for d in new.decisions)\n")
    return lambda *flags: project.dejarun("blame", project.tape, *flags, env=project.live_env)


@pytest.mark.slow
def test_the_command_names_the_step_and_says_first_what_it_will_cost(bad_run):
    result = bad_run("--check", "check.py:good", "--trials", "4", "--json")
    found = json.loads(result.stdout)
    assert (found["step"], [(each["n"], each["passed"]) for each in found["steps"]]) == (2, [(2, 4), (3, 0)])
    assert result.stderr.startswith("dejarun: expect about")


def test_max_calls_is_obeyed(bad_run, world):
    result = bad_run("--check", "check.py:good", "--max-calls", "3")
    assert (result.code, world.hits - 3) == (1, 3) and "Cannot tell" in result.stdout
    assert result.stdout.endswith(" --step 3\n")


def test_max_usd_is_obeyed(bad_run, project, world):
    project.write("pyproject.toml", "[tool.dejarun]\nprices = { m = { input = 1000.0, output = 0.0 } }\n")
    result = bad_run("--check", "check.py:good", "--max-usd", "0.06")
    assert "($" in result.stderr and "--max-usd allows are used up" in result.stderr
    assert 0 < sum(len(sent.body) // 4 for sent in world.requests[3:]) <= 60


def test_a_run_that_passes_and_a_check_that_is_missing_cost_nothing(bad_run, world):
    assert "Nothing to blame" in bad_run().stdout
    assert (bad_run("--check", "check.py:absent").code, world.hits) == (2, 3)
