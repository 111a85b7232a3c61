"""Speculative decoding: drafters, and the runner that verifies their drafts."""
