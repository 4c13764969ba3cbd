"""Saving, exporting and pushing a family, with its card."""
