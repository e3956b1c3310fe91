"""Benchmarks, run from a checkout as `python -m benchmark.<name>`."""
