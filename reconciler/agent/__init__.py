"""One machine: its GPUs, its policy and the processes that run on it."""
