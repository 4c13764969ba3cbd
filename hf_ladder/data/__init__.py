"""Sequences of tokens, from a user's data or written by the model itself."""
