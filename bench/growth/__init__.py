"""Time and memory at ten times the prompts, their length and the length of the output."""
