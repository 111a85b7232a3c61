"""Prepares images and audio for a model, without torch."""
