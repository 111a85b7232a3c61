"""Embedding, classifying and scoring: requests whose result is a vector."""
