"""The plain data that a tape holds. `values.py` turns Python objects into it, and back."""

from typing import Any

Data = Any
MAX_NESTING = 400
