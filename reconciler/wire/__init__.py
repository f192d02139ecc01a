"""The versioned messages between a node's agent and the store."""
