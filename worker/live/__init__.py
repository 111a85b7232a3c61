"""What a worker does for sleep and for new weights."""
