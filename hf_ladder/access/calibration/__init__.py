"""Calibration rows, from whatever the user has and from the model itself."""

from .rows import Calibration, calibration_size, find_tokenizer, tokenizer_of

__all__ = ["Calibration", "calibration_size", "find_tokenizer", "tokenizer_of"]
