"""HTTP, cut at each client. All of them put the same shape on the tape: a request, a head, and pieces of a body."""
