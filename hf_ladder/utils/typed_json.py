"""Checking the types in parsed JSON."""

from typing import Any


def check_shape(value: Any, shape: Any, name: str) -> None:
    """In `shape`, a list stands for any number of its item, and the key `str` for any key.

    A key that ends in "?" may be missing, and other keys may be there.
    """
    if not isinstance(value, type(shape) if isinstance(shape, dict | list) else shape):
        raise TypeError(f"{name} cannot be a {type(value).__name__}")
    if isinstance(value, int) and abs(value) >= 1 << 63:
        raise ValueError(f"{name} is absurdly large")
    if isinstance(shape, list):
        for item in value:
            check_shape(item, shape[0], name)
    elif isinstance(shape, dict) and str in shape:
        for key in value:
            check_shape(value[key], shape[str], key)
    elif isinstance(shape, dict):
        for written, inner in shape.items():
            key = written.removesuffix("?")
            if key in value or key == written:
                check_shape(value[key], inner, key)
