"""Records, writer, reader, redaction, and where tapes are kept."""
