"""The agent: what runs on each machine to start and stop its replicas and to set up its GPUs."""
