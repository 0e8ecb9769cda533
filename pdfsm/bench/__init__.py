"""Benchmarks, each beside its peer or a stated baseline in the same run."""
