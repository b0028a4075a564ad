"""Records, their writer and reader, and where tapes are kept."""
