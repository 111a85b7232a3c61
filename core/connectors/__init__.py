"""KV connectors, as the core sees them: which blocks move, and who waits for them."""
