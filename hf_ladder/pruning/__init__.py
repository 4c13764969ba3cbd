"""Removing weights: an allocation decides how many each matrix loses, and a backend which ones."""
