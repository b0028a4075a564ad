"""grpcio, blocking and async. A call is taped as the HTTP request that it amounts to."""
