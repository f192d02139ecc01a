"""Run a GPU cluster from a git repo."""
