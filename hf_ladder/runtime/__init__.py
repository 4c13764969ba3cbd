"""Holding a rung in a model, as ordinary matrices or compressed."""
