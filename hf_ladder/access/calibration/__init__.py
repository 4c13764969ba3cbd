"""Calibration rows, from whatever the user has."""

from .rows import Calibration, calibration_rows, calibration_size, find_tokenizer

__all__ = ["Calibration", "calibration_rows", "calibration_size", "find_tokenizer"]
