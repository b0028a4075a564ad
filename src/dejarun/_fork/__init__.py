"""A replay with CHANGES that make it a new run. `policy.py` chooses how each call is answered."""
