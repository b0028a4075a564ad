"""Many replays, or many live calls, and what they add up to."""
