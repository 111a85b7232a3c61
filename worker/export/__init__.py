"""Saves a worker's weights as it holds them, and opens what was saved."""
