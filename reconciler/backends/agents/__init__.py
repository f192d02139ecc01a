"""The server's side of a fleet of remote agents. It knows nothing of HTTP."""

from reconciler.backends.agents.backend import AgentsBackend

__all__ = ["AgentsBackend"]
