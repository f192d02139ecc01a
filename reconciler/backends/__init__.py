"""Where the nodes are and where the state is kept, behind one protocol."""
