"""`reconciler serve`: the HTTP API for people and agents, the dashboard, and the metrics."""
