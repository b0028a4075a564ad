"""The one order of a run, across its threads and event loops."""
