"""What a tape means, derived when it is loaded and never stored."""

from dejarun._analysis.model_steps import ModelStep
from dejarun._analysis.steps import Step
from dejarun._analysis.tape import Decision, Outcome, Tape
from dejarun._analysis.tool_steps import ToolStep

__all__ = ["Decision", "ModelStep", "Outcome", "Step", "Tape", "ToolStep"]
