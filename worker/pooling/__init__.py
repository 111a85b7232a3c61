"""Models whose result is a vector: their settings, their heads and their runner."""
