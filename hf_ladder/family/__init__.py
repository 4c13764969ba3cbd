"""Nested masks and values, and their file format. It knows tensors and names, not models."""
