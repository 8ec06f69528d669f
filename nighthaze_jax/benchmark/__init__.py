"""Benchmarks against PyTorch baselines that are verified to compute the same results."""
