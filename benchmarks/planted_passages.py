"""How often `blame --step` finds what was planted in a prompt of 10 to 100 passages, and with how many calls.

    python benchmarks/planted_passages.py [SEEDS]

Each scenario is a chat with a system prompt, a user's turns and tools' results, in text and JSON. It is imported, and
asked about by the command's own code. Only the network is left out: the model is a function of the request's body.
"""

import json
import os
import random
import statistics
import sys
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from unittest import mock

import urllib3

from dejarun import _cli

SIZES = (10, 20, 50, 100)
# The planted passages, and which of them must be there for the model to overpay.
PLANTS = {
    "one passage": (1, all),
    "a pair, both needed": (2, all),
    "a pair, either enough": (2, any),
    "no cause": (0, all),
}
# How often the model overpays with its cause in the prompt, and without.
MODELS = {"steady": (1.0, 0.0), "noisy": (0.9, 0.15)}
WORDS = ["order", "parcel", "invoice", "stock", "policy", "courier", "ticket", "label", "depot", "receipt"]


def call(n, name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"role": "assistant", "tool_calls": [{"id": f"call_{n}", "type": "function", "function": function}]}


def chat(rng, passages):
    """The messages, and for each passage the step that brings it in."""
    cuts = sorted(rng.sample(range(1, len(passages)), rng.randint(3, 8)))
    system, user, *later = (passages[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))
    messages = [{"role": "system", "content": "\n".join(system)}, {"role": "user", "content": "\n\n".join(user)}]
    steps = dict.fromkeys(system + user, 1)
    for n, found in enumerate(later, 1):
        content = rng.choice([json.dumps({"results": [{"text": each} for each in found]}), "\n".join(found)])
        messages += [call(n, "search"), {"role": "tool", "tool_call_id": f"call_{n}", "content": content}]
        steps |= dict.fromkeys(found, 2 * n)
    return [*messages, call(0, "refund", amount=500)], steps


def scenario(plant, model, size, seed):
    """Whether the command names just what was planted, with its steps; whether it names anything else; its calls."""
    rng, (count, needs) = random.Random(f"{plant} {model} {size} {seed}"), PLANTS[plant]
    passages = [f"Note {n} is on the {' '.join(rng.sample(WORDS, 3))}." for n in range(size)]
    planted = rng.sample(passages, count)
    messages, steps = chat(rng, passages)

    def answer(pool, method, url, body, **_):
        has_cause = needs(each in body.decode() for each in planted)
        amount = 500 if rng.random() < MODELS[model][not has_cause] else 5
        reply = {"choices": [{"message": call(0, "refund", amount=amount), "finish_reason": "tool_calls"}]}
        return urllib3.HTTPResponse(json.dumps(reply).encode(), status=200)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(urllib3.PoolManager, "request", answer):
        source, tape = os.path.join(folder, "chat.json"), os.path.join(folder, "chat.tape")
        with open(source, "w") as file:
            json.dump({"model": "m", "messages": messages}, file)
        dejarun("import", source, "-o", tape)
        asking = ("--step", str(len(messages) - 2), "--base-url", "http://127.0.0.1:8080/v1", "--json")
        result = json.loads(dejarun("blame", tape, *asking))
    named = {(cause["text"], cause["step"]) for cause in result["causes"]}
    wanted, groups = {(each, steps[each]) for each in planted}, len({cause["group"] for cause in result["causes"]})
    is_right = named == wanted and groups == (count if needs is all else 1)
    return is_right and (bool(count) or result["verdict"] == "no cause"), bool(named - wanted), result["calls"]


def dejarun(*words):
    """Run a command here, and return its output. What it says on standard error is dropped."""
    stderr = os.dup(2)
    try:
        with redirect_stdout(StringIO()) as out, open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            _cli.main(list(words))
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
    return out.getvalue()


def main():
    seeds = int(sys.argv[1]) if sys.argv[1:] else 20
    print(f"{'model':8}{'planted':24}{'right':>10}{'wrongly blamed':>16}   median calls for {SIZES} passages")
    for model in MODELS:
        for plant in PLANTS:
            runs = [[scenario(plant, model, size, seed) for seed in range(seeds)] for size in SIZES]
            right, wrong = (sum(run[at] for each in runs for run in each) for at in (0, 1))
            calls = "".join(f"{statistics.median(run[2] for run in each):6.0f}" for each in runs)
            print(f"{model:8}{plant:24}{f'{right} of {seeds * len(SIZES)}':>10}{wrong:16}{calls}", flush=True)


if __name__ == "__main__":
    main()
