"""Autotuning and benchmarking."""
