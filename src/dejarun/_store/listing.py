"""The words for a run's row, in `ls` and in the viewer's list."""

from dejarun._store.index import Row


def outcome(row: Row) -> str:
    if row["running"] or (row["problem"] and row["path"]):
        return "running" if row["running"] else "incomplete"
    causes = [row["status"], row["exception"] and row["exception"].rpartition(".")[2], row["flags"] and "flagged"]
    return " ".join(str(cause) for cause in causes if cause) or (f"exit {row['exit_code']}" if row["failed"] else "ok")


def marks(row: Row) -> list[str]:
    """Where a run comes from, if it is no plain recording."""
    found = {
        f"fork of {row['parent']}": row["parent"],
        f"replaces {row['replaces']}": row["replaces"],
        f"imported from {row['imported']}": row["imported"],
    }
    return [words for words, applies in found.items() if applies]
