"""Engine processes: supervising them, routing among them, and resuming requests after a crash."""
