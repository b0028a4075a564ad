"""What a run was asked, what it did to the world, and how that came out. `show` and the viewer both list this."""

from dejarun._analysis.effects.listing import Effect, Effects, effects

__all__ = ["Effect", "Effects", "effects"]
