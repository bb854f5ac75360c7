"""Fast paths. Each file has one operation: its plain form first, then the faster ones, which compute the same."""
