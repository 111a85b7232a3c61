"""Batch files in OpenAI's format: rows in, one outcome for each out, and resuming."""
