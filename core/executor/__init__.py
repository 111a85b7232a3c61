"""Executors: how the core reaches its workers."""
