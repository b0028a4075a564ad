"""What puts each library, and each part of the interpreter, on the tape. `registry.py` lists it all."""
