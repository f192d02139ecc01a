"""What a server or a local cluster keeps in SQLite: the state, and the tokens and secrets."""
