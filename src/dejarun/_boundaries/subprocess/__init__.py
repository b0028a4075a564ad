"""Child processes. A child is opaque: it is cut at its pipes, and a replay never starts or signals one.

`docs/processes.md` has the rules.
"""
