"""Everything that knows how a transformers model is built, run or fed."""
