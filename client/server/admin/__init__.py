"""The routes that change a running engine, for whoever holds the admin key."""
