"""Who may use a server, and the tokens by which it knows."""
