"""`dejarun test`: many replays, their verdicts, and the statistics of them."""

JOURNAL, RESULTS = "journal.jsonl", "results.json"  # the files of a suite's folder
