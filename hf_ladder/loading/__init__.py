"""Loading a family, a plain checkpoint, or the dense model behind either."""
