"""Benchmarks of Hotloop beside its peers. Run `python -m bench` from the repository root."""
