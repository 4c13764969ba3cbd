"""From the input of a model's head to its loss, and its KL from the dense model."""
