"""Measurements of quality, time and memory. `python -m benchmarks --help` tells how to run them."""
