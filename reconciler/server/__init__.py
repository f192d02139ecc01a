"""`reconciler serve`: the HTTP API for people and for agents."""
