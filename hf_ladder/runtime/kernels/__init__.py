"""Multiplying by a compressed matrix."""
