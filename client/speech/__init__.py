"""Speech in, text out: audio files, their features, and transcripts of any length."""
