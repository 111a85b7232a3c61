"""Hotloop: a fast, readable LLM inference engine."""
