"""The server's HTTP side: its socket, its routes, and its life from start to drain."""
