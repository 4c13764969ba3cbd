"""Rounding a rung's survivors to a few bits each. It runs on a search's state, and shares its passes."""
