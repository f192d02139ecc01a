"""Plans a revision, checks its guards, and runs the loop that makes the cluster match it."""
