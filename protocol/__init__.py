"""Everything that crosses a process boundary. Nothing here imports torch."""
