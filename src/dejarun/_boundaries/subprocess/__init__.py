"""Child processes. A child is opaque: it is cut at its pipes, and a replay never starts or signals one.

`docs/capture.md` has the rules.
"""
