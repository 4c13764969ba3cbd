"""How a transformers model is built, placed, borrowed and run."""
