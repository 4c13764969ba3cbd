"""Rows that a model writes for itself."""
