"""A quick, seeded share of what scripts/fuzz does."""

import random

import pytest
from support.fuzzing import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_mutated_input_is_read_or_refused(name, tmp_path):
    target, seeds = TARGETS[name]
    rng, inputs = random.Random(name), list(seeds())
    assert len(inputs) >= 4
    for _ in range(400):
        data = bytearray(rng.choice(inputs))
        for _ in range(rng.randint(1, 3)):
            at, other = rng.randrange(len(data)), rng.randrange(len(data))
            data[at : at + rng.choice([1, 1, 1, 4])] = rng.choice([rng.randbytes(1), data[other : other + 1], b"0"])
        target(bytes(data), tmp_path)
