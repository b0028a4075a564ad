"""What a run did to the world, and how each attempt came out. `dejarun show` and the viewer both list this."""

from dejarun._analysis.effects.listing import Effect, Effects, effects

__all__ = ["Effect", "Effects", "effects"]
