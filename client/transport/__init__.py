"""The ways in which a client reaches an engine core."""
