"""What to tell people when a recording has ended."""

from typing import Any


def uncaptured_summary(uncaptured: list[dict[str, Any]]) -> str:
    from dejarun._engine import culprits

    return "\n".join(["Not captured, so a replay may stop there:", *culprits.summary(uncaptured)])


def recording_summary(name: str, steps: int, problem: str | None, uncaptured: list[dict[str, Any]]) -> str:
    if problem:
        return f"the tape {name} was lost: {problem}\n  The program itself was not disturbed."
    summary = f"recorded {steps} step{'s' * (steps != 1)} to {name}"
    return f"{summary}\n{uncaptured_summary(uncaptured)}" if uncaptured else summary
