"""`LadderDistiller`: training a family's rungs to imitate the dense model."""
