"""`apply_ladder`: from a model to a family."""
