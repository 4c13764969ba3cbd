"""Quantized rungs on a CPU, beside stock transformers and beside llama.cpp's products."""
