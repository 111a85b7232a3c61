"""Encoders of images and audio, and the way of their outputs into a step."""
