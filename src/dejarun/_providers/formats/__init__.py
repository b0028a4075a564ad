"""One module for each provider's wire format. Each reads a request and a reply into the types of `parts.py`."""
