"""The cluster's state in SQLite."""
