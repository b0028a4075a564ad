"""What a tape means, derived when it is loaded and never stored."""

from dejarun._analysis.steps import Step
from dejarun._analysis.tape import Outcome, Tape

__all__ = ["Outcome", "Step", "Tape"]
