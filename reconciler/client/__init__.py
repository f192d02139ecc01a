"""Clients of the server's HTTP API: for the commands, and for an agent."""
