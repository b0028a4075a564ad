"""The program's own functions as steps: boundaries, which a replay skips, and tools, which it runs again."""
