"""Sequences that a model writes for itself."""
