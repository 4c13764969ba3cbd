"""The package's version. It has a module of its own, so that any layer can record it."""

__version__ = "0.3.0"
