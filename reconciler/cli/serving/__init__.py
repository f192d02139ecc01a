"""Commands that run a server and its agents: `serve`, `agent`, `token`, `secret` and `backup`."""
