"""Measuring how the loss depends on each matrix: H of its inputs, and G of the gradients at its outputs."""
