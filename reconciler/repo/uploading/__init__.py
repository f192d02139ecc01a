"""The folder that `run` sends: which of its files go, and what they hold."""
