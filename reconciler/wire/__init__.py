"""Versioned messages between agents, commands and the server, and the versioning of stored formats."""
