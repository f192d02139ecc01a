"""The other end of the HTTP API: for the commands, and for an agent."""
