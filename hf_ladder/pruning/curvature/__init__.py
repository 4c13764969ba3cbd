"""Measuring how the loss depends on the matrices, for the searches and for quantization."""
