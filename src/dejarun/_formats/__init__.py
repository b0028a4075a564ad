"""Other tools' formats: files that become tapes, and tapes that become files."""
