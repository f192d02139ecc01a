"""The back end for remote agents, as the server sees them. Its HTTP routes are in `server.agent_routes`."""
