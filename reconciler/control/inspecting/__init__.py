"""Answers questions about a cluster. Nothing here changes it."""
