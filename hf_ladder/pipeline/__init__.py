"""`apply_ladder` and `quantize_ladder`: checking a request, taking it through the stages, and estimating its cost."""
