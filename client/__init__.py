"""The client: prompts in, outputs out, and the connection to an engine core."""
