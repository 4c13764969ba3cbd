"""Giving freed memory back to the system."""

import ctypes
import platform


def release_freed_memory() -> None:
    """Have glibc give back the gaps that temporaries leave between lasting tensors, which can add half again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
