"""KV connectors, as a rank sees them: the copies in and out of its cache."""
