"""`dejarun test`: many replays, their verdicts, and the statistics of them."""
