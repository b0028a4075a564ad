"""`replay --at-recorded`: a copy of the code that made a tape, in a scratch folder, and the packages that it had."""
