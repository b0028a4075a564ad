"""Tools as steps. A tool's body runs again in a replay, against the steps that were recorded inside it."""
