"""Any Python client that has no adapter of its own, recorded at its socket, and gRPC. See `docs/capture.md`."""
