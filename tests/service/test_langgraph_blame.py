"""`blame` on an agent whose every step is checkpointed. benchmarks/planted_in_a_service.py runs more seeds."""

import pytest
from support import planted_shop

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize("scenario", planted_shop.SCENARIOS)
def test_a_planted_cause_is_found(project, world, scenario):
    planted, found = planted_shop.blame(project, world, scenario, 1, trials=4, slips=0, most_orders=1)
    assert (found["verdict"], found["step"]) == ("blamed", planted), found
    assert not any(step["stopped"] for step in found["steps"])
